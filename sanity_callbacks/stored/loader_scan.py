"""The scan of one loader: asks the stored columns what the contract requires, and lists what it had to skip."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

from sanity_callbacks.contract import breaches, routes
from sanity_callbacks.contract.requirements import Need, Requirement
from sanity_callbacks.contract.routes import NoRouteError, Term
from sanity_callbacks.contract.view import Contract
from sanity_callbacks.introspect.containers import Path
from sanity_callbacks.render import split_name
from sanity_callbacks.step import libraries
from sanity_callbacks.step.adapter import LoaderInfo
from sanity_callbacks.step.libraries import PASS_VALUES_ON
from sanity_callbacks.step.reporter import Reporter
from sanity_callbacks.step.summary_facts import FirstValues
from sanity_callbacks.step.view import Step
from sanity_callbacks.stored import first_batch, search
from sanity_callbacks.stored.bad_rows import STORED, Question, StoredBreaches, changed_by_loading
from sanity_callbacks.stored.foresight import Foreseen
from sanity_callbacks.stored.labels import StoredLabels
from sanity_callbacks.stored.loaders import Loader, NotScannableError
from sanity_callbacks.stored.search import Query
from sanity_callbacks.stored.stores import Wanted

_MOST_BREACHES = 8  # of one loader

# Whether a tensor of the step's own batch came as it is stored, by its path. None if they cannot be compared.
Comparisons = dict[Path, Callable[[], bool | None]]
_COUNTED = (Need.CLASSES, Need.PROBABILITIES)  # the second only if they are whole numbers


class ScanHistory:
    """What has been asked of one loader so far, and the time that is left for it. It keeps none of the data."""

    def __init__(self) -> None:
        self.budget = search.Budget()
        self.asked: set[object] = set()
        self.causes: set[tuple[int, str]] = set()  # the first row of each breach, with its values
        self.rows_counted = 0
        self.gaps: set[str] = set()  # the titles under which something is listed as skipped
        self.labels: StoredLabels | None = None  # of the first class loss, if all of them were counted


class LoaderScan:
    """One search of one loader's stored data, for the requirements that are new."""

    def __init__(self, reporter: Reporter, step: Step, info: LoaderInfo, history: ScanHistory, may_load: bool) -> None:
        """`may_load` says that this is a trial run."""
        self._reporter, self._step, self._info, self._history, self._may_load = reporter, step, info, history, may_load
        self._which_loader = "".join(f" of loader {part!r}" for part in info.key)
        self._subject = f"the {split_name(info.stage)} data{self._which_loader}"

    def open(self, requirements: list[Requirement]) -> Loader | None:
        """Return the loader to scan, or list the scan as skipped and return None."""
        if not self._info.obstacle and not self._history.asked:  # an earlier step may have said that it has to wait
            for what in ("labels", "data"):
                self._reporter.unskip(f"the scan of the {split_name(self._info.stage)} {what}")
            self._history.gaps.clear()
        try:
            if self._info.obstacle:
                raise NotScannableError(self._info.obstacle)
            self._loader = Loader(self._info.loader, self._info.most_batches)
        except NotScannableError as reason:
            self._skip((self._step.state(Contract).on_labels or requirements)[0], str(reason))
            return None
        return self._loader

    def foreseen(
        self, requirements: list[Requirement], first_rows: list[int] | None, comparisons: Comparisons
    ) -> Iterator[Foreseen]:
        """Yield the failures that the stored data predicts. `first_rows` are the step's in this loader, if known."""
        judge = StoredBreaches(self._step, self._info, self._loader, self._subject, first_rows, self._may_load)
        questions = list(self._questions([needed for needed in requirements if needed.need is not Need.ROWS]))
        self._search([question.query for question in questions])
        # A label that also indexes a table of class weights is better named as a label.
        for question in sorted(questions, key=lambda asked: _is_plain_indexing(asked.term.requirement)):
            term, query = question
            self._step.checks += 1
            self._note_gaps(question)
            if self._info.stage == self._step.info.stage:
                comparisons[query.wanted.path] = partial(first_batch.is_as_stored, term, query.columns, first_rows)
            found = self._first_breach(judge, question, comparisons, first_rows)
            # Labels out of range that loading may yet fix are not known to be the ones that the loss gets.
            if not query.matches or (found and found.verdict.level in ("error", "warning")):
                self._note_labels(question, first_rows)
            if found:
                yield found
        for requirement in requirements:
            route = routes.route_to(self._step.origins, requirement.tensor) if requirement.need is Need.ROWS else None
            if route and (path := self._own_path(route.field.path)) is not None:
                self._step.checks += 1
                if found := judge.lone_last_row(Term(requirement, route), path):
                    yield found
                    break

    def _first_breach(
        self, judge: StoredBreaches, question: Question, comparisons: Comparisons, first_rows: list[int] | None
    ) -> Foreseen | None:
        (term, query), causes = question, self._history.causes
        for matches in query.matches:
            cause = int(matches.rows[0]), repr(question.offenders(matches.only(slice(1))))
            if cause in causes or len(causes) >= _MOST_BREACHES:  # an earlier call would already fail on it
                return None
            is_as_stored: bool | None = True
            if not self._loader.passes_on(matches.part, matches.column) or self._info.objection:
                alike = [(part, column) for part, column in query.columns if column.name == matches.column.name]
                is_as_stored = first_batch.is_as_stored(term, alike, first_rows)
                if is_as_stored is None and query.wanted.path in comparisons:
                    is_as_stored = comparisons[query.wanted.path]()
            if is_as_stored is False and query.is_guess:  # the tensor comes from another column
                continue
            causes.add(cause)
            found = judge.of(question, matches, is_as_stored, self._title(term.requirement))
            if found is None and is_as_stored is False:
                self._skip(term.requirement, changed_by_loading(term.requirement))
            return found
        return None

    def _questions(self, requirements: list[Requirement]) -> Iterator[Question]:
        for requirement in requirements:
            try:
                route = routes.route_to(self._step.origins, requirement.tensor)
                if route is None:
                    raise NoRouteError(f"{_role(requirement)} is not a tensor of the batch as it was loaded")
            except NoRouteError as reason:
                self._skip(requirement, str(reason))
                continue
            path, first = self._own_path(route.field.path), route.field.origin
            asked = path, requirement.need, requirement.allowed, repr(route.crops)
            if path is not None and asked not in self._history.asked:
                self._history.asked.add(asked)
                wanted = Wanted(path, first.shape, first.dtype.is_floating_point, requirement.is_target)
                query = Query(wanted, partial(breaches.rows_outside, requirement, route))
                query.counts = Counter() if requirement.need in _COUNTED and not route.crops else None
                query.needs_floats = requirement.need is Need.FINITE
                yield Question(Term(requirement, route), query)

    def _own_path(self, path: Path) -> Path | None:
        """The path within this loader's part of the batch. None for a tensor from another loader."""
        prefix = self._info.prefix
        return path[len(prefix) :] if path[: len(prefix)] == prefix else None

    def _search(self, queries: list[Query]) -> None:
        for query in queries:
            if query.counts is not None:
                query.counted_rows = self._loader.share
        search.search(self._loader.dataset, queries, self._history.budget)
        rows_read = max([self._history.rows_counted, *(query.rows_read for query in queries)])
        self._reporter.count_work(rows=rows_read - self._history.rows_counted)
        self._history.rows_counted = rows_read

    def _note_gaps(self, question: Question) -> None:
        (requirement, _), query = question
        if query.is_cut_short:
            reach = f"{query.rows_read} of {len(self._loader.dataset)} rows"
            self._skip(requirement, f"it stopped at its budget of {search.BUDGET_SECONDS:g} s, after {reach}")
        elif query.unreadable:
            self._skip(requirement, f"some rows of {query.unreadable} could not be read as numbers")
        elif query.unread and requirement.need in STORED:
            self._skip(requirement, f"no stored {STORED[requirement.need]} were found in `{query.unread}`")

    def _note_labels(self, question: Question, first_rows: list[int] | None) -> None:
        term, query = question
        if query.counts and self._info.stage == self._step.stage:
            self._step.state(FirstValues).stored_counts[term.requirement.tensor.fields] = dict(query.counts)
        if self._history.labels or not query.counts or term.requirement.need is not Need.CLASSES:
            return
        counts = {label: count for label, count in query.counts.items() if label != term.requirement.allowed.ignore}
        names = libraries.label_names(self._step.modules, term.requirement.size)
        self._reporter.count_classes(f"{self._info.stage}{self._which_loader}", counts, names)
        if not query.matches:
            labels = StoredLabels(self._subject, term, self._loader, query, counts, self._history.budget)
            packages = set().union(*(self._loader.packages_that_load(part) for part, _ in query.columns))
            labels.is_passed_on = packages <= PASS_VALUES_ON and self._loader.is_plain and not self._info.objection
            if not labels.is_passed_on:
                labels.keep_first_batch(query, first_rows)
            self._history.labels = labels

    def _skip(self, requirement: Requirement, why: str) -> None:
        """List this scan as skipped, with the first reason only, since a model may have many embedding tables."""
        if (title := self._title(requirement)) not in self._history.gaps:
            self._history.gaps.add(title)
            self._reporter.skip(title, why)

    def _title(self, requirement: Requirement) -> str:
        what = "labels" if requirement.need is Need.CLASSES else "data"
        return f"the scan of the {split_name(self._info.stage)} {what}{self._which_loader}"


def _is_plain_indexing(requirement: Requirement) -> bool:
    return requirement.need is Need.IDS and "embedding" not in requirement.label


def _role(requirement: Requirement) -> str:
    return "the loss's target" if requirement.is_target else f"the index of `{requirement.label}` at {requirement.site}"
