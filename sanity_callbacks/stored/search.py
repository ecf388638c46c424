"""Searches a dataset's stored columns block by block: one pass over each, however many questions are asked of it."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter  # bound now, so that a clock which a test has scripted is left to that test
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sanity_callbacks.contract.breaches import Block
from sanity_callbacks.stored.columns import UNREADABLE, Column
from sanity_callbacks.stored.parts import Indices, Part, View, parts_of
from sanity_callbacks.stored.stores import Stores, Wanted

BUDGET_SECONDS = 2.0
MOST_LABELS_COUNTED = 2_000_000  # counting takes several times as long as testing a range
_MOST_ROWS_SAMPLED = 10_000
_MOST_CLASSES_COUNTED = 1 << 20
_MOST_GUESSES = 4096  # pairs of a tensor and one of several columns that may store it

Predicate = Callable[[Block], NDArray[np.intp] | None]  # gives the block's rows that match, or None


class Budget:
    """The time that one loader's searches may take together."""

    def __init__(self) -> None:
        self.seconds_left = BUDGET_SECONDS


class Matches(NamedTuple):
    """The rows of one column that match, in the loader's order."""

    part: Part
    column: Column
    rows: Indices  # of the loader's dataset
    own_rows: Indices  # of the dataset that holds the column

    def only(self, kept: Any) -> "Matches":
        return self._replace(rows=self.rows[kept], own_rows=self.own_rows[kept])

    def sample(self) -> "Matches":
        """At most one block of these rows, evenly spread, starting with the first."""
        most = min(_MOST_ROWS_SAMPLED, self.column.rows_per_block)
        return self.only(slice(None, None, math.ceil(len(self.rows) / most)))

    def read(self) -> Block:
        return self.column.read_shown(self.own_rows)

    def where(self, predicate: Predicate) -> "Matches":
        kept, step = np.zeros(len(self.rows), dtype=bool), self.column.rows_per_block
        for start in range(0, len(kept), step):
            if (matching := predicate(self.only(slice(start, start + step)).read())) is not None:
                kept[start + matching] = True
        return self.only(kept)

    def place_in(self, column_of_table: int | None) -> str:
        row, own_row, column = int(self.rows[0]), int(self.own_rows[0]), self.column
        if column.stride:
            return f"row {row}, which starts at entry {own_row * column.stride} of {column.name}"
        file = column.file_of(own_row)
        across = "" if column_of_table is None else f", in column {column_of_table}"
        place = f"row {own_row} of {column.name}{across}" + (f" ({file})" if file else "")
        return place if own_row == row else f"{place}, which is row {row} of the loader's dataset"


@dataclass(eq=False)
class Query:
    """A question about one tensor of the batch, and its answer."""

    wanted: Wanted
    predicate: Predicate
    counts: Counter[int] | None = None  # pass one to have each value counted; None again if that was not possible
    counted_rows: NDArray[np.bool_] | None = None  # those of the dataset to count, if not all
    matches: list[Matches] = field(default_factory=list)
    needs_floats: bool = False  # so an array of integers need not be read
    columns: list[tuple[Part, Column]] = field(default_factory=list)  # that may store the tensor
    rows_read: int = 0
    is_guess: bool = False  # several columns could be the tensor's, and one of them has no match
    unread: str | None = None  # the class of a dataset in which no column was found
    unreadable: str | None = None  # the name of a column with rows that hold something else than its first
    is_cut_short: bool = False


def search(dataset: Any, queries: Sequence[Query], budget: Budget) -> None:
    deadline = perf_counter() + budget.seconds_left
    try:
        # Labels come first: they are small, and a wrapper may hold them apart from the rest.
        for is_target in (True, False):
            if group := [query for query in queries if query.wanted.is_target is is_target]:
                _search_parts(dataset, group, deadline)
    finally:
        budget.seconds_left = deadline - perf_counter()


