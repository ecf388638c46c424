"""The classes that one loader's dataset stores, and whether they are those of the training data."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sanity_callbacks.engine.stored_proof import part_of
from sanity_callbacks.facts import values
from sanity_callbacks.facts.contract import Breach, Need, Requirement
from sanity_callbacks.facts.heads import head_of
from sanity_callbacks.render import counted
from sanity_callbacks.scan import search
from sanity_callbacks.scan.columns import Block
from sanity_callbacks.scan.loaders import Loader
from sanity_callbacks.scan.search import Budget, Matches, Query
from sanity_callbacks.scan.throwaway import NoAnswerError

_MOST_CLASSES_PROVED = 8


@dataclass
class StoredLabels:
    """The labels of one loader, every one of them counted and in range."""

    subject: str
    requirement: Requirement
    loader: Loader
    query: Query
    counts: Mapping[int, int]
    budget: Budget

    def mismatch_with(self, training: "StoredLabels") -> Breach | None:
        if not (self._can_be_compared and training._can_be_compared and self._has_the_head_of(training)):
            return None
        ours, theirs = self._named_classes, training._named_classes
        moved = [name for name, label in ours.items() if theirs.get(name, label) != label]
        if moved:
            name = moved[0]
            if not (self._arrive([ours[name]], name) and training._arrive([theirs[name]], name)):
                return None
            evidence = [f"{name!r} is class {ours[name]} in {self.subject}, and {theirs[name]} in {training.subject}"]
            evidence.append(f"the two number {counted(len(moved), 'class', 'classes')} of {len(theirs)} differently")
            return self._breach(sorted(ours[name] for name in moved), evidence)
        is_apart = self.counts.keys().isdisjoint(training.counts)
        if is_apart and all(labels._arrive(sorted(labels.counts)) for labels in (self, training)):
            return self._breach([], [f"{labels.subject} holds {labels._classes}" for labels in (training, self)])
        return None

    def _breach(self, labels: list[float], evidence: list[str]) -> Breach:
        requirement = replace(self.requirement, need=Need.SAME_CLASSES)
        return Breach(requirement, self.subject, labels, evidence, stage="validation", store=self.query.columns[0].name)

    @property
    def _can_be_compared(self) -> bool:
        has_one_label_a_row = all(size == 1 for size in self.query.wanted.shape[1:])
        return bool(self.counts) and has_one_label_a_row and not self.requirement.doubt

    def _has_the_head_of(self, other: "StoredLabels") -> bool:
        """Scores without a head, such as distances to prototypes, suit any classes."""
        ours, theirs = head_of(self.requirement.table), head_of(other.requirement.table)
        if ours is None or theirs is None or ours.site.layer is not theirs.site.layer:
            return False
        return self.requirement.size == other.requirement.size and not any(weight.fields for weight in ours.parents[1:])

    @property
    def _classes(self) -> str:
        return values.named(sorted(self.counts), "class", "classes")

    @property
    def _class_map(self) -> Mapping[str, int]:
        """Empty unless all parts of the dataset have the same, and it covers their labels."""
        first, *others = (column.class_map for column in self.query.columns)
        is_shared = all(other == first for other in others)
        return first if first and is_shared and self.counts.keys() <= set(first.values()) else {}

    @property
    def _named_classes(self) -> dict[str, int]:
        return {name: label for name, label in self._class_map.items() if label in self.counts}

    def _arrive(self, labels: list[int], name: str | None = None) -> bool:
        """Whether a row with each of these labels still has it in the batch, and is no other class than `name`."""
        labels = labels[:: -(-len(labels) // _MOST_CLASSES_PROVED)]
        queries = [Query(self.query.wanted, partial(_rows_of_class, label)) for label in labels]
        search.search(self.loader.dataset, queries, self.budget)
        if not all(query.matches for query in queries):
            return False
        firsts = [query.matches[0] for query in queries]
        if name is not None and self._folder_of(firsts[0]) in self._class_map.keys() - {name}:
            return False  # the rows were renumbered, and the map was left as it was
        if all(self.loader.passes_on(first.part, first.column) for first in firsts):
            return True
        try:
            return self.loader.serves_alone(np.array([first.rows[0] for first in firsts]), self._label_in) == labels
        except NoAnswerError:
            return False

    def _folder_of(self, matches: Matches) -> str | None:
        file = matches.column.file_of(int(matches.own_rows[0]))
        return PurePath(file).parent.name if file else None

    def _label_in(self, batch: Any) -> float:
        return part_of(batch, self.query.wanted.path).item()


def _rows_of_class(label: int, block: Block) -> NDArray[np.intp]:
    return block.rows_with(block.values == label)
