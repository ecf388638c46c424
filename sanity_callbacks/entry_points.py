"""Attaches the audit with no change to the code, and finds its report. Most projects pay only for a file search."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from sanity_callbacks.config import search

if TYPE_CHECKING:
    from sanity_callbacks.report import Report

# The module whose `attach` audits each library that the start-up hook waits for.
_ATTACHERS = {"skorch": "skorch.automatic", "transformers.trainer": "transformers.automatic", "torch": "loop.script"}


def _is_wanted() -> bool:
    """Whether the environment or the config file attaches the audit, or has a fault that the audit has to report."""
    switch = os.environ.get(search.SWITCH_VARIABLE)
    if switch == "0" or not (switch or search.candidates()):
        return False
    from sanity_callbacks.config.settings import is_enabled_outside

    try:
        return is_enabled_outside()
    except ValueError:  # it is raised again where a run needs the file, so neither by an import nor with the audit off
        return True


def lightning_callbacks() -> list[Any]:
    if not _is_wanted():
        return []
    from sanity_callbacks.lightning.automatic import automatic_callbacks

    return automatic_callbacks()


def after_import(library: str) -> None:
    """Attach the audit to a library that has just been imported, if the audit is on."""
    if _is_wanted():
        import_module(f"sanity_callbacks.{_ATTACHERS[library]}").attach()


def report_of(trainer_or_net: Any) -> "Report":
    """The report of the latest run of a Trainer or a skorch net, however it was audited. Empty if it was not."""
    from sanity_callbacks.report import Report

    for cls in type(trainer_or_net).__mro__:
        framework = cls.__module__.partition(".")[0].removeprefix("pytorch_")
        if cls.__name__ in ("Trainer", "NeuralNet") and framework in ("lightning", "skorch", "transformers"):
            callback = import_module(f"sanity_callbacks.{framework}").callback_of(trainer_or_net)
            return callback.report if callback else Report()
    raise TypeError(f"report_of() takes a Trainer or a skorch net; got a {type(trainer_or_net).__name__}")
