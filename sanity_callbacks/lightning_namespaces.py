"""Lightning's `Callback`, from whichever of `lightning.pytorch` and `pytorch_lightning` are installed."""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

_NAMESPACES = ("pytorch_lightning", "lightning.pytorch")


def _callback_classes() -> tuple[type, ...]:
    # Each namespace points this shared module at its own logger on import, and the user's must keep it.
    logging_module = sys.modules.get("lightning_utilities.core.rank_zero")
    logger = getattr(logging_module, "log", None) if any(name in sys.modules for name in _NAMESPACES) else None
    classes: list[type] = []
    failure: Exception | None = None
    for name in _NAMESPACES:
        try:
            if find_spec(name.partition(".")[0]):
                classes.append(import_module(name).Callback)
        except Exception as error:  # a broken copy of the other namespace is no reason to stop
            failure = error
    if logging_module and logger:
        vars(logging_module)["log"] = logger
    if not classes:
        advice = (
            "install this package with its `lightning` extra (sanity-callbacks[lightning]), or `pip install lightning`"
        )
        raise ImportError(f"sanity_callbacks.lightning needs Lightning: {advice}") from failure
    return tuple(reversed(classes))


def namespace_of(trainer: Any) -> str:
    modules = (cls.__module__ for cls in type(trainer).__mro__)
    return next((name for module in modules for name in _NAMESPACES if module.startswith(name)), _NAMESPACES[-1])


if TYPE_CHECKING:
    from lightning.pytorch import Callback as Callback
else:
    Callback = type("Callback", _callback_classes(), {"__module__": __name__})
