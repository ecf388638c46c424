"""Finds the config file. Every `Trainer()` runs this, so it loads neither tomllib nor the options."""

import codecs
import os
import re
from itertools import takewhile

CONFIG_VARIABLE = "SANITY_CALLBACKS_CONFIG"
SWITCH_VARIABLE = "SANITY_CALLBACKS"
OWN_FILE = "sanity_callbacks.toml"
SHARED_FILE = "pyproject.toml"
SIZE_LIMIT = 1_000_000

# Keys that cannot switch the audit on. One that is missing here only costs a parse.
IDLE_KEYS = frozenset({
    "num_classes", "target", "ignore_index", "fail_on", "ignore", "batches", "scan_labels", "rehearse_gpu",
    "eager_audit", "report_path",
})  # fmt: skip

_HEADER = "[tool.sanity_callbacks]"
_NAMES = (OWN_FILE, "sanity-callbacks.toml", SHARED_FILE)
# A header or a dotted key that may be ours. A mention in a comment or among the dependencies is neither.
_OUR_TABLE = r"""(?imx) ^[ \t]* (
    (\[+ | \[*[ \t]*["']?tools?["']?[ \t]*\.) [ \t]*["']? sanity[-_]?call
    | \[[ \t]*tool[ \t]*] [^[]* sanity[-_]?call
    | tool[ \t]*= .* sanity[-_]?call
)"""


def decode(raw: bytes, errors: str = "strict") -> str:
    """Text as editors and shells save it: UTF-8 or UTF-16, with or without a byte order mark, any line ending."""
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0" in raw[:2]:
        encoding = "utf-16-be" if raw[0] == 0 else "utf-16-le"
    else:
        encoding = "utf-8"
    return raw.decode(encoding, errors).lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def candidates() -> list[str]:
    """The files that may hold our options, nearest first."""
    if named := os.environ.get(CONFIG_VARIABLE):
        return [os.path.abspath(os.path.expanduser(named))]
    try:
        folder = os.getcwd()
    except OSError:
        return []
    found = []
    while True:
        for name in _NAMES:
            path = os.path.join(folder, name)
            if os.path.isfile(path) and (name != SHARED_FILE or _mentions_our_table(path)):
                found.append(path)
        folder, below = os.path.dirname(folder), folder
        if folder == below:
            return found


def is_plainly_idle(path: str) -> bool:
    """Whether a glance shows that the file does not enable the audit. Any doubt is left to the parser."""
    text = _text(path)
    if text is None or len(text) > SIZE_LIMIT:
        return False
    lines = ["".join(line.partition("#")[0].split()).lower().replace("-", "_") for line in text.split("\n")]
    if os.path.basename(path) == SHARED_FILE:
        if _HEADER not in lines or len(re.findall(_OUR_TABLE, text)) > 1:
            return False
        lines = list(takewhile(lambda line: not _is_header(line), lines[lines.index(_HEADER) + 1 :]))
    return all(map(_is_idle, lines))


def _is_header(line: str) -> bool:
    return line.startswith("[") and line.lstrip("[")[:1].isalpha()


def _is_idle(line: str) -> bool:
    if '"""' in line or "'''" in line:  # a long string could hold what looks like a header
        return False
    key, equals, _ = line.partition("=")
    is_part_of_a_list = not equals and line.startswith(('"', "'", "]"))
    return line in ("", _HEADER, "enabled=false") or (key in IDLE_KEYS and bool(equals)) or is_part_of_a_list


def _mentions_our_table(path: str) -> bool:
    text = _text(path) or ""
    return "sanity" in text.lower() and re.search(_OUR_TABLE, text) is not None


def _text(path: str) -> str | None:
    try:
        with open(path, "rb") as file:
            return decode(file.read(16 * SIZE_LIMIT), errors="replace")
    except OSError:
        return None
