"""Tests the latest batches on the host against the contract, since after an assert the device cannot be read."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch.utils.data import DataLoader

from sanity_callbacks.checking import rows
from sanity_callbacks.checking.adapter import StepInfo
from sanity_callbacks.checking.step import Step
from sanity_callbacks.engine import late_batches
from sanity_callbacks.engine.first_steps import FirstStep, Term
from sanity_callbacks.engine.reporter import Reporter
from sanity_callbacks.facts import asserting
from sanity_callbacks.facts.contract import Need, Requirement
from sanity_callbacks.observe.containers import Path
from sanity_callbacks.observe.host_batches import HostBatch, HostBatches, Place
from sanity_callbacks.observe.loader_watch import BATCHES_FETCHED_AHEAD, LoaderWatch
from sanity_callbacks.observe.origins import Field
from sanity_callbacks.report import Finding

StepKey = tuple[str | None, int]  # the stage and the index of its loader
StepFor = Callable[[StepKey], Step]


class _KeptTerm(NamedTuple):
    """A term, with the place of its tensor in the batches of one of the step's loaders."""

    term: Term
    prefix: Path  # of that loader's part, in a combined batch
    path: Path


class _Ran(NamedTuple):
    """A kept batch that a step has had, with the tensors that each term is about."""

    batch: HostBatch
    key: StepKey
    tensors: list[tuple[Term, Any]]
    is_of_newest_pass: bool


class Coverage(NamedTuple):
    """How much of the latest steps the host can vouch for."""

    key: StepKey
    batches: int
    tested: list[Term]
    untested: list[Term]  # no copy of their tensor is on the host


def _is_kept(term: Term, may_assert_on_nan: bool) -> bool:
    """Of the tensors that only have to be finite, tables are small enough to keep, and pictures are not."""
    if term.requirement.need is Need.FINITE and not term.requirement.is_enforced:
        return may_assert_on_nan and len(term.route.field.origin.shape) <= 2
    return term.requirement.is_enforced and term.requirement.need is not Need.ROWS


def _path_as_loaded(field: Field, prefix: Path, places: list[Place]) -> Path:
    """A prefetcher or a hook may have repacked the batch. The tensor is then known by its shape, if no other has it."""
    path, origin = field.path[len(prefix) :], field.origin
    alike = [place.path for place in places if (place.shape, place.dtype) == (origin.shape, origin.dtype)]
    return alike[0] if len(alike) == 1 and not prefix and all(place.path != path for place in places) else path


