"""The scan of one loader: asks the stored columns what the contract requires, and tells what it found or missed."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

import numpy as np

from sanity_callbacks import render
from sanity_callbacks.checking.adapter import LoaderInfo
from sanity_callbacks.checking.step import Step
from sanity_callbacks.checking.wording import split_name
from sanity_callbacks.engine import stored_proof
from sanity_callbacks.engine.breaches import rows_outside
from sanity_callbacks.engine.reporter import Reporter
from sanity_callbacks.engine.stored_labels import StoredLabels
from sanity_callbacks.engine.stored_proof import Arrivals, Question
from sanity_callbacks.facts import routes, values
from sanity_callbacks.facts.contract import Breach, Need, Requirement
from sanity_callbacks.facts.routes import NoProofError, Route
from sanity_callbacks.observe.containers import Path
from sanity_callbacks.scan import search
from sanity_callbacks.scan.loaders import Loader, NotScannableError
from sanity_callbacks.scan.search import Matches, Query
from sanity_callbacks.scan.stores import Wanted
from sanity_callbacks.scan.throwaway import NoAnswerError

_NOUNS = {Need.CLASSES: ("class", "classes"), Need.IDS: ("id", "ids"), Need.LENGTH: ("a length of", "lengths of")}
_STORED = {Need.CLASSES: "labels", Need.IDS: "ids", Need.LENGTH: "sequences"}
_MOST_SUSPECTS_LISTED = 4


class LoaderScan:
    """What has been asked of one loader so far, and the time that is left for it."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._budget = search.Budget()
        self._asked: set[object] = set()
        self._causes: set[tuple[int, str]] = set()  # the first row of each breach, with its values
        self._rows_counted = 0
        self._gaps: set[str] = set()  # the titles under which something is listed as skipped
        self._suspects_listed = 0
        self.labels: StoredLabels | None = None  # of the first class loss, if all of them were counted

    def breaches(self, step: Step, info: LoaderInfo, requirements: list[Requirement]) -> Iterator[Breach]:
        self._info = info
        if not info.obstacle and not self._asked:  # an earlier step may have said that this loader has to wait
            for what in ("labels", "data"):
                self._reporter.unskip(f"the scan of the {self._split} {what}")
            self._gaps.clear()
        try:
            if info.obstacle:
                raise NotScannableError(info.obstacle)
            loader = Loader(info.loader, info.most_batches)
        except NotScannableError as reason:
            self._skip((step.record.class_requirements or requirements)[0], str(reason))
            return
        questions = list(self._questions(step, [needed for needed in requirements if needed.need is not Need.ROWS]))
        self._search(loader, [question.query for question in questions])
        # A label that also indexes a table of class weights is better named as a label.
        for question in sorted(questions, key=lambda asked: _is_plain_indexing(asked.requirement)):
            step.count_check()
            self._note_gaps(question, len(loader.dataset))
            breach = self._proved(step, loader, question)
            if breach or not question.query.matches:  # other labels out of range are not the ones that the loss gets
                self._note_labels(loader, question)
            if breach:
                yield breach
        for requirement in requirements:
            if requirement.need is Need.ROWS and (breach := self._lone_last_row(step, loader, requirement)):
                yield breach
                break

    def _questions(self, step: Step, requirements: list[Requirement]) -> Iterator[Question]:
        for requirement in requirements:
            try:
                route = routes.route_to(step.origins, requirement.tensor)
                if route is None:
                    raise NoProofError(f"{_role(requirement)} is not a tensor of the batch as it was loaded")
            except NoProofError as reason:
                self._skip(requirement, str(reason))
                continue
            path, first = self._own_path(route), route.field.origin
            asked = path, requirement.need, requirement.allowed, repr(route.crops)
            if path is not None and asked not in self._asked:
                self._asked.add(asked)
                wanted = Wanted(path, first.shape, first.dtype.is_floating_point, requirement.is_target)
                query = Query(wanted, partial(rows_outside, requirement, route))
                query.counts = Counter() if requirement.need is Need.CLASSES and not route.crops else None
                query.needs_floats = requirement.need is Need.FINITE
                yield Question(requirement, route, query)

    def _own_path(self, route: Route) -> Path | None:
        """Within this loader's part of the batch. None for a tensor from another loader."""
        path, prefix = route.field.path, self._info.prefix
        return path[len(prefix) :] if path[: len(prefix)] == prefix else None

    def _search(self, loader: Loader, queries: list[Query]) -> None:
        for query in queries:
            if query.counts is not None:
                query.counted_rows = loader.share
        search.search(loader.dataset, queries, self._budget)
        rows_read = max([self._rows_counted, *(query.rows_read for query in queries)])
        self._reporter.report.scanned_rows += rows_read - self._rows_counted
        self._rows_counted = rows_read

    def _note_gaps(self, question: Question, size: int) -> None:
        requirement, _, query = question
        if query.is_cut_short:
            limit = f"{search.BUDGET_SECONDS:g} s"
            self._skip(requirement, f"it stopped at its budget of {limit}, after {query.rows_read} of {size} rows")
        elif query.unreadable:
            self._skip(requirement, f"some rows of {query.unreadable} could not be read as numbers")
        elif query.unread and requirement.need in _STORED:
            self._skip(requirement, f"no stored {_STORED[requirement.need]} were found in `{query.unread}`")

    def _note_labels(self, loader: Loader, question: Question) -> None:
        requirement, _, query = question
        if self.labels or not query.counts:
            return
        counts = {label: count for label, count in query.counts.items() if label != requirement.allowed.ignore}
        self._reporter.count_classes(f"{self._info.stage}{self._which_loader}", counts)
        if not query.matches:
            self.labels = StoredLabels(self._subject, requirement, loader, query, counts, self._budget)

    def _proved(self, step: Step, loader: Loader, question: Question) -> Breach | None:
        requirement, route, query = question
        for matches in query.matches:
            suspect = matches.only(slice(1))
            try:
                drawn = matches.only(loader.drawn[matches.rows])
                if not len(drawn.rows):
                    raise NoProofError("this run never draws it")
                suspect = drawn.only(slice(1))
                cause = int(suspect.rows[0]), repr(question.offenders(suspect))
                if cause in self._causes:  # an earlier call would already fail on it
                    return None
                stored_proof.require_certain_failure(step, self._info, requirement, route)
                if arrivals := stored_proof.arrivals(loader, question, drawn):
                    self._causes.add(cause)
                    return self._breach(loader, question, arrivals)
                if not query.is_guess:
                    stored = _STORED.get(requirement.need, "values")
                    raise NoProofError(f"the dataset or the loader changes the stored {stored}")
            except (NoProofError, NoAnswerError) as reason:
                self._list_suspect(question, suspect, str(reason))
        return None

    def _breach(self, loader: Loader, question: Question, proved: Arrivals) -> Breach:
        """The later parts of a concatenation are taken to be loaded as the proved one is."""
        requirement, _, query = question
        first, bad = proved
        count, size = len(first.rows), len(loader.dataset)
        at = max(at for at, matches in enumerate(query.matches) if matches.part is first.part)
        for matches in query.matches[at + 1 :]:
            drawn = matches.only(loader.drawn[matches.rows])
            if len(drawn.rows) and matches.column.name == first.column.name:
                count, bad = count + len(drawn.rows), [*bad, *question.offenders(drawn.only(slice(1)))]
        affected = f"{count} of {render.counted(size, 'row')} {'is' if count == 1 else 'are'} affected"
        affected = f"at least {affected}" if first.column.stride else affected
        evidence = [f"in {self._subject}, {affected}, first {first.place}"]
        least = min((value for value in query.counts or () if value >= 0), default=0)
        distinct = np.unique(bad).tolist()
        return Breach(requirement, self._subject, distinct, evidence, least, size, self._info.stage, first.column.name)

    def _lone_last_row(self, step: Step, loader: Loader, requirement: Requirement) -> Breach | None:
        route = routes.route_to(step.origins, requirement.tensor)
        path = self._own_path(route) if route else None
        if route is None or path is None or self._info.stage != step.info.stage:  # batch norm has two modes
            return None
        step.count_check()
        size = loader.batch_size
        if loader.rows_in_last_batch != 1 or requirement.tensor.shape[0] != size:
            return None
        try:
            stored_proof.require_certain_failure(step, self._info, requirement, route)
            if not stored_proof.serves_lone_row(loader, requirement, route, path):
                raise NoProofError("the loader changes or drops that batch")
        except (NoProofError, NoAnswerError) as reason:
            self._reporter.skip(f"the last batch of {self._subject}", f"it has one row, but {reason}")
            return None
        evidence = [f"{loader.rows_in_an_epoch} rows in batches of {size} leave 1 over"]
        return Breach(requirement, self._subject, [1], evidence, stage=self._info.stage, store="the loader")

    def _list_suspect(self, question: Question, suspect: Matches, why: str) -> None:
        self._suspects_listed += 1
        if self._suspects_listed <= _MOST_SUSPECTS_LISTED:
            found = values.named(question.offenders(suspect), *_NOUNS.get(question.requirement.need, ("", "")))
            self._reporter.skip(self._title(question.requirement), f"row {suspect.rows[0]} holds {found}, but {why}")

    def _skip(self, requirement: Requirement, why: str) -> None:
        """One reason is enough, where a model has many tables."""
        if (title := self._title(requirement)) not in self._gaps:
            self._gaps.add(title)
            self._reporter.skip(title, why)

    def _title(self, requirement: Requirement) -> str:
        what = "labels" if requirement.need is Need.CLASSES else "data"
        return f"the scan of the {self._split} {what}{self._which_loader}"

    @property
    def _subject(self) -> str:
        return f"the {self._split} data{self._which_loader}"

    @property
    def _split(self) -> str:
        return split_name(self._info.stage)

    @property
    def _which_loader(self) -> str:
        return "".join(f" of loader {part!r}" for part in self._info.key)


def _is_plain_indexing(requirement: Requirement) -> bool:
    return requirement.need is Need.IDS and "embedding" not in requirement.label


def _role(requirement: Requirement) -> str:
    return "the loss's target" if requirement.is_target else f"the index of `{requirement.label}` at {requirement.site}"
