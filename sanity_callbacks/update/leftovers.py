"""Follows gradients that outlast an optimizer's step, until they are cleared, replaced or applied."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from sanity_callbacks.ops.gradients import Stamp, norms_of, stamp


@dataclass
class Leftover:
    """A gradient that was still there after a step. Its norm distinguishes it from whatever takes its place."""

    stamp: Stamp | None
    norm: float | None  # None until it is measured
    applied_by: list[Any] = field(default_factory=list)
    left_by: list[Any] = field(default_factory=list)  # the backward passes whose part no optimizer has applied
    has_grown: bool = False  # a later backward has added to it


class Leftovers:
    """The leftover gradients, by the `id` of their parameter. A gradient that was set to None costs no read."""

    def __init__(self) -> None:
        self.entries: dict[int, Leftover] = {}
        self.lost: set[int] = set()  # parameters whose gradient was cleared before any optimizer had applied it

    def forget_cleared(self, gradients: Mapping[int, Tensor]) -> None:
        self.forget(self.entries.keys() - gradients.keys())

    def forget(self, cleared: Iterable[int]) -> None:
        for key in self.entries.keys() & cleared:
            self._forget(key)

    def before_backward(self, gradients: Mapping[int, Tensor]) -> None:
        """Forget the leftovers that were cleared or edited. A gradient scaled by hand is carried over on purpose."""
        self.forget_cleared(gradients)
        for key, norm in norms_of({key: gradients[key] for key in self.entries}).items():
            entry = self.entries[key]
            if norm and (entry.norm is None or _is_same(norm, entry.norm)):
                entry.norm = norm
            else:
                self._forget(key, is_lost=not norm)

    def after_backward(self, gradients: Mapping[int, Tensor], reached: frozenset[int]) -> None:
        self.forget_cleared(gradients)
        for key, norm in norms_of({key: gradients[key] for key in reached.intersection(self.entries)}).items():
            self.entries[key].norm, self.entries[key].has_grown = norm, True

    def among(self, gradients: Mapping[int, Tensor], norms: Mapping[int, float]) -> dict[int, Leftover]:
        """The leftovers that are part of these gradients, which an optimizer is about to apply."""
        known = {key: entry for key in norms if (entry := self.entries.get(key)) and entry.norm and norms[key]}
        factors = {key: norms[key] / (entry.norm or 1) for key, entry in known.items()}
        first = next(iter(factors.values()), 1.0)
        # Clipping and unscaling multiply all of them by one number.
        is_scaled = len(factors) > 1 and all(math.isclose(factor, first, rel_tol=1e-2) for factor in factors.values())
        found = {}
        for key, entry in known.items():
            is_untouched = _is_same(factors[key], 1.0) and (entry.has_grown or entry.stamp == stamp(gradients[key]))
            if is_untouched or (is_scaled and entry.has_grown):
                found[key] = entry
        return found

    def _forget(self, key: int, is_lost: bool = True) -> None:
        if self.entries.pop(key).left_by and is_lost:
            self.lost.add(key)


def _is_same(norm: float, other: float) -> bool:
    return math.isfinite(norm) and math.isclose(norm, other, rel_tol=1e-6)
