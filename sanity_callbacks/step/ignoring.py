"""Decides whether the user has accepted a finding: by an option, or by a comment on its statement."""

import linecache
import re
import tokenize
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

from sanity_callbacks.config.options import codes_listed_in, is_unknown_code, nearest
from sanity_callbacks.config.settings import Settings
from sanity_callbacks.report import Finding
from sanity_callbacks.step.registry import RULES

_IGNORE_COMMENT = re.compile(r"#\s*sanity:\s*ignore\b\s*(?:\[([^]]*)])?", re.IGNORECASE)


def is_ignored(finding: Finding, settings: Settings) -> bool:
    code, file = finding.code, finding.file
    if code in settings.ignore or (file and any(entry.covers(code, file) for entry in settings.per_file_ignores)):
        return True
    return any(code in codes for codes in _comments_on(finding))


def with_comment_faults(finding: Finding) -> Finding:
    """The finding, with a note for each ignore comment on its statement that names no rule."""
    faults = []
    for codes in _comments_on(finding):
        if not codes:
            faults.append(f"the ignore comment needs the code in brackets: `# sanity: ignore[{finding.code}]`")
        for code in (code for code in codes if is_unknown_code(code, RULES)):
            faults.append(f"the ignore comment has the unknown code {code!r}; {_correction(code, finding)}")
    if faults and finding.severity == "remark":  # of which only the message is printed
        return replace(finding, message=f"{finding.message} ({faults[0]})")
    return replace(finding, notes=(*finding.notes, *faults)) if faults else finding


def _correction(code: str, finding: Finding) -> str:
    hint = nearest(code, RULES)
    return hint if hint.endswith("?") else f"this finding's is {finding.code!r}"


def _comments_on(finding: Finding) -> list[list[str]]:
    """The codes of each ignore comment on the finding's statement."""
    lines = linecache.getlines(finding.file) if finding.file else []
    if not any(map(_IGNORE_COMMENT.search, lines)):
        return []
    comments = [text for span, text in _ignore_comments(tuple(lines)) if finding.line in span]
    return [codes_listed_in(listed) for text in comments for listed in _IGNORE_COMMENT.findall(text)]


@lru_cache(maxsize=16)
def _ignore_comments(lines: tuple[str, ...]) -> list[tuple[range, str]]:
    """Each ignore comment with the lines of its statement, which for `if`, `with` and their kind is the header."""
    found: list[tuple[range, str]] = []
    first, comments = None, list[str]()
    for token in _tokens(lines):
        if token.type == tokenize.NEWLINE:
            found += [(range(first or token.end[0], token.end[0] + 1), comment) for comment in comments]
            first, comments = None, []
        elif token.type == tokenize.COMMENT:
            comments += [token.string] if first and _IGNORE_COMMENT.search(token.string) else []
        elif token.string.strip():
            first = first or token.start[0]
    return found


def _tokens(lines: tuple[str, ...]) -> Iterator[tokenize.TokenInfo]:
    with suppress(tokenize.TokenError, SyntaxError):  # the file has changed since it was loaded
        yield from tokenize.generate_tokens(iter(lines).__next__)
