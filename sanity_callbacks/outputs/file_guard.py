"""Ends a script under `check` before it saves weights, or destroys a file that was there before it ran."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FrameType
from typing import Any

from sanity_callbacks import render
from sanity_callbacks.authors import module_of
from sanity_callbacks.introspect.patches import Patches
from sanity_callbacks.introspect.sites import outward
from sanity_callbacks.outputs import saving

# What these replace is a cache, a lock or our own report.
_CACHE_WRITERS = re.compile(
    r"(sanity_callbacks|importlib|_frozen_importlib\w*|filelock|triton|numba|torch\._(inductor|dynamo|functorch))(\.|$)"
)
_DESTRUCTIVE_COMMAND = re.compile(r"(^|[\s;&|/])(rm|mv|cp|rsync|del|move)\s")
_EVENTS = frozenset({
    "open", "os.mkdir", "os.remove", "os.rename", "os.truncate", "shutil.rmtree", "os.system", "subprocess.Popen",
})  # fmt: skip


class FileGuard:
    """Sees file operations through Python's audit events, and writers in compiled code through patches."""

    def __init__(self) -> None:
        self._made: set[str] = set()  # the files and folders that this process has made
        self._runs: dict[object, tuple[Callable[[], bool], Callable[[str], None]]] = {}
        self._patches = Patches()
        self._is_listening = False

    def listen(self) -> None:
        """Start tracking which files are new. The audit hook stays for the life of the process."""
        if not self._is_listening:
            self._is_listening = True
            sys.addaudithook(self._on_event)

    def watch_for(self, run: object, has_begun: Callable[[], bool], end_before: Callable[[str], None]) -> None:
        """Guard a run. Once it `has_begun`, `end_before` gets each harm ("remove `last.pt`") and does not return."""
        self.listen()
        if not self._runs:
            saving.patch_writers(self._patches, self._writes)
        self._runs[run] = has_begun, end_before

    def release(self, run: object) -> None:
        if self._runs.pop(run, None) and not self._runs:
            self._patches.remove()

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS or (event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            return
        if event in ("os.system", "subprocess.Popen"):
            self._runs_command(arguments[event != "os.system"])
            return
        with suppress(TypeError, ValueError):  # a descriptor, or a path that the call itself will refuse
            path = _absolute(arguments[0])
            if event == "open":
                self._opens(os.path.realpath(path), arguments[2])
            elif event == "os.mkdir":
                self._made.update([] if os.path.lexists(path) else [path])
            elif event == "os.rename":
                self._renames(path, _absolute(arguments[1]))
            elif event != "os.remove" or arguments[1] in (-1, None):  # else it is part of a removal of a whole tree
                self._guard("overwrite" if event == "os.truncate" else "remove", path)

    def _opens(self, path: str, flags: int) -> None:
        if os.path.isdir(path):  # `tempfile` names the folder in which it makes a file
            return
        exists = os.path.exists(path)
        if self._end_before and not _is_cache_write(sys._getframe()) and saving.is_saving_weights(sys._getframe()):
            self._end_before(f"save weights to {_named(path)}")
        if exists and not flags & (os.O_APPEND | os.O_EXCL) and os.path.getsize(path):  # a log may grow
            self._guard("overwrite", path)
        if not exists or flags & os.O_TRUNC:
            self._made.add(path)

    def _renames(self, source: str, target: str) -> None:
        self._guard("rename", source)
        self._guard("overwrite", target)
        if self._is_new(source):
            self._made.add(target)

    def _runs_command(self, command: Any) -> None:
        words = command if isinstance(command, list | tuple) else [command]
        found = _DESTRUCTIVE_COMMAND.search(text := " ".join(map(os.fsdecode, words)))
        if found and self._end_before and not _is_cache_write(sys._getframe()):
            self._end_before(f"run `{text[found.start(2) :][:80]}`")

    def _writes(self, target: Any, holds_weights: bool) -> None:
        """Guard a path or an open file that a writer which raises no audit event is about to fill."""
        is_open = hasattr(target, "write")
        name = getattr(target, "name", None) if is_open else target
        if not isinstance(name, str | os.PathLike):  # a buffer in memory
            return
        path = os.path.realpath(name)
        if holds_weights and (end_before := self._end_before):
            with suppress(OSError):
                if is_open and self._is_new(path) and not os.path.getsize(path):
                    os.unlink(path)  # a later run would try to resume from the empty file
            end_before(f"save weights to {_named(path)}")
        if not is_open:
            self._guard("overwrite", path, is_direct=True)
            self._made.add(path)

    def _guard(self, verb: str, path: str, is_direct: bool = False) -> None:
        if (end_before := self._end_before) and (is_direct or not _is_cache_write(sys._getframe())):
            for old in (file for file in _files_at(path) if not self._is_new(file)):
                end_before(f"{verb} {_named(old)}")

    @property
    def _end_before(self) -> Callable[[str], None] | None:
        return next((end_before for has_begun, end_before in [*self._runs.values()] if has_begun()), None)

    def _is_new(self, path: str) -> bool:
        parent = os.path.dirname(path)
        return path in self._made or (parent != path and self._is_new(parent))


def _absolute(path: Any) -> str:
    """The absolute path, with every link resolved except in its last part."""
    folder, name = os.path.split(os.path.abspath(os.fsdecode(path)))
    return os.path.join(os.path.realpath(folder), name)


def _files_at(path: str) -> Iterator[str]:
    if os.path.isfile(path) or os.path.islink(path):
        yield path
    else:
        yield from (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)


def _named(path: str) -> str:
    return f"`{render.short_path(path)}`"


def _is_cache_write(frame: FrameType) -> bool:
    """Whether the innermost code outside the standard library and this module is one of `_CACHE_WRITERS`."""
    for module in map(module_of, outward(frame)):
        if module != __name__ and _CACHE_WRITERS.match(module):
            return True
        if module != __name__ and module.partition(".")[0] not in sys.stdlib_module_names:
            return False
    return False


FILE_GUARD = FileGuard()
