"""Detects when a program is saving a model's weights, rather than a sample, a log or a cache."""

import pickle
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from types import FrameType
from typing import Any

import torch
from torch import nn

from sanity_callbacks.authors import PACKAGE, is_frameworks, package_of
from sanity_callbacks.introspect import torch_internals
from sanity_callbacks.introspect.containers import attributes, children
from sanity_callbacks.introspect.patches import Patches
from sanity_callbacks.introspect.sites import outward, variables

_SAVER = re.compile(r"save|dump|export")
_PARAMETER_NAME = re.compile(r"[._](weight|bias)(_\w+)?$")
_DEEPEST = 3  # as in {"ema": {"module": state}}

Listener = Callable[[Any, bool], None]  # gets the path or the open file, and whether weights go into it


def holds_weights(value: Any, depth: int = _DEEPEST) -> bool:
    """Whether the value is a model, its parameters or its state, an optimizer's state, or something that holds one."""
    kind = type(value)
    if issubclass(kind, nn.Module | nn.Parameter | torch.optim.Optimizer):
        return not isinstance(value, nn.Module) or next(nn.Module.parameters(value), None) is not None
    parts = attributes(value) if is_frameworks(kind) else {key: part for key, _, part in children(value)}
    names = {key for key in parts if isinstance(key, str)} if issubclass(kind, dict) else set()
    arrays = (name for name in names if hasattr(type(parts[name]), "shape"))
    if "param_groups" in names or {"weight", "bias"} <= names or any(map(_PARAMETER_NAME.search, arrays)):
        return True
    is_state = issubclass(kind, dict) and "_metadata" in attributes(value)  # `state_dict` leaves it
    return is_state or (depth > 0 and any(holds_weights(part, depth - 1) for part in parts.values()))


def is_saving_weights(frame: FrameType) -> bool:
    """Whether a library's function on this stack has been given weights to save. The user's may only draw samples."""
    savers = (caller for caller in outward(frame) if _SAVER.search(caller.f_code.co_name))
    for saver in savers:
        if package_of(saver) not in ("", PACKAGE):
            code, known = saver.f_code, variables(saver)
            given = (known.get(name) for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + 2])
            if any(holds_weights(value, depth=1) for value in given):
                return True
    return False


def patch_writers(patches: Patches, listener: Listener) -> None:
    """Patch the writers that open their file in compiled code, or are given one that is open."""

    def torch_saves(check: Callable[[Any], None], file: Any) -> None:
        caller = next(frame for frame in outward(sys._getframe()) if frame.f_code is torch_internals.SAVE_CODE)
        listener(file, holds_weights(variables(caller).get("obj")))
        check(file)

    def add(owner: Any, name: str, target_of: Callable[..., tuple[Any, bool]]) -> None:
        def announced(write: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            listener(*target_of(*args, **kwargs))
            return write(*args, **kwargs)

        if hasattr(owner, name):
            patches.add(owner, name, announced)

    patches.add(torch.serialization, torch_internals.CHECK_SAVE_TARGET, torch_saves)
    add(pickle, "dump", lambda obj, file, *_, **__: (file, holds_weights(obj)))
    add(getattr(torch.jit, "RecursiveScriptModule", None), "save", lambda _, f, **__: (f, True))
    add(_installed("cv2"), "imwrite", lambda filename, *_, **__: (filename, False))
    if h5py := _installed("h5py"):
        add(h5py.File, "__init__", lambda _, name, mode="r", *__, **___: (mode != "r" and name, False))
    if pandas := sys.modules.get("pandas"):  # it has opened the file by the time it calls pyarrow's writer
        add(pandas.DataFrame, "to_parquet", lambda _, path=None, *__, **___: (path, False))
    if parquet := _installed("pyarrow.parquet"):
        add(parquet.ParquetWriter, "__init__", lambda _, where, *__, **___: (where, False))
    for module in ("safetensors.torch", "safetensors.numpy"):
        add(_installed(module), "serialize_file", lambda data, filename, *_, **__: (filename, True))


def _installed(module: str) -> Any:
    """Import a writer now, since the script may do so only in the function that saves. None if that fails."""
    with suppress(Exception):
        return import_module(module)
    return None
