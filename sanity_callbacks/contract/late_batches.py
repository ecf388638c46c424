"""Tests a later batch against the contract of the first step, and says where in the dataset a bad value lies."""

from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from sanity_callbacks.contract.requirements import Breach, Need
from sanity_callbacks.crash.first_steps import Term
from sanity_callbacks.report import Finding
from sanity_callbacks.step import registry
from sanity_callbacks.step.registry import When
from sanity_callbacks.step.reporter import Reporter
from sanity_callbacks.step.view import Step

_ABOUT_SIZES = (Need.LENGTH, Need.ROWS)


def offenders(term: Term, tensor: Any) -> list[float]:
    if not isinstance(tensor, Tensor) or not find_spec("numpy"):
        return []
    from sanity_callbacks.contract.breaches import offenders_in  # it needs NumPy

    return offenders_in(term.requirement, term.route, tensor.detach().cpu())


def _first_column(term: Term, row: Tensor) -> int | None:
    from sanity_callbacks.contract.breaches import first_column  # it needs NumPy
    from sanity_callbacks.stored.columns import Block, as_array

    return first_column(*term, Block(as_array(row)))


def bad_positions(term: Term, tensor: Tensor) -> list[int]:
    """Along the first dimension."""
    if term.requirement.need in _ABOUT_SIZES or not tensor.ndim:
        return []
    return [at for at, row in enumerate(tensor.detach().cpu().split(1)) if offenders(term, row)]


def breaches(tensors: Iterable[tuple[Term, Any]], subject: str) -> Iterator[tuple[Breach, list[int]]]:
    """Each with the positions in the batch that break it."""
    for term, tensor in tensors:
        field = term.route.field
        if not (found := offenders(term, tensor)):
            continue
        breach, positions = Breach(term.requirement, subject, found), bad_positions(term, tensor)
        if positions:
            count = f"{len(positions)} of its {len(tensor)} rows {'is' if len(positions) == 1 else 'are'} affected"
            column = _first_column(term, tensor[positions[0]][None])
            place = f"position {positions[0]}" + ("" if column is None else f", in column {column}")
            breach.evidence.append(f"in `{field.name}`, {count}, first at {place}")
        if term.requirement.need is Need.CLASSES:
            labels = torch.atleast_1d(tensor.detach().cpu()).double()
            breach.least, breach.total = float(labels.clamp(min=0).min()), labels.numel()
            breach.greatest = float(labels.max())
        yield breach, positions


def findings_of(step: Step, breach: Breach, reporter: Reporter) -> list[Finding]:
    checks = registry.checks_for(When.BREACH, breach.requirement.need, step.settings.ignore)
    return [found.finding for found in reporter.run_checks(checks, (step, breach))]
