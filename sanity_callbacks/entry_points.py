"""Lightning calls this for every Trainer, so the path for "not enabled" loads almost nothing."""

import os
from typing import Any

from sanity_callbacks import config_search


def lightning_callbacks() -> list[Any]:
    if not os.environ.get(config_search.SWITCH_VARIABLE) and not config_search.candidates():
        return []
    from sanity_callbacks.config import attaches_to_trainers

    if not attaches_to_trainers():
        return []
    from sanity_callbacks.lightning import automatic_callbacks

    return automatic_callbacks()
