"""The moment at which an audit that was opened on a guess is dropped."""

from collections.abc import Callable
from typing import Any

from sanity_callbacks.step.registry import Codes, adding_check

SIDE_PASS = "side pass"


def on_side_pass(*, codes: Codes) -> Callable[[Any], Any]:
    """Register `check(step)` for a part of a plain loop that was audited, and has turned out to be no step."""
    return adding_check(SIDE_PASS, codes)
