"""Finds the code that the observer would change or cannot see into, so that it can be switched off there.

Any torch function mode turns attention's fused inference path off, and gets traced into compiled graphs. Hooks
would do both as well, and would stick to copies of the model. So these callables are patched for the audited step.
"""

import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any

import torch
from torch import nn

from sanity_callbacks.authors import comes_from, is_users
from sanity_callbacks.introspect import torch_internals

ATTENTION, COMPILED, SCRIPTED = "attention", "compiled", "scripted"

BlindSpot = tuple[Any, str, str]  # a callable's owner (a class, a layer or a Python module), its name and its kind


def in_torch() -> list[BlindSpot]:
    attention = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
    found = [(layer, "forward", ATTENTION) for layer in attention]
    return found + [(scripted, "__call__", SCRIPTED) for scripted in torch_internals.SCRIPT_CALLABLES]


def compiled_in(modules: list[nn.Module]) -> list[BlindSpot]:
    """Compiled modules, and compiled functions on these modules, on their classes or in the files of those."""
    compiled_module = torch_internals.compiled_module_class()
    if compiled_module is None:
        return []
    classes = _users_classes(modules)
    homes = {sys.modules[cls.__module__] for cls in classes if cls.__module__ in sys.modules}
    found: list[BlindSpot] = [(compiled_module, "__call__", COMPILED)]
    for owner in (*modules, *classes, *homes):
        for name, value in vars(owner).items():
            if type(value) is FunctionType and torch_internals.is_compiled_function(value):
                found.append((owner, name, COMPILED))
    return found


def _users_classes(modules: Iterable[nn.Module]) -> set[type]:
    classes = (cls for cls in set(map(type, modules)) if not comes_from(cls, "torch.nn.modules"))
    return {base for cls in classes for base in cls.__mro__ if is_users(base)}


def takes_fused_path(layer: nn.Module) -> bool:
    """Whether the layer could take attention's fused path: it is in eval mode, and needs no gradient."""
    return not layer.training and not (torch.is_grad_enabled() and any(p.requires_grad for p in layer.parameters()))


_eager_users: set[object] = set()
_eager_stance = ExitStack()
_eager_lock = threading.Lock()


@contextmanager
def running_eagerly() -> Iterator[None]:
    """Run compiled code eagerly. The stance is process-wide, so audits that overlap in threads share one change."""
    user = object()
    try:
        with _eager_lock:
            _eager_users.add(user)
            if len(_eager_users) == 1:
                _eager_stance.enter_context(torch.compiler.set_stance("force_eager"))
        yield
    finally:
        with _eager_lock:
            _eager_users.discard(user)
            if not _eager_users:
                _eager_stance.close()


def runs_replicas(module: object) -> bool:
    """Whether it is a DataParallel that runs its model in other threads, where no observer is."""
    return isinstance(module, nn.DataParallel) and len(module.device_ids) > 1
