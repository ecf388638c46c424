"""Stands in for an object's method for a while."""

from collections.abc import Callable
from typing import Any

_ABSENT = object()


class Shadow:
    """Sends calls of `owner.name` to `replacement`, which gets the method that was there as its first argument."""

    def __init__(self, owner: Any, name: str, replacement: Callable[..., Any], once: bool = True) -> None:
        self._owner, self._name, self._replacement, self._once = owner, name, replacement, once
        self._method, self._own = getattr(owner, name), vars(owner).get(name, _ABSENT)
        self._is_removed = False
        vars(owner)[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_removed:  # but somebody else's shadow had it beneath
            return self._method(*args, **kwargs)
        if self._once:
            self.remove()
        return self._replacement(self._method, *args, **kwargs)

    def remove(self) -> None:
        self._is_removed = True
        attributes = vars(self._owner)
        while isinstance(top := attributes.get(self._name), Shadow) and top._is_removed:
            if top._own is _ABSENT:
                del attributes[self._name]
            else:
                attributes[self._name] = top._own