def _search_parts(dataset: Any, queries: list[Query], deadline: float) -> None:
    stores: dict[int, Stores] = {}

    def columns_of(holder: Any, wanted: Wanted) -> list[Column]:
        if id(holder) not in stores:
            stores[id(holder)] = Stores(holder)
        return stores[id(holder)].find(wanted)

    for query in queries:
        if len(dataset) * math.prod(query.wanted.shape[1:]) > MOST_LABELS_COUNTED:
            query.counts = None
    for part in parts_of(dataset, lambda holder: any(columns_of(holder, query.wanted) for query in queries)):
        asked: dict[str, tuple[Column, list[Query]]] = {}
        candidates: dict[Query, int] = {}
        guesses = 0
        for query in queries:
            if perf_counter() > deadline:
                for unanswered in queries:
                    unanswered.is_cut_short, unanswered.counts = True, None
                return
            columns = columns_of(part.dataset, query.wanted)
            if len(columns) > 1:
                guesses += len(columns)
                columns = columns if guesses <= _MOST_GUESSES else []
            for column in columns:
                if not (query.needs_floats and column.has_only_integers):
                    asked.setdefault(column.name, (column, []))[1].append(query)
            if len(columns) != 1:
                query.counts = None
            if columns:
                candidates[query] = len(columns)
                query.columns += [(part, column) for column in columns]
            else:
                query.unread = type(part.dataset).__name__
        before = {query: len(query.matches) for query in queries}
        shares = dict.fromkeys(queries, 1.0)
        for column, askers in asked.values():
            share = _search_column(part, column, askers, deadline)
            shares |= {query: min(shares[query], share) for query in askers}
        for query, count in candidates.items():
            query.is_guess |= count > 1 and len(query.matches) - before[query] < count
            query.rows_read += round(shares[query] * _rows_shown(part.view, dataset))


def _rows_shown(view: View, dataset: Any) -> int:
    """How many of the loader's rows come from this view. Listing a subset's rows is slower than searching them."""
    if view.is_only_source():
        return len(dataset)
    return view.size if view.is_whole else len(view.shown.own)


def _search_column(part: Part, column: Column, queries: list[Query], deadline: float) -> float:
    """Run the queries over one column, and return the fraction of its rows that were read."""
    hits: dict[Query, NDArray[np.bool_]] = defaultdict(lambda: np.zeros(column.size, dtype=bool))
    counters = [query for query in queries if query.counts is not None]
    repeats = _repeats(part, column, counters[0].counted_rows) if counters else None
    chosen = _chosen_rows(part, column)
    total, done = column.size if chosen is None else len(chosen), 0
    for start in range(0, total, column.rows_per_block):
        end = min(start + column.rows_per_block, total)
        rows = slice(start, end) if chosen is None else chosen[start:end]
        if perf_counter() > deadline:
            for query in queries:
                query.is_cut_short, query.counts = True, None
            break
        try:
            block = column.read(rows)
        except UNREADABLE:
            for query in queries:
                query.unreadable, query.counts = column.name, None
            continue
        done += block.row_count
        for query in queries:
            if (matching := query.predicate(block)) is not None:
                stored = matching + rows.start if isinstance(rows, slice) else rows[matching]
                hits[query][stored] = True
        if counters:
            counted = _count(block, None if repeats is None else repeats[rows])
            for query in counters:
                if counted is None:
                    query.counts = None
                elif query.counts is not None:
                    query.counts.update(counted)
    for query, is_hit in hits.items():
        outer, own = part.view.shown
        matches = Matches(part, column, outer, own).only(is_hit[column.stored_rows(own)])
        if len(matches.rows):
            query.matches.append(matches)
    return done / total if total else 1.0


def _chosen_rows(part: Part, column: Column) -> Indices | None:
    """The stored rows to read, or None for all: reading in order is faster, unless few rows are used."""
    if part.view.most_rows * 8 >= column.size:
        return None
    return np.unique(column.stored_rows(part.view.shown.own))


def _repeats(part: Part, column: Column, counted_rows: NDArray[np.bool_] | None) -> Indices | None:
    """How often the loader's dataset shows each stored row. None if it shows each one once."""
    if part.view.is_whole and column.selection is None and counted_rows is None:
        return None
    outer, own = part.view.shown
    own = own if counted_rows is None else own[counted_rows[outer]]
    return np.bincount(column.stored_rows(own), minlength=column.size)


def _count(block: Block, repeats: Indices | None) -> dict[int, int] | None:
    values = block.values.reshape(-1)
    if not values.size:
        return {}
    least, greatest = float(values.min()), float(values.max())
    if not greatest - least < _MOST_CLASSES_COUNTED or (values.dtype.kind == "f" and (values % 1).any()):
        return None
    weights = None if repeats is None else np.repeat(repeats, block.entries_per_row)
    counts = np.bincount(values.astype(np.int64) - int(least), weights)
    return {int(at) + int(least): int(counts[at]) for at in np.flatnonzero(counts)}