class LateAsserts:
    """The latest batches of a run on an accelerator, and the terms that they have to meet."""

    def __init__(self, reporter: Reporter, loaders: LoaderWatch) -> None:
        self._reporter = reporter
        self.batches = HostBatches(loaders)
        self._terms: dict[StepKey, list[_KeptTerm]] = {}
        self._key_of: WeakKeyDictionary[Any, StepKey] = WeakKeyDictionary()  # by loader
        self._prefix_of: WeakKeyDictionary[Any, Path] = WeakKeyDictionary()

    def learn(self, step: Step, first: FirstStep) -> None:
        """The first step of a loader has worked."""
        key = stage, dataloader = step.info.stage, step.info.dataloader
        feeding = [info for info in step.adapter.loaders(stage, dataloader) if info.stage == stage] if stage else []
        if mover := step.adapter.batch_mover():
            self.batches.keep_moved_batches(*mover)
        may_assert_on_nan = any(map(asserting.asserts_on_nan, asserting.calls(step.record)))
        self._terms[key] = [
            _KeptTerm(term, prefix, _path_as_loaded(term.route.field, prefix, self.batches.places))
            for term in first.terms
            for prefix in {info.prefix for info in feeding} or {()}
            if _is_kept(term, may_assert_on_nan) and term.route.field.path[: len(prefix)] == prefix
        ]
        self.batches.want({whole for _, prefix, path in self._terms[key] for whole in (path, (*prefix, *path))})
        kept = self.batches.kept
        for loader in (*(info.loader for info in feeding), *map(_loader_of, kept[-1:])):
            if isinstance(loader, DataLoader):
                self._key_of[loader] = key
        self._prefix_of.update({info.loader: info.prefix for info in feeding if isinstance(info.loader, DataLoader)})
        for batch in kept:
            if batch.source and batch.number == step.info.batch_index and self._key(batch, step.info) == key:
                # What the host's batch breaks although the step has worked, a hook must have rewritten on the way.
                broken = [term for term, tensor in self._tensors(batch, key) if late_batches.offenders(term, tensor)]
                self._terms[key] = [kept for kept in self._terms[key] if kept.term not in broken]

    def findings(
        self,
        info: StepInfo,
        step_for: Callable[[StepKey], Step],
        is_at_stake: Callable[[Requirement], bool],
        most: int = 0,
    ) -> list[Finding]:
        """About the oldest batch that has run and breaks such a term, among all or the latest `most`."""
        for batch, key, tensors, is_of_newest_pass in [*self._ran(info)][-most:]:
            subject = "a recent batch" if batch.number is None else f"{key[0] or ''} batch {batch.number}".lstrip()
            at_stake = [(term, tensor) for term, tensor in tensors if is_at_stake(term.requirement)]
            for breach, positions in late_batches.breaches(at_stake, subject):
                breach.stage = key[0]
                breach.evidence += _whereabouts(batch, positions)
                if found := late_batches.findings_of(step_for(key), breach, self._reporter):
                    is_same_epoch = is_of_newest_pass or (key[0], info.stage) == ("train", "validation")
                    moment: dict[str, Any] = {"stage": key[0], "dataloader": key[1], "batch": batch.number}
                    return [
                        replace(finding, **moment, epoch=info.epoch if is_same_epoch else None) for finding in found
                    ]
        return []

    def coverage(self, info: StepInfo) -> Coverage:
        """Of the loader whose step was running, or else of the latest that ran."""
        ran = [*self._ran(info)]
        key = (info.stage, info.dataloader)
        key = key if key in self._terms else ran[-1].key if ran else self._main_key()
        own = [entry for entry in ran if entry.key == key and entry.tensors]
        seen = {id(term) for entry in own[-BATCHES_FETCHED_AHEAD:] for term, _ in entry.tensors}
        terms = [kept.term for kept in self._terms.get(key, ()) if kept.term.requirement.is_enforced]
        return Coverage(key, len(own), [t for t in terms if id(t) in seen], [t for t in terms if id(t) not in seen])

    def _ran(self, info: StepInfo) -> Iterator[_Ran]:
        """The oldest first. A loader that no step is known to use counts only for the newest batches."""
        kept = self._numbered(info)
        for at, batch in enumerate(kept):
            key, is_newest_pass = self._key(batch, info), batch.source is kept[-1].source
            is_recent = is_newest_pass or at >= len(kept) - BATCHES_FETCHED_AHEAD
            is_yet_to_run = is_newest_pass and key == (info.stage, info.dataloader) and _lies_ahead(batch, info)
            is_known = (loader := _loader_of(batch)) is not None and loader in self._key_of
            if (is_known or is_recent) and not is_yet_to_run:
                yield _Ran(batch, key, self._tensors(batch, key), is_newest_pass)

    def _numbered(self, info: StepInfo) -> list[HostBatch]:
        """Batches that no DataLoader served are counted back from the latest that was moved."""
        kept = self.batches.kept
        if info.batch_index is None:
            return kept
        first = info.batch_index - (info.batch is None) - len(kept) + 1
        numbered = enumerate(kept, first)
        return [
            batch if batch.source else batch._replace(number=at) for at, batch in numbered if batch.source or at >= 0
        ]

    def _key(self, batch: HostBatch, info: StepInfo) -> StepKey:
        loader = _loader_of(batch)
        fallback = (info.stage, info.dataloader) if info.stage else self._main_key()
        return fallback if loader is None else self._key_of.get(loader, fallback)

    def _main_key(self) -> StepKey:
        return ("train", 0) if ("train", 0) in self._terms else next(iter(self._terms), (None, 0))

    def _tensors(self, batch: HostBatch, key: StepKey) -> list[tuple[Term, Any]]:
        loader = _loader_of(batch)
        own_prefix = None if loader is None else self._prefix_of.get(loader)
        places = (
            (term, path if batch.source else (*prefix, *path))  # a batch is moved once it is combined
            for term, prefix, path in self._terms.get(key, ())
            if own_prefix in (None, prefix)
        )
        return [(term, batch.parts[path]) for term, path in places if path in batch.parts]


def _loader_of(batch: HostBatch) -> Any:
    return batch.source.loader() if batch.source else None


def _whereabouts(batch: HostBatch, positions: list[int]) -> list[str]:
    drawn, loader = batch.source.rows(batch.number or 0) if batch.source else None, _loader_of(batch)
    if not drawn or loader is None:
        return []
    return [rows.whereabouts(loader.dataset, drawn, positions[0] if positions else None)]


def _lies_ahead(batch: HostBatch, info: StepInfo) -> bool:
    return info.batch_index is not None and (batch.number or 0) > info.batch_index
