"""Finds a run's gradient scaler, and tells from its scale whether it has stopped letting steps through."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch.amp import GradScaler

from sanity_callbacks.introspect import torch_internals
from sanity_callbacks.introspect.patches import Patch
from sanity_callbacks.ops import values

LONG_STALL = 16  # steps that are skipped in a row. As many may be at the start, but not for a broken loss
_LEAST_SCALE = 2.0**-14  # far below where any healthy run settles


class ScalerWatch:
    """Holds the first scaler that this thread uses, weakly."""

    def __init__(self) -> None:
        self._scaler: Callable[[], GradScaler | None] = lambda: None
        self._patch, self._thread = Patch(GradScaler, "scale", self._note_scaler), 0
        self._highest = 0.0

    def start(self) -> None:
        self._thread = threading.get_ident()
        self._patch.install()

    def stop(self) -> None:
        self._patch.remove()

    def _note_scaler(self, scale: Callable[..., Any], scaler: GradScaler, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == self._thread:
            self.stop()
            if scaler.is_enabled():
                self._scaler, self._highest = weakref.ref(scaler), torch_internals.first_scale_of(scaler)
        return scale(scaler, *args, **kwargs)

    @property
    def has_a_scaler(self) -> bool:
        return self._scaler() is not None

    def read_scale(self) -> float | None:
        scale = torch_internals.scale_of(scaler) if (scaler := self._scaler()) is not None else None
        return None if scale is None else values.span(scale).low

    def is_steady(self) -> bool:
        """Whether the scale, which each skipped step halves, rules out a stall. It costs one read."""
        if (scale := self.read_scale()) is None:
            return True
        self._highest = max(self._highest, scale)
        return scale > max(self._highest * 2.0 ** (1 - LONG_STALL), _LEAST_SCALE)

    def has_stalled(self, scale: float, broken_steps: int) -> bool:
        is_long = broken_steps >= LONG_STALL or scale <= _LEAST_SCALE
        return is_long and torch_internals.has_skipped_last_step(self._scaler())
