"""What Lightning and the start-up hook call in every project. Most projects pay only for a config file search."""

import os
from importlib import import_module
from typing import Any

from sanity_callbacks.config import search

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
