"""Finds the batch that holds a suspect row, whatever the loader and the framework have fetched ahead."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import ref

from torch import Tensor

from sanity_callbacks.contract import late_batches
from sanity_callbacks.introspect import containers
from sanity_callbacks.introspect.containers import Path
from sanity_callbacks.observe.loader_watch import BATCHES_FETCHED_AHEAD, Pass
from sanity_callbacks.report import Finding
from sanity_callbacks.stored.foresight import BadRows, Foreseen

MOST_AUDITS = 4  # of one loader's later batches
_MOST_OTHER_BATCHES = 10_000  # in a row, after which the watched pass is taken to have been given up


@dataclass(eq=False)
class Suspect:
    """The rows with one bad value, and the finding about those alone."""

    foreseen: Foreseen
    group: BadRows
    finding: Finding
    rows_seen: int = 0  # in the batches that were audited for it

    @property
    def has_no_rows_left(self) -> bool:
        return self.group.rows is None or self.rows_seen >= len(self.group.rows)

    def positions_in(self, rows: list[int]) -> list[int]:
        """The positions of this suspect's rows in a batch made of `rows`."""
        if (own := self.group.rows) is None:
            return [0] if len(rows) == 1 else []
        nearest = own[own.searchsorted(rows).clip(max=len(own) - 1)].tolist()
        return [at for at, (row, near) in enumerate(zip(rows, nearest, strict=True)) if row == near]


class SuspectRows:
    """The suspects of one loader, for one pass over it."""

    def __init__(self, loader: Any, prefix: Path, is_wrapped: bool, passes: int) -> None:
        """`passes` is 2 if a sanity check has begun the first, and will not finish it."""
        self.loader: Callable[[], Any] = ref(loader)
        self.suspects: list[Suspect] = []
        self.audits_left = MOST_AUDITS
        self._prefix, self._is_wrapped, self._passes_left = prefix, is_wrapped, passes
        self._source: Pass | None = None
        self._latest_index, self._other_batches = -1, 0
        self._offset = 0  # of the framework's count, which a resumed run begins in the middle

    @property
    def is_watched(self) -> bool:
        return bool(self.suspects and self.audits_left and self._passes_left)

    def start_at(self, loader: Any, source: Pass | None, number: int, index: int | None) -> None:
        """Start at the loader's first audited batch: `number` in the loader's pass, and `index` to the framework."""
        self.loader, self._latest_index = ref(loader), max(number, index or 0)
        self._source, self._offset = source, self._latest_index - number

    def end_pass(self) -> None:
        self._passes_left, self._latest_index, self._offset = max(0, self._passes_left - 1), -1, 0
        self._source = None

    def follows(self, iterator: Any) -> bool:
        """Whether this iterator is the watched pass, and not one made in the middle of it, as to measure accuracy."""
        watched = self._source.iterator() if self._source else None
        if watched is None or watched is iterator:
            return True
        self._other_batches += 1
        return self._other_batches > _MOST_OTHER_BATCHES

    def held_by(self, batch: Any, index: int, latest: Pass | None, is_whole_batch: bool) -> dict[Suspect, str | None]:
        """The suspects in a step's batch, each with its row's position if known. `latest` is the loader's last pass."""
        if index <= self._latest_index:
            self.end_pass()
        self._latest_index, self._other_batches = index, 0
        source = self._source = self._source or latest
        if not self.is_watched:
            return {}
        number = index - self._offset
        rows = (source.rows(number) if source else None) or []
        held: dict[Suspect, str | None] = {}
        for suspect in self.suspects:
            if positions := suspect.positions_in(rows):
                held[suspect] = f"position {positions[0]} of the batch is row {rows[positions[0]]} of the dataset"
            elif suspect.group.overlap:
                tensors = (leaf.value for leaf in containers.leaves(batch, "", kinds=(Tensor,)))
                alike = (tensor for tensor in tensors if tensor.dtype == suspect.foreseen.term.route.field.origin.dtype)
                if any(late_batches.offenders(suspect.foreseen.term, tensor) for tensor in alike):
                    held[suspect] = None
            elif (source is None or not rows or self._may_come_early(suspect, source, number)) and (
                suspect.group.label is None
                and late_batches.offenders(suspect.foreseen.term, self.tensor_in(batch, suspect, is_whole_batch))
            ):
                held[suspect] = None
            suspect.rows_seen += len(positions) or suspect in held
        return held

    def _may_come_early(self, suspect: Suspect, source: Pass, number: int) -> bool:
        """Whether a batch fetched ahead holds the suspect. A wrapper that drops batches may bring it to this step."""
        later = range(max(number + 1, source.served - BATCHES_FETCHED_AHEAD), source.served if self._is_wrapped else 0)
        return any(suspect.positions_in(rows) for rows in map(source.rows, later) if rows)

    def tensor_in(self, batch: Any, suspect: Suspect, is_whole_batch: bool) -> Any:
        """The suspect's tensor in the batch, or None. `is_whole_batch` says that it combines all the step's loaders."""
        path = suspect.foreseen.term.route.field.path
        try:
            return containers.follow(batch, "", path if is_whole_batch else path[len(self._prefix) :])[0]
        except LookupError:
            return None
