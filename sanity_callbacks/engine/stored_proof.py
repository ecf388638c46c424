"""What must be shown before a stored value, or a lone last row, is blamed for a failure that has yet to come."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch

from sanity_callbacks.checking.adapter import LoaderInfo
from sanity_callbacks.checking.step import Step
from sanity_callbacks.engine.breaches import offenders, offenders_in, rows_holding
from sanity_callbacks.facts import non_finite, routes
from sanity_callbacks.facts.contract import Need, Requirement
from sanity_callbacks.facts.routes import NoProofError, Route
from sanity_callbacks.observe import branches, containers
from sanity_callbacks.scan.loaders import Loader
from sanity_callbacks.scan.search import Matches, Query


class Question(NamedTuple):
    """A requirement, put to the stored data."""

    requirement: Requirement
    route: Route
    query: Query

    def offenders(self, matches: Matches) -> list[float]:
        """The distinct values that break it, in a sample of these rows."""
        return offenders(self.requirement, self.route, matches.sample().read())


class Arrivals(NamedTuple):
    """Stored rows whose bad values come out of the loader."""

    matches: Matches
    values: list[float]


def require_certain_failure(step: Step, info: LoaderInfo, requirement: Requirement, route: Route) -> None:
    """The step would hand a breach to the call, as it handed on the first batch. Raises NoProofError."""
    if requirement.doubt:
        raise NoProofError(requirement.doubt)
    if route.crops and step.record.uses.has_read_batch_numbers:
        raise NoProofError(f"the step may slice `{route.field.name}` by a number from the batch")
    routes.require_fixed_limit(step.origins, step.names, requirement)
    routes.require_untested_size(requirement)
    routes.require_no_wider_layer(step.origins, step.names, requirement, step.record.results)
    if info.stage != step.info.stage and not requirement.is_target:
        for module in step.modules:
            if branches.tests_the_mode(type(module)):
                raise NoProofError(f"`{type(module).__name__}` may treat it otherwise in evaluation")
    if requirement.need is Need.FINITE and not requirement.is_enforced and info.stage == "train":
        guard = f"`{info.gradient_hook}`" if info.gradient_hook else None
        if guard := guard or non_finite.guard_of_the_update(
            step.record.observer, step.record.uses, step.info.optimizers
        ):
            raise NoProofError(f"{guard} may keep it from the weights")


def arrivals(loader: Loader, question: Question, matches: Matches) -> Arrivals | None:
    """None if the dataset or the loader mends what was tried. Raises NoAnswerError."""
    found, first = question.offenders(matches), matches.only(slice(1))
    if len(found) == 1 or not question.requirement.allowed.is_whole:
        return Arrivals(matches, found) if _arrives(loader, question, first, found) else None
    # A dataset may map one code, such as -1 for "unknown", and pass another on.
    tried, proved = dict.fromkeys((question.offenders(first)[0], found[0], found[-1])), []
    for value in tried:
        holders = matches.sample().where(partial(rows_holding, question.route, [value]))
        if _arrives(loader, question, holders.only(slice(1)) if len(holders.rows) else first, [value]):
            proved.append(value)
    if len(proved) == len(tried):
        return Arrivals(matches, found)
    return Arrivals(matches.where(partial(rows_holding, question.route, proved)), sorted(proved)) if proved else None


def _arrives(loader: Loader, question: Question, suspect: Matches, stored: list[float]) -> bool:
    """Whether one of the stored values is still there in the batch of this row."""
    requirement, route, query = question

    def holds_it(tensor: torch.Tensor) -> bool:
        found = offenders_in(requirement, route, tensor)
        return not set(stored).isdisjoint(found) if requirement.allowed.is_whole else bool(found)

    block = suspect.read()
    is_like_the_first = block.values.size == math.prod(query.wanted.shape[1:])
    if loader.passes_on(suspect.part, suspect.column) and is_like_the_first:
        return holds_it(torch.as_tensor(block.values.reshape(1, *query.wanted.shape[1:]).copy()))
    return loader.serves(int(suspect.rows[0]), lambda batch: holds_it(part_of(batch, query.wanted.path)))


def serves_lone_row(loader: Loader, requirement: Requirement, route: Route, path: containers.Path) -> bool:
    """Whether a last batch that is drawn with one row also comes out with one. Raises NoAnswerError."""
    return loader.changes_nothing or loader.serves(
        None, lambda batch: bool(offenders_in(requirement, route, part_of(batch, path)))
    )


def part_of(batch: Any, path: containers.Path) -> torch.Tensor:
    return torch.as_tensor(containers.follow(batch, "", path)[0]).cpu()
