"""Reads the user's line and the running layer off the Python stack, so that no module needs a hook."""

import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from enum import IntEnum
from itertools import islice
from types import FrameType, TracebackType
from typing import Any, NamedTuple

from torch import nn

from sanity_callbacks.render import short_path
from sanity_callbacks.torch_internals import MODULE_CALL_CODE

FRAMEWORK_PACKAGES = frozenset({"lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities", "skorch"})
SCALER_MODULE = "torch.amp.grad_scaler"

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


class Author(IntEnum):
    USER = 1
    LIBRARY = 2
    FRAMEWORK = 3
    PLUMBING = 4  # torch, the standard library and this package


# `locate` runs for every frame of every call, and looking a member up on its enum is slow.
_USER, _FRAMEWORK, _PLUMBING = Author.USER, Author.FRAMEWORK, Author.PLUMBING


class Issuer(NamedTuple):
    """The innermost code outside torch, when that is a library's or the framework's and not the user's."""

    author: Author
    module: str
    file: str
    line: int


class Site(NamedTuple):
    file: str | None = None
    line: int | None = None
    layer: nn.Module | None = None
    issuer: Issuer | None = None

    @property
    def by_framework(self) -> bool:
        return self.issuer is not None and self.issuer.author is Author.FRAMEWORK

    def is_within(self, package: str) -> bool:
        return self.issuer is not None and f"{self.issuer.module}.".startswith(f"{package}.")

    def __str__(self) -> str:
        if self.issuer and (self.issuer.author is Author.LIBRARY or not self.file):
            return f"{short_path(self.issuer.file)}:{self.issuer.line}"
        return f"{short_path(self.file)}:{self.line}" if self.file else "an unknown line"


_authors: dict[str, Author] = {}


def author(file: str, module: str) -> Author:
    if (known := _authors.get(file)) is None:
        known = _authors[file] = _judge_author(file, module)
    return known


def author_of(frame: FrameType) -> Author:
    return _authors.get(frame.f_code.co_filename) or author(frame.f_code.co_filename, module_of(frame))


def is_users(definition: Any) -> bool:
    """Whether the user wrote this class or function."""
    module = str(getattr(definition, "__module__", ""))
    file = getattr(sys.modules.get(module), "__file__", None)
    return module == "__main__" or (file is not None and author(file, module) is Author.USER)


def is_frameworks(definition: Any) -> bool:
    return str(getattr(definition, "__module__", "")).partition(".")[0] in FRAMEWORK_PACKAGES


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _judge_author(file: str, module: str) -> Author:
    package = module.partition(".")[0]
    if package in FRAMEWORK_PACKAGES:
        return Author.FRAMEWORK
    if package in ("torch", "sanity_callbacks") and module != SCALER_MODULE:
        return Author.PLUMBING
    if f"-packages{os.sep}" in file or module == SCALER_MODULE:
        return Author.LIBRARY
    return Author.PLUMBING if file.startswith((_STANDARD_LIBRARY, "<frozen", "<eval_with_key")) else Author.USER


def outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def layer_under_construction(frame: FrameType | None) -> nn.Module | None:
    for caller in islice(outward(frame), 8):
        if caller.f_code.co_name == "__init__" and isinstance(layer := caller.f_locals.get("self"), nn.Module):
            return layer
    return None


def traceback_lines(traceback: TracebackType | None) -> dict[FrameType, int]:
    """The frames of a traceback and of its callers, innermost first, each with the line that was running."""
    lines: list[tuple[FrameType, int]] = []
    while traceback is not None:
        lines.append((traceback.tb_frame, traceback.tb_lineno))
        traceback = traceback.tb_next
    callers = outward(lines[0][0].f_back) if lines else ()
    return dict(reversed(lines)) | {frame: frame.f_lineno for frame in callers}


def locate(frames: Iterable[FrameType], lines: Mapping[FrameType, int] | None = None) -> Site:
    """`lines` stands in for frames that have moved on since."""
    file = line = layer = issuer = None
    in_step = True
    for frame in frames:
        code = frame.f_code
        if code is MODULE_CALL_CODE:
            if layer is None and in_step:
                layer = frame.f_locals["self"]
                if file:
                    break
            continue
        written_by = _authors.get(code.co_filename) or author_of(frame)
        if written_by is _PLUMBING:
            continue
        if written_by is _FRAMEWORK:
            if file:
                break
            in_step = False  # further out there are only wrappers, such as DistributedDataParallel
        if file is None and (issuer is None or written_by is _USER):
            at = lines[frame] if lines else frame.f_lineno
            if written_by is not _USER:
                issuer = Issuer(written_by, module_of(frame), frame.f_code.co_filename, at)
                continue
            file, line = frame.f_code.co_filename, at
            if layer is not None or not in_step:
                break
    return Site(file, line, layer, issuer)
