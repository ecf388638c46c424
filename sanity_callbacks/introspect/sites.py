"""Reads the user's line and the running layer off the Python stack, so that no module needs a hook."""

import sys
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from inspect import CO_OPTIMIZED
from itertools import islice
from types import CodeType, FrameType, TracebackType
from typing import Any, NamedTuple

from torch import nn

from sanity_callbacks.authors import (
    AUTHORS_BY_FILE,
    PACKAGE,
    Author,
    author_of,
    comes_from,
    is_users,
    is_within,
    module_of,
)
from sanity_callbacks.introspect.torch_internals import MODULE_CALL_CODE
from sanity_callbacks.render import place

# `locate` runs for every frame of every call, and looking a member up on its enum is slow.
_USER, _FRAMEWORK, _PLUMBING = Author.USER, Author.FRAMEWORK, Author.PLUMBING
_MOST_USERS_FRAMES = 8  # whose variables are searched


class LibraryFrame(NamedTuple):
    """The innermost code outside torch, when that is a library's or the framework's and not the user's."""

    author: Author
    module: str
    file: str
    line: int


class Site(NamedTuple):
    """Where a call was made: the user's innermost line, and the layer that was running."""

    file: str | None = None
    line: int | None = None
    layer_ref: "weakref.ref[nn.Module] | None" = None  # a site outlives its step, and must not keep the model alive
    library_frame: LibraryFrame | None = None

    @property
    def layer(self) -> nn.Module | None:
        return None if self.layer_ref is None else self.layer_ref()

    def in_layer(self, layer: nn.Module | None) -> "Site":
        return self._replace(layer_ref=None if layer is None else weakref.ref(layer))

    def __hash__(self) -> int:
        return hash((self.file, self.line, id(self.layer_ref)))

    @property
    def by_framework(self) -> bool:
        return self.library_frame is not None and self.library_frame.author is Author.FRAMEWORK

    @property
    def is_in_a_library(self) -> bool:
        return self.library_frame is not None and self.library_frame.author is Author.LIBRARY

    @property
    def is_editable(self) -> bool:
        """Whether the user wrote the call, or built the layer that the framework calls."""
        return self.library_frame is None or (self.by_framework and self.layer is not None)

    def is_within(self, package: str) -> bool:
        return self.library_frame is not None and is_within(self.library_frame.module, package)

    def __str__(self) -> str:
        if self.library_frame and (self.is_in_a_library or not self.file):
            return place(self.library_frame.file, self.library_frame.line)
        return place(self.file, self.line) if self.file else "an unknown line"


def outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


FrameKey = tuple[int, CodeType]  # identifies a frame without keeping its variables alive


def running_frames() -> set[FrameKey]:
    return {(id(frame), frame.f_code) for frame in outward(sys._getframe()) if author_of(frame) is not _PLUMBING}


def frames_of_step(frame: FrameType | None, outside: Collection[FrameKey]) -> Iterator[FrameType]:
    """The frames from `frame` outward, up to the innermost that was running before the step, which holds the loop."""
    for caller in outward(frame):
        yield caller
        if (id(caller), caller.f_code) in outside:
            return


def variables(frame: FrameType) -> dict[str, Any]:
    """A copy of the frame's local variables that leaves the frame holding nothing more than before."""
    snapshot = frame.f_locals
    copied = dict(snapshot)
    # Before Python 3.13 a function's frame keeps this dict, and with it activations, unless `locals()` has it too.
    if type(snapshot) is dict and frame.f_code.co_flags & CO_OPTIMIZED and sys.getrefcount(snapshot) <= 3:
        snapshot.clear()
    return copied


def variables_in_use(frame: FrameType) -> dict[str, Any]:
    """The frame's local variables, and the globals that its code names."""
    used = {name: frame.f_globals[name] for name in frame.f_code.co_names if name in frame.f_globals}
    return used | variables(frame)


def method_owners(frame: FrameType | None) -> Iterator[Any]:
    """The `self` of each running method but ours, from `frame` outward."""
    for caller in outward(frame):
        if caller.f_code.co_varnames[:1] == ("self",) and not comes_from(caller, PACKAGE):
            yield variables(caller).get("self")


def layer_under_construction(frame: FrameType | None) -> nn.Module | None:
    for caller in islice(outward(frame), 8):
        if caller.f_code.co_name == "__init__" and isinstance(layer := caller.f_locals.get("self"), nn.Module):
            return layer
    return None


def frames_of(error: BaseException) -> list[FrameType]:
    """The frames that the error passed through and their callers, innermost first."""
    return list(traceback_lines(error.__traceback__))


def entries_of(traceback: TracebackType | None) -> Iterator[TracebackType]:
    """The traceback's entries, outermost first, up to any `__torch_dispatch__`, which counts as a kernel."""
    while traceback is not None and traceback.tb_frame.f_code.co_name != "__torch_dispatch__":
        yield traceback
        traceback = traceback.tb_next


def traceback_lines(traceback: TracebackType | None) -> dict[FrameType, int]:
    """The frames of a traceback and of its callers, innermost first, each with the line that was running."""
    lines = [(entry.tb_frame, entry.tb_lineno) for entry in entries_of(traceback)]
    callers = outward(lines[0][0].f_back) if lines else ()
    left = dict(reversed(lines))  # a frame is among the callers too, if it has thrown the error into a generator
    return left | {frame: frame.f_lineno for frame in callers if frame not in left}


def locate_in(frames: Iterable[FrameType], lines: Mapping[FrameType, int] | None = None) -> Site:
    """`locate` for these frames, innermost first. `lines` gives their line numbers, since they may have moved on."""
    callers = iter(frames)
    return locate(next(callers, None), callers, lines)


def locate(
    start: FrameType | None, callers: Iterator[FrameType] | None = None, lines: Mapping[FrameType, int] | None = None
) -> Site:
    """The site of the call that `start` is making. Its callers are those on the stack, unless they are given."""
    file = line = layer = library_frame = None
    in_step = True
    while (frame := start) is not None:
        start = frame.f_back if callers is None else next(callers, None)
        code = frame.f_code
        if code is MODULE_CALL_CODE:
            if layer is None and in_step:
                layer = frame.f_locals["self"]
                if file:
                    break
            continue
        written_by = AUTHORS_BY_FILE.get(code.co_filename) or author_of(frame)
        if written_by is _PLUMBING:
            continue
        if written_by is _FRAMEWORK:
            if file:
                break
            in_step = False  # further out there are only wrappers, such as DistributedDataParallel
        if file is None and (library_frame is None or written_by is _USER):
            at = lines[frame] if lines else frame.f_lineno
            if written_by is not _USER:
                library_frame = LibraryFrame(written_by, module_of(frame), frame.f_code.co_filename, at)
                continue
            file, line = frame.f_code.co_filename, at
            if layer is not None or not in_step:
                break
    return Site(file, line, None if layer is None else weakref.ref(layer), library_frame)


def is_of_a_backward(error: BaseException) -> bool:
    return any(module_of(frame) == "torch.autograd" for frame in frames_of(error))


def users_frames() -> list[FrameType]:
    """The nearest frames of the user's code, innermost first."""
    return list(islice(filter(is_users, outward(sys._getframe(1))), _MOST_USERS_FRAMES))


def users_variables() -> Iterator[tuple[str, Any]]:
    for frame in users_frames():
        yield from variables_in_use(frame).items()
