"""Matches a finding's file against the patterns of `per_file_ignores`, which are read as Ruff reads its own."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import PurePath
from typing import NamedTuple

from sanity_callbacks.config.options import ALL_CODES

# A choice in braces, or a `**/` that may stand for no folder. fnmatch knows neither, and its `*` crosses folders.
_CHOICE = re.compile(r"\{([^{}]*)}|\*\*/")


class FileIgnore(NamedTuple):
    """Codes to leave out in the files that match a pattern, which is relative to `root`."""

    pattern: str
    codes: tuple[str, ...]
    root: str

    def covers(self, code: str, file: str) -> bool:
        if code not in self.codes and ALL_CODES not in self.codes:
            return False
        patterns = _spelt_out(PurePath(os.path.normpath(self.pattern.removeprefix("!").replace("\\", "/"))).as_posix())
        patterns = (pattern.replace("[^", "[!") for pattern in patterns)
        names = set(self._names_of(file))
        return any(fnmatch(name, pattern) for pattern in patterns for name in names) != self.pattern.startswith("!")

    def _names_of(self, file: str) -> Iterator[str]:
        """The file's name and whole path, and its path and its folders' from the root, with and without links."""
        for resolve in (os.path.abspath, os.path.realpath):
            path = PurePath(resolve(file))
            yield from (path.name, path.as_posix()) if os.path.isabs(self.pattern.removeprefix("!")) else (path.name,)
            with suppress(ValueError):  # it is on another drive
                relative = PurePath(os.path.relpath(path, resolve(self.root)))
                if relative.parts[0] != os.pardir or self.pattern.removeprefix("!").startswith(os.pardir):
                    yield from (part.as_posix() for part in (relative, *relative.parents[:-1]))


def _spelt_out(pattern: str) -> Iterator[str]:
    if (choice := _CHOICE.search(pattern)) is None:
        yield pattern
        return
    for option in ("", "*/") if choice[1] is None else choice[1].split(","):
        yield from _spelt_out(pattern[: choice.start()] + option + pattern[choice.end() :])
