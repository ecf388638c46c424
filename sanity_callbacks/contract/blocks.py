"""Rows of numbers on the host, of equal or different lengths."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Block(NamedTuple):
    """Some rows of a column."""

    values: NDArray[Any]
    ends: NDArray[np.int64] | None = None  # for rows of different lengths, laid end to end
    outer_lengths: NDArray[np.int64] | None = None  # of such rows, if they have further dimensions

    @property
    def row_count(self) -> int:
        return len(self.values if self.ends is None else self.ends)

    @property
    def entries_per_row(self) -> Any:
        return self.values.size // max(1, len(self.values)) if self.ends is None else np.diff(self.ends, prepend=0)

    @property
    def lengths(self) -> NDArray[np.int64]:
        """Along each row's first dimension."""
        if self.ends is None:
            return np.full(len(self.values), self.values.shape[1] if self.values.ndim > 1 else 1)
        return np.diff(self.ends, prepend=0) if self.outer_lengths is None else self.outer_lengths

    def rows_with(self, entries: NDArray[np.bool_]) -> NDArray[np.intp]:
        if self.ends is None:
            return np.flatnonzero(entries.reshape(len(entries), -1).any(axis=1))
        return np.searchsorted(self.ends, np.flatnonzero(entries), side="right")

    def cropped(self, crops: tuple[Any, ...]) -> "Block":
        """As the step slices the batch. Where that cannot be copied, loading the row has the last word."""
        if self.ends is not None:
            return self._cut(crops[0], self.ends) if crops else self
        values = self.values
        try:
            for crop in crops if values.ndim > 1 else ():
                values = values[crop]
        except IndexError:
            return self
        return self._replace(values=values)

    def _cut(self, crop: tuple[Any, ...], ends: NDArray[np.int64]) -> "Block":
        """Where a row of its own length ends in the batch depends on the padding, so only the start is cut off."""
        start = crop[1].start if len(crop) == 2 and isinstance(crop[1], slice) else None
        lengths = self.entries_per_row
        if not start or start < 0 or (lengths != self.lengths).any():
            return self
        places = np.arange(len(self.values)) - np.repeat(ends - lengths, lengths)
        return Block(self.values[places >= start], np.cumsum(np.maximum(lengths - start, 0)))
