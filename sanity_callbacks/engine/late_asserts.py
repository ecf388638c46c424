"""Explains a device-side assert from the host alone: the device can no longer be read."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from torch.utils.data import DataLoader

from sanity_callbacks.checking import rows
from sanity_callbacks.checking.adapter import StepInfo
from sanity_callbacks.checking.step import Step
from sanity_callbacks.engine import late_batches
from sanity_callbacks.engine.first_steps import FirstStep, Term
from sanity_callbacks.engine.reporter import Reporter
from sanity_callbacks.facts.contract import Need
from sanity_callbacks.observe.containers import Path
from sanity_callbacks.observe.host_batches import HostBatch, HostBatches, getters_for
from sanity_callbacks.observe.loader_watch import LoaderWatch
from sanity_callbacks.report import Finding

StepKey = tuple[str | None, int]  # the stage and the index of its loader


def _is_kept(term: Term) -> bool:
    """Of the tensors that only have to be finite, tables are small enough to keep, and pictures are not."""
    if term.requirement.need is Need.FINITE:
        return term.requirement.is_enforced or len(term.route.field.origin.shape) <= 2
    return term.requirement.is_enforced and term.requirement.need is not Need.ROWS


class LateAsserts:
    """The last few batches of a run on an accelerator, and the terms that they have to meet."""

    def __init__(self, reporter: Reporter, loaders: LoaderWatch) -> None:
        self._reporter = reporter
        self.batches = HostBatches(loaders)
        self._terms: dict[StepKey, list[Term]] = {}
        self._prefixes: dict[StepKey, list[Path]] = {}
        self._key_of: WeakKeyDictionary[Any, StepKey] = WeakKeyDictionary()  # by loader

    def learn(self, step: Step, first: FirstStep) -> None:
        """The first step of a loader has worked."""
        key = step.info.stage, step.info.dataloader
        loaders = step.adapter.loaders(step.info.stage, step.info.dataloader) if step.info.stage else []
        prefixes = self._prefixes[key] = [info.prefix for info in loaders if info.stage == step.info.stage] or [()]
        if mover := step.adapter.batch_mover():
            self.batches.keep_moved_batches(*mover)
        wanted = {}
        terms = list(filter(_is_kept, first.terms))
        for field in {term.route.field for term in terms}:
            for skipped in {len(prefix) for prefix in prefixes if field.path[: len(prefix)] == prefix}:
                if (getters := getters_for(field.path[skipped:], field.holders[skipped:])) is not None:
                    wanted[field.path[skipped:]] = getters
        self.batches.want(wanted)
        self._terms[key] = terms
        served = [self._loader_of(batch) for batch in self.batches.kept[-1:]]
        for loader in served or [info.loader for info in loaders if info.stage == step.info.stage]:
            if isinstance(loader, DataLoader):
                self._key_of[loader] = key
        for batch in self.batches.kept:
            if batch.number == step.info.batch_index and self._key(batch, step.info) == key:
                # What the host's batch breaks although the step has worked, a hook must have rewritten on the way.
                tensors = self._tensors(batch, key)
                is_rewritten = [late_batches.offenders(term, tensors.get(term.route.field.path)) for term in terms]
                self._terms[key] = [term for term, found in zip(terms, is_rewritten, strict=True) if not found]

    def findings(self, info: StepInfo, step_for: Callable[[StepKey], Step], is_enforced: bool) -> list[Finding]:
        """About the oldest batch that has run and breaks a term that a kernel enforces, or one that none does."""
        kept = self._numbered(info)
        for batch in kept:
            key = self._key(batch, info)
            is_newest_pass = batch.source is kept[-1].source
            if is_newest_pass and key == (info.stage, info.dataloader) and _is_yet_to_run(batch, info):
                break
            terms = [term for term in self._terms.get(key, ()) if term.requirement.is_enforced is is_enforced]
            subject = f"{key[0]} batch {batch.number}" if key[0] else f"batch {batch.number}"
            for breach, positions in late_batches.breaches(terms, self._tensors(batch, key), subject):
                breach.stage = key[0]
                breach.evidence += self._whereabouts(batch, positions)
                if found := late_batches.findings_of(step_for(key), breach, self._reporter):
                    is_same_epoch = is_newest_pass or (key[0], info.stage) == ("train", "validation")
                    moment: dict[str, Any] = {"stage": key[0], "dataloader": key[1], "batch": batch.number}
                    return [
                        replace(finding, **moment, epoch=info.epoch if is_same_epoch else None) for finding in found
                    ]
        return []

    def _numbered(self, info: StepInfo) -> list[HostBatch]:
        """Batches that no DataLoader served are counted back from the latest that was moved."""
        kept = self.batches.kept
        latest = (info.batch_index or 0) - (info.batch is None)
        numbered = [
            batch if batch.source else batch._replace(number=latest - behind) for behind, batch in enumerate(kept[::-1])
        ]
        return [batch for batch in numbered[::-1] if batch.number >= 0]

    def _key(self, batch: HostBatch, info: StepInfo) -> StepKey:
        loader = self._loader_of(batch)
        fallback = (info.stage, info.dataloader) if info.stage else next(iter(self._terms), (None, 0))
        return fallback if loader is None else self._key_of.get(loader, fallback)

    def _loader_of(self, batch: HostBatch) -> Any:
        return batch.source.loader() if batch.source else None

    def _tensors(self, batch: HostBatch, key: StepKey) -> dict[Path, Any]:
        prefixes = self._prefixes.get(key, [()])
        return {(*prefix, *path): part for prefix in prefixes for path, part in batch.parts.items()}

    def _whereabouts(self, batch: HostBatch, positions: list[int]) -> list[str]:
        drawn, loader = batch.source.rows(batch.number) if batch.source else None, self._loader_of(batch)
        if not drawn or loader is None:
            return []
        return [rows.whereabouts(loader.dataset, drawn, positions[0] if positions else None)]


def _is_yet_to_run(batch: HostBatch, info: StepInfo) -> bool:
    return info.batch_index is not None and batch.number > info.batch_index
