"""The classes that one loader's dataset stores, and whether they are those of the training data."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import PurePath
from typing import Any
from weakref import ref

import numpy as np
from torch import Tensor

from sanity_callbacks.contract.breaches import rows_holding
from sanity_callbacks.contract.requirements import Breach, Need
from sanity_callbacks.contract.routes import Term
from sanity_callbacks.ops import values
from sanity_callbacks.ops.heads import head_of
from sanity_callbacks.render import counted
from sanity_callbacks.stored import first_batch, search
from sanity_callbacks.stored.foresight import BadRows, Foreseen, Verdict
from sanity_callbacks.stored.loaders import Loader
from sanity_callbacks.stored.search import Budget, Matches, Query


class StoredLabels:
    """The labels of one loader, every one of them counted and in range. It keeps neither the loader nor its data."""

    def __init__(
        self, subject: str, term: Term, loader: Loader, query: Query, counts: Mapping[int, int], budget: Budget
    ) -> None:
        self._subject, self._term, self._counts, self._budget = subject, term, counts, budget
        self._loader, self._wanted, self._store = ref(loader.inner), query.wanted, query.columns[0][1].name
        first, *others = (column.class_map for _, column in query.columns)
        is_shared = first and all(other == first for other in others) and counts.keys() <= set(first.values())
        self._class_map = dict(first) if first and is_shared else {}
        self.is_passed_on = False  # no code of the user's loads them
        self._first_batch: tuple[Any, Tensor] | None = None  # its labels as stored, and as loaded

    def keep_first_batch(self, query: Query, rows: list[int] | None) -> None:
        """Keep the first batch's labels, as stored and as loaded. The tensor is read only if the splits differ."""
        tensor = first_batch.tensor_of(self._term) if rows and self._can_be_compared else None
        stored = None if tensor is None else first_batch.stored_values(query.columns, rows or [])
        self._first_batch = None if tensor is None or stored is None else (stored, tensor.detach().clone())

    def mismatch_with(self, training: "StoredLabels") -> Foreseen | None:
        if not (self._can_be_compared and training._can_be_compared and self._has_the_head_of(training)):
            return None
        ours, theirs = self._named_classes, training._named_classes
        moved = [name for name, label in ours.items() if theirs.get(name, label) != label]
        if moved:
            name = moved[0]
            label, labels = ours[name], sorted(ours[name] for name in moved)
            evidence = [f"{name!r} is class {label} in {self._subject}, and {theirs[name]} in {training._subject}"]
            evidence.append(f"they disagree on {counted(len(moved), 'class', 'classes')} of {len(theirs)}")
            if self._is_in_other_folder(label, name) or training._is_in_other_folder(theirs[name], name):
                return None
        elif self._counts.keys().isdisjoint(training._counts):
            label, labels = min(self._counts), []
            evidence = [f"{split._subject} holds {split._classes}" for split in (training, self)]
        else:
            return None
        seen, rows = self._seen_as_stored(), self._rows_of(label)
        if seen is None or rows is None or not training._seen_as_stored():
            return None
        term = self._term._replace(requirement=replace(self._term.requirement, need=Need.SAME_CLASSES))
        breach = Breach(term.requirement, self._subject, [*labels], evidence, stage="validation", store=self._store)
        is_shown = label in seen if moved else bool(seen)
        verdict = Verdict("warning") if is_shown else Verdict("remark", "the loading code may renumber them")
        groups = [] if is_shown else [BadRows(breach, np.sort(rows.rows), evidence[0], label)]
        return Foreseen(breach, term, groups, verdict, "", evidence[0])

    def _seen_as_stored(self) -> set[int] | None:
        """The labels that are known to reach the step as they are stored. None if loading has changed one."""
        if self.is_passed_on:
            return set(self._counts)
        if self._first_batch is None:
            return set()
        stored, loaded = self._first_batch
        return set(stored.tolist()) if sorted(stored.tolist()) == sorted(loaded.flatten().tolist()) else None

    @property
    def _can_be_compared(self) -> bool:
        has_one_label_a_row = all(size == 1 for size in self._wanted.shape[1:])
        return bool(self._counts) and has_one_label_a_row and not self._term.requirement.doubt

    def _has_the_head_of(self, other: "StoredLabels") -> bool:
        """Whether both splits are scored by one head. Scores without one, such as distances, suit any classes."""
        ours, theirs = (head_of(split._term.requirement.table) for split in (self, other))
        if ours is None or theirs is None or ours.site.layer is not theirs.site.layer:
            return False
        is_as_wide = self._term.requirement.size == other._term.requirement.size
        return is_as_wide and not any(weight.fields for weight in ours.parents[1:])

    @property
    def _classes(self) -> str:
        return values.named(sorted(self._counts), "class", "classes")

    @property
    def _named_classes(self) -> dict[str, int]:
        return {name: label for name, label in self._class_map.items() if label in self._counts}

    def _rows_of(self, label: int) -> Matches | None:
        query = Query(self._wanted, partial(rows_holding, *self._term, label))
        if (loader := self._loader()) is not None:
            search.search(loader.dataset, [query], self._budget)
        return query.matches[0] if query.matches else None

    def _is_in_other_folder(self, label: int, name: str) -> bool:
        """Whether its first file lies in another class's folder: the rows were renumbered, and the map was not."""
        rows = self._rows_of(label)
        file = rows and rows.column.file_of(int(rows.own_rows[0]))
        return bool(file) and PurePath(str(file)).parent.name in self._class_map.keys() - {name}
