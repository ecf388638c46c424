"""Lightning's `Callback`, from whichever of `lightning.pytorch` and `pytorch_lightning` are installed."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from sanity_callbacks.render import missing_framework

_NAMESPACES = ("pytorch_lightning", "lightning.pytorch")


def _callback_classes() -> tuple[type, ...]:
    """The `Callback` of each namespace that is imported. Importing the other would change state that they share."""
    loaded = (getattr(sys.modules.get(name), "Callback", None) for name in reversed(_NAMESPACES))
    return tuple(filter(None, loaded))


def _import_a_namespace() -> None:
    failure: Exception | None = None
    for name in reversed(_NAMESPACES):
        try:
            import_module(name)
            return
        except Exception as error:  # a broken copy of one namespace is no reason to stop
            failure = error
    raise missing_framework("lightning", "Lightning", "lightning") from failure


def _new_callback(cls: type, *args: Any, **kwargs: Any) -> Any:
    """Create a callback, first updating its bases, since the program may have imported the other namespace."""
    if Callback.__bases__ != (bases := _callback_classes()):
        Callback.__bases__ = bases
    return object.__new__(cls)


def namespace_of(trainer: Any) -> str:
    modules = (cls.__module__ for cls in type(trainer).__mro__)
    return next((name for module in modules for name in _NAMESPACES if module.startswith(name)), _NAMESPACES[-1])


if TYPE_CHECKING:
    from lightning.pytorch import Callback as Callback
else:
    if not _callback_classes():
        _import_a_namespace()
    Callback = type("Callback", _callback_classes(), {"__module__": __name__, "__new__": _new_callback})
