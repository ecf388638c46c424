"""Takes the observer out of the way around code that it would change or cannot see into.

Any torch function mode turns attention's fused inference path off, and gets traced into compiled graphs. Hooks
would do both as well, and would stick to copies of the model. So these callables are wrapped for the audited step,
and put back while they run.
"""

import functools
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from sanity_callbacks import torch_internals
from sanity_callbacks.observe.sites import is_users

ATTENTION, COMPILED, SCRIPTED = "attention", "compiled", "scripted"
_ABSENT = object()


class Detour(NamedTuple):
    owner: Any  # a class, a layer or a Python module
    attribute: str
    reason: str


Runner = Callable[[Detour, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


def find(modules: Iterable[nn.Module], around_compiled: bool) -> list[Detour]:
    attention = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
    found = [Detour(layer, "forward", ATTENTION) for layer in attention]
    found += [Detour(scripted, "__call__", SCRIPTED) for scripted in torch_internals.SCRIPT_CALLABLES]
    compiled_module = torch_internals.compiled_module_class()
    if not around_compiled or compiled_module is None:
        return found
    found.append(Detour(compiled_module, "__call__", COMPILED))
    owners: list[Any] = list(modules)
    classes = users_classes(owners)
    owners += [*classes, *{sys.modules[cls.__module__] for cls in classes if cls.__module__ in sys.modules}]
    is_compiled, function = torch_internals.is_compiled_function, type(find)
    return found + [
        Detour(owner, name, COMPILED)
        for owner in owners
        for name, value in vars(owner).items()
        if type(value) is function and is_compiled(value)
    ]


def users_classes(modules: Iterable[nn.Module]) -> set[type]:
    classes = (cls for cls in set(map(type, modules)) if not cls.__module__.startswith("torch.nn.modules."))
    return {base for cls in classes for base in cls.__mro__ if is_users(base)}


def takes_fused_path(layer: nn.Module) -> bool:
    """Whether the layer could: it must be in eval mode, with no gradient wanted."""
    return not layer.training and not (torch.is_grad_enabled() and any(p.requires_grad for p in layer.parameters()))


def _wrapper(detour: Detour, function: Callable[..., Any], run: Runner) -> Callable[..., Any]:
    @functools.wraps(function)
    def detoured(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        return run(detour, function, args, kwargs)

    return detoured


# The wrappers of torch's own classes are the same for every audit.
_lasting: dict[Detour, tuple[Any, Callable[..., Any]]] = {}


class _Patch:
    """One wrapped attribute, shared by the audits that overlap it in any thread."""

    def __init__(self, detour: Detour, run: Runner) -> None:
        owner, attribute, _ = detour
        self.detour, self.users, self.original = detour, 0, vars(owner).get(attribute, _ABSENT)
        if detour.reason != COMPILED and detour in _lasting and _lasting[detour][0] is self.original:
            self.wrapper = _lasting[detour][1]
        else:
            self.wrapper = _wrapper(detour, getattr(owner, attribute), run)
            if detour.reason != COMPILED:
                _lasting[detour] = self.original, self.wrapper
        self._set(self.wrapper)

    def undo(self) -> None:
        owner, attribute, _ = self.detour
        if vars(owner).get(attribute) is not self.wrapper:  # the step has put something of its own there
            return
        if self.original is _ABSENT:
            delattr(owner, attribute)
        else:
            self._set(self.original)

    def _set(self, value: Any) -> None:
        owner, attribute, _ = self.detour
        if isinstance(owner, type):
            setattr(owner, attribute, value)
        else:
            vars(owner)[attribute] = value


_patches: dict[tuple[int, str], _Patch] = {}
_lock = threading.RLock()


def install(detours: list[Detour], run: Runner) -> None:
    with _lock:
        for detour in detours:
            key = id(detour.owner), detour.attribute
            if key not in _patches:
                _patches[key] = _Patch(detour, run)
            _patches[key].users += 1


def uninstall(detours: list[Detour]) -> None:
    with _lock:
        for detour in detours:
            key = id(detour.owner), detour.attribute
            if patch := _patches.get(key):
                patch.users -= 1
                if patch.users <= 0:
                    _patches.pop(key).undo()
