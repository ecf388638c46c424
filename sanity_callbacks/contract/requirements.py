"""What the first step showed that each tensor of a batch must satisfy."""

import math
from dataclasses import dataclass, field
from enum import Enum, auto
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from sanity_callbacks.introspect.sites import Site
from sanity_callbacks.observe.origins import Origin


class Need(Enum):
    """The kind of a requirement."""

    CLASSES = auto()  # each value is a class that the model scores
    IDS = auto()  # each value is a row of a table
    FINITE = auto()
    PROBABILITIES = auto()
    LENGTH = auto()  # each row is no longer than a table of positions
    ROWS = auto()  # the batch has enough rows
    SAME_CLASSES = auto()  # each number stands for the class that it stands for in the training data


class Interval(NamedTuple):
    """The values that are allowed, both ends included."""

    low: float = -math.inf
    high: float = math.inf
    ignore: int | None = None
    is_whole: bool = False  # fractions are cut off on their way to the call

    def outside(self, values: Any) -> Any:
        """Which entries of a NumPy array are not allowed, or None if all are."""
        if not values.size:
            return None
        if self == FINITE:
            is_finite = np.isfinite(values)
            return None if is_finite.all() else ~is_finite
        if self.is_whole and self.low == 0 and values.dtype == "int64":
            unsigned = values.view("uint64")  # a negative number reads as a huge one, which saves a pass
            if unsigned.max() <= self.high:
                return None
            mask = unsigned > int(self.high)
        else:
            least, greatest = float(values.min()), float(values.max())
            if self.low <= least and greatest <= self.high and math.isfinite(greatest - least):
                return None
            mask = self._outside_exactly(values.astype("float64"))
        if self.ignore is not None:
            mask &= (values if values.dtype.kind == "i" and values.itemsize > 1 else values * 1.0) != self.ignore
        return mask if mask.any() else None

    def _outside_exactly(self, values: Any) -> Any:
        if self.is_whole:
            return ((values <= self.low - 1) | (values >= self.high + 1)) & (abs(values) < math.inf)
        return (values < self.low) | (values > self.high)


FINITE = Interval()
DECLARED = "num_classes"  # the label of a requirement that comes from the options, and from no call


@dataclass(eq=False)
class Requirement:
    """What one call requires of one tensor."""

    need: Need
    tensor: Origin
    allowed: Interval
    label: str  # of the call
    site: Site
    table: Origin | None = None  # the scores or the table that sets the limit
    takes_ignore_index: bool = False
    is_target: bool = False
    is_fatal: bool = True  # a breach crashes the run, or makes its weights NaN
    is_enforced: bool = True  # the call itself fails on a breach
    doubt: str | None = None  # why the step might treat a breach differently from the first batch
    dim: int = 1  # for LENGTH and ROWS, the dimension that is limited
    size_readers: tuple[CodeType, ...] = ()  # for LENGTH and ROWS, the functions that may have tested the size
    callers: frozenset[str] = frozenset()  # the packages between the framework and the call; "" for the user's code

    @property
    def size(self) -> int:
        """The number of classes, ids or positions."""
        return int(self.allowed.high) + (self.need is not Need.LENGTH)


@dataclass
class Breach:
    """Values that break a requirement, in the stored data or in a later batch."""

    requirement: Requirement
    subject: str  # as in "the training data"
    values: list[float]  # distinct and sorted; for LENGTH and ROWS, the lengths and the row counts
    # For SAME_CLASSES, `values` are the labels that stand for another class, and none if no class is shared.
    evidence: list[str] = field(default_factory=list)  # how many there are, and where the first one is
    least: float = 0  # of the values that were read, of which there are `total`
    total: int = 1
    stage: str | None = None
    greatest: float | None = None
    store: str | None = None  # the name of what holds them, if they are stored
