"""Lightning calls this for every Trainer, so the path for "not enabled" loads almost nothing."""

import os
from typing import Any

from sanity_callbacks import config_search


def lightning_callbacks() -> list[Any]:
    switch = os.environ.get(config_search.SWITCH_VARIABLE)
    if switch == "0" or (not switch and all(map(config_search.is_plainly_idle, config_search.candidates()[:1]))):
        return []
    from sanity_callbacks.config import outside_options

    if not outside_options().get("enabled"):
        return []
    from sanity_callbacks.lightning import automatic_callbacks

    return automatic_callbacks()
