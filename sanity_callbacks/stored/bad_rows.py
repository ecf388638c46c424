"""Turns the stored rows that break a term into a foreseen failure, with its level and the rows that can settle it."""

from functools import partial
from typing import NamedTuple

import numpy as np

from sanity_callbacks import render
from sanity_callbacks.contract import breaches, late_batches
from sanity_callbacks.contract.requirements import Breach, Need, Requirement
from sanity_callbacks.contract.routes import Term
from sanity_callbacks.introspect import containers, samplers
from sanity_callbacks.introspect.best_effort import best_effort
from sanity_callbacks.introspect.containers import Path
from sanity_callbacks.render import affected
from sanity_callbacks.step.adapter import LoaderInfo
from sanity_callbacks.step.libraries import PASS_VALUES_ON
from sanity_callbacks.step.view import Step
from sanity_callbacks.stored.foresight import BadRows, Foreseen, Verdict, verdict_on_the_step
from sanity_callbacks.stored.loaders import Loader
from sanity_callbacks.stored.parts import Indices
from sanity_callbacks.stored.search import Matches, Query

STORED = {Need.CLASSES: "labels", Need.IDS: "ids", Need.LENGTH: "sequences"}

_MOST_VALUES, _MOST_ROWS_SORTED = 4, 100_000  # limits on settling one value at a time


class Question(NamedTuple):
    """A term of the contract, with the query that tests the stored data against it."""

    term: Term
    query: Query

    def offenders(self, matches: Matches) -> list[float]:
        """The distinct values that break the term, in a sample of these rows."""
        return breaches.offenders(*self.term, matches.sample().read())


class _Group(NamedTuple):
    """Some bad values, with their rows in each part of the dataset."""

    values: list[float]
    matches: list[Matches]

    @property
    def rows(self) -> Indices:
        return np.sort(np.concatenate([matches.rows for matches in self.matches]))


def changed_by_loading(requirement: Requirement) -> str:
    return f"the dataset or the loader changes the stored {STORED.get(requirement.need, 'values')}"


