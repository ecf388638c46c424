"""The one way to replace a function or method temporarily."""

import functools
import operator
import sys
import threading
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any, Self

from torch.compiler import is_compiling

from sanity_callbacks.introspect.compiler_internals import not_compiled_itself, set_frame_hook, with_frame_hook

Function = Callable[..., Any]

_ABSENT = object()
_lock = threading.RLock()


class Patch:
    """Sends calls of `owner.name` to `replacement`, which gets what was there as its first argument.

    Patches of one attribute may come and go in any order and from any thread. Installing or removing twice is harmless,
    so a caller arranges the removal first, and an interrupt can then land anywhere.
    """

    def __init__(self, owner: Any, name: str, replacement: Function) -> None:
        self.owner, self.name, self.replacement = owner, name, replacement

    def install(self) -> None:
        with _lock:
            key = id(self.owner), self.name
            if key not in _attributes:
                _attributes[key] = _PatchedAttribute(self.owner, self.name)
            _attributes[key].add(self)

    def remove(self) -> None:
        with _lock:
            key = id(self.owner), self.name
            if key in _attributes and not _attributes[key].discard(self):
                _attributes.pop(key).release()

    def set_installed(self, is_wanted: bool) -> None:
        (self.install if is_wanted else self.remove)()


class Patches:
    """Patches that are removed together."""

    def __init__(self) -> None:
        self._patches: list[Patch] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def add(self, owner: Any, name: str, replacement: Function) -> Patch:
        patch = Patch(owner, name, replacement)
        self._patches.append(patch)
        patch.install()
        return patch

    def add_for_one_call(self, owner: Any, name: str, replacement: Function) -> None:
        def once(*args: Any, **kwargs: Any) -> Any:
            if installed := patch():
                installed.remove()
            return replacement(*args, **kwargs)

        patch = weakref.ref(self.add(owner, name, once))  # a cycle would keep the owner alive

    def lift(self) -> None:
        """Take the patches off until `restore`."""
        for patch in reversed(self._patches):
            patch.remove()

    def restore(self) -> None:
        for patch in self._patches:
            patch.install()

    def remove(self) -> None:
        try:
            self.lift()
        except BaseException:  # an interrupt must not leave the rest in place
            self.lift()
            raise
        finally:
            self._patches = []


class _InstanceWrapper(functools.partial[Any]):
    """The wrapper of a patch on an instance. A copy or a pickle of that instance gets the original instead."""

    __wrapped__: Function

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.itemgetter(0), ([self.__wrapped__],)


def patch_for_life(owner: Any, name: str, replacement: Function) -> bool:
    """Send one object's calls of a method to `replacement(function, owner, ...)`. False if it is already patched.

    For a framework that has no hook before a run. Nothing refers to the owner, so it is freed as it would have been.
    """
    if isinstance(vars(owner).get(name), _PermanentWrapper):
        return False
    vars(owner)[name] = _PermanentWrapper(owner, name, replacement)
    return True


class _PermanentWrapper:
    """The wrapper of `patch_for_life`. A deep copy or a pickle of its owner gets the plain method."""

    def __init__(self, owner: Any, name: str, replacement: Function) -> None:
        self._owner, self._replacement, self._own_value = weakref.ref(owner), replacement, vars(owner).get(name)
        self.__name__ = name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_locals.get("self")
        is_shared = getattr(caller, "__dict__", {}).get(self.__name__) is self  # as with a shallow copy
        return self._replacement(self._original, caller if is_shared else self._owner(), *args, **kwargs)

    def _original(self, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._own_value is not None:
            return self._own_value(*args, **kwargs)
        return getattr(type(owner), self.__name__)(owner, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._own_value is not None:
            return operator.itemgetter(0), ([self._own_value],)
        return getattr, (self._owner(), self.__name__)


class _PatchedAttribute:
    """One wrapper, shared by all patches of an attribute."""

    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self._name = owner, name
        self._own_value = vars(owner).get(name, _ABSENT)
        self._original = self._chain = original = getattr(owner, name)
        self._patches: list[Patch] = []
        self._is_wrapped = False

        @not_compiled_itself
        def patched(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():  # nothing of ours may be traced into a graph
                return original(*args, **kwargs)
            if (hook := set_frame_hook(None)) is None:
                return self._chain(*args, **kwargs)
            try:  # between the graphs of a compiled function, where only the original may be compiled
                return _linked(self._patches, functools.partial(with_frame_hook, hook, original))(*args, **kwargs)
            finally:
                set_frame_hook(hook)

        is_shared = isinstance(owner, type | ModuleType)
        self._wrapper = functools.update_wrapper(patched if is_shared else _InstanceWrapper(patched), original)

    def add(self, patch: Patch) -> None:
        if patch not in self._patches:
            self._link([*self._patches, patch])
        if not self._is_wrapped:
            self._set(self._wrapper)
            self._is_wrapped = True

    def discard(self, patch: Patch) -> bool:
        """Remove the patch, and return whether others remain. Under a foreign wrapper, ours stays as a no-op."""
        self._link([other for other in self._patches if other is not patch])
        if not self._patches and vars(self._owner).get(self._name) is self._wrapper:
            self._set(self._own_value)
        return bool(self._patches)

    def release(self) -> None:
        """Break the reference cycle between the wrapper and this object, which would keep the owner alive."""
        del self._wrapper

    def _link(self, patches: list[Patch]) -> None:
        self._patches, self._chain = patches, _linked(patches, self._original)

    def _set(self, value: Any) -> None:
        if not isinstance(self._owner, type):  # bypass any `__setattr__`, such as nn.Module's or a net's
            vars(self._owner)[self._name] = value
            if value is _ABSENT:
                del vars(self._owner)[self._name]
        elif value is _ABSENT:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, value)


def _linked(patches: list[Patch], chain: Function) -> Function:
    for patch in patches:
        chain = functools.partial(patch.replacement, chain)
    return chain


_attributes: dict[tuple[int, str], _PatchedAttribute] = {}
