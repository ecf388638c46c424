"""Audit the first batch of a training run, and name the mistake before torch's error or a CUDA assert does."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sanity_callbacks.config.options import ConfigError
    from sanity_callbacks.entry_points import report_of
    from sanity_callbacks.loop.block import audit, watch
    from sanity_callbacks.report import Finding, Report, SanityError, SanityWarning, Skipped

__version__ = "0.1.0"
__all__ = ["ConfigError", "Finding", "Report", "SanityError", "SanityWarning", "Skipped", "audit", "report_of", "watch"]


def __getattr__(name: str) -> Any:
    # Every Trainer imports this package for its entry point, so nothing is loaded before it is asked for.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    homes = {"audit": "loop.block", "watch": "loop.block", "ConfigError": "config.options", "report_of": "entry_points"}
    return getattr(import_module(f"{__name__}.{homes.get(name, 'report')}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