class StoredBreaches:
    """Judges the breaches of one loader. `first_rows` are those of the step's batch; `may_load` is for a trial run."""

    def __init__(
        self, step: Step, info: LoaderInfo, loader: Loader, subject: str, first_rows: list[int] | None, may_load: bool
    ) -> None:
        self._step, self._info, self._loader, self._subject = step, info, loader, subject
        self._first_rows, self._may_load = first_rows or [], may_load

    def of(self, question: Question, matches: Matches, is_as_stored: bool | None, title: str) -> Foreseen | None:
        """The failure that these rows predict, or None. All parts of a concatenation are assumed to load alike."""
        (term, query), loader = question, self._loader
        alike = [other for other in query.matches if other.column.name == matches.column.name]
        if not (drawn := _not_empty([other.only(loader.may_draw[other.rows]) for other in alike])):
            never = self._bad_rows(question, _Group(question.offenders(matches.only(slice(1))), [matches]))
            return Foreseen(never.breach, term, [], Verdict("skipped", "this run never draws it"), title, never.place)
        # A value that was in the first batch has had its audit.
        groups = [group for group in _by_value(question, drawn) if not np.isin(self._first_rows, group.rows).any()]
        is_passed_on = loader.packages_that_load(matches.part) <= PASS_VALUES_ON and is_as_stored is not False
        is_sure = is_passed_on and bool(is_as_stored) and not query.is_guess
        if self._may_load and not is_passed_on:
            loads = [self._arrives(term, query.wanted.path, [group.rows[0], *self._first_rows[1:]]) for group in groups]
            groups = [group for group, arrives in zip(groups, loads, strict=True) if arrives is not False]
            is_passed_on = any(loads)
        if not groups:
            return None
        if is_passed_on:
            verdict = self._verdict(term, is_sure)
        elif is_as_stored or (is_as_stored is None and matches.column.is_direct):
            verdict = Verdict("remark", "the loading code may change it")
        elif is_as_stored is None:
            verdict = Verdict("skipped", "the first batch could not be compared with its stored rows")
        else:
            verdict = Verdict("skipped", changed_by_loading(term.requirement))
        left = np.concatenate([group.rows for group in groups])
        values = np.unique([value for group in groups for value in group.values]).tolist()
        whole = self._bad_rows(question, _Group(values, _not_empty([m.only(np.isin(m.rows, left)) for m in drawn])))
        parts = [whole] if len(groups) == 1 else [self._bad_rows(question, group) for group in groups]
        return Foreseen(whole.breach, term, parts, verdict, title, whole.place)

    def lone_last_row(self, term: Term, path: Path) -> Foreseen | None:
        loader, size = self._loader, getattr(self._loader.inner.batch_sampler, "batch_size", None)
        is_in_this_mode = self._info.stage == self._step.info.stage  # batch norm has two
        if not is_in_this_mode or loader.rows_in_last_batch != 1 or term.requirement.tensor.shape[0] != size:
            return None
        is_passed_on = is_sure = loader.packages_that_load(None) <= PASS_VALUES_ON
        if self._may_load and not is_passed_on:
            if (arrives := self._arrives(term, path, self._first_rows[:1] or [0])) is False:
                return None
            is_passed_on = bool(arrives)
        verdict = self._verdict(term, is_sure) if is_passed_on else Verdict("remark", "collating may change it")
        place = f"{samplers.rows_in_a_pass(loader.inner)} rows in batches of {size} leave 1 over"
        breach = Breach(term.requirement, self._subject, [1], [place], stage=self._info.stage, store="the loader")
        return Foreseen(breach, term, [BadRows(breach, None, place)], verdict, "", place)

    def _verdict(self, term: Term, is_sure: bool) -> Verdict:
        """The verdict for a value that the dataset and the collate function pass on unchanged."""
        if not self._loader.is_plain:
            return Verdict("remark", "the code around the DataLoader may change or drop it")
        if (draws := self._loader.draws) is None:
            return Verdict("remark", "the sampler may never draw it")
        will_arrive = is_sure and (draws.is_certain or term.requirement.need is Need.ROWS)
        return verdict_on_the_step(self._step, self._info, term, will_arrive)

    @best_effort(None)
    def _arrives(self, term: Term, path: Path, rows: list[int]) -> bool | None:
        """Load these rows, and say whether the first one's bad value arrives or makes loading fail. None if unknown."""
        try:
            batch = self._loader.load([int(row) for row in rows])
        except Exception:
            return None if self._loader.inner.num_workers else True  # the dataset may work only in a worker
        return bool(late_batches.offenders(term, containers.follow(batch, "", path)[0]))

    def _bad_rows(self, question: Question, group: _Group) -> BadRows:
        (requirement, _), query = question
        first, rows, size = group.matches[0], group.rows, len(self._loader.dataset)
        count = "at least " * bool(first.column.stride) + affected(len(rows), render.counted(size, "row"))
        column = breaches.first_column(*question.term, first.only(slice(1)).read()) if not first.column.stride else None
        place = first.place_in(column)
        evidence = [f"in {self._subject}, {count}, first {place}"]
        least = min((value for value in query.counts or () if value >= 0), default=0)
        breach = Breach(requirement, self._subject, group.values, evidence, least, size, self._info.stage)
        breach.store, breach.greatest = first.column.name, max(query.counts or (), default=None)
        return BadRows(breach, rows, place, overlap=bool(first.column.stride))


def _by_value(question: Question, drawn: list[Matches]) -> list[_Group]:
    """Group the bad rows by value. A dataset may map one code, such as -1 for "unknown", and pass another on."""
    values = np.unique([value for matches in drawn for value in question.offenders(matches)]).tolist()
    is_few = 1 < len(values) <= _MOST_VALUES and sum(len(matches.rows) for matches in drawn) <= _MOST_ROWS_SORTED
    if not is_few or question.term.requirement.need is Need.LENGTH:
        return [_Group(values, drawn)]
    groups = []
    for value in values:
        holds_it = partial(breaches.rows_holding, *question.term, value)
        if holders := _not_empty([matches.where(holds_it) for matches in drawn]):
            groups.append(_Group([value], holders))
    return groups or [_Group(values, drawn)]


def _not_empty(found: list[Matches]) -> list[Matches]:
    return [matches for matches in found if len(matches.rows)]
