"""Tests the latest batches on the host against the contract, since after an assert the device cannot be read."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch.utils.data import DataLoader

from sanity_callbacks.contract import late_batches
from sanity_callbacks.contract.objections import objection
from sanity_callbacks.contract.requirements import Need, Requirement
from sanity_callbacks.contract.routes import Term
from sanity_callbacks.contract.writer import MAY_BE_CAUGHT
from sanity_callbacks.crash.asserts import asserting
from sanity_callbacks.crash.asserts.host_batches import HostBatch, HostBatches, Place
from sanity_callbacks.crash.history import Baseline
from sanity_callbacks.introspect.containers import Path
from sanity_callbacks.observe.loader_watch import LoaderWatch, Pass
from sanity_callbacks.observe.origins import Field
from sanity_callbacks.ops.heads import head_of
from sanity_callbacks.step.adapter import LoaderInfo, StepInfo
from sanity_callbacks.step.view import Step

LoaderKey = tuple[str | None, int]  # the stage and the index of its loader


class _KeptTerm(NamedTuple):
    """A term, with the place of its tensor in the batches of one of the step's loaders."""

    term: Term
    prefix: Path  # of that loader's part, in a combined batch
    path: Path
    doubt: str | None


class TestedBatch(NamedTuple):
    """One term, tested on one kept batch that a step has had."""

    term: Term
    batch: HostBatch
    key: LoaderKey
    number: int | None  # of the batch, as the framework counts
    age: int  # how many batches have run since
    is_of_latest_pass: bool  # of its stage
    tensor: Any
    offenders: list[float]  # the values that break the term
    doubt: str | None  # why a breach may have done no harm


def _is_kept(term: Term, may_assert_on_nan: bool) -> bool:
    """Whether to keep the term's tensor. Of those that only have to be finite, tables are small enough, images not."""
    if term.requirement.need is Need.FINITE and not term.requirement.is_enforced:
        return may_assert_on_nan and len(term.route.field.origin.shape) <= 2
    return term.requirement.is_enforced and term.requirement.need is not Need.ROWS


def _path_as_loaded(field: Field, prefix: Path, places: list[Place]) -> Path:
    """The field's path in the loaded batch. If a prefetcher or hook has repacked that, a unique shape identifies it."""
    path, origin = field.path[len(prefix) :], field.origin
    alike = [place.path for place in places if (place.shape, place.dtype) == (origin.shape, origin.dtype)]
    return alike[0] if len(alike) == 1 and not prefix and all(place.path != path for place in places) else path


def _is_outdated(requirement: Requirement) -> bool:
    """Whether the head or table that set the limit has been replaced or resized since the first step."""
    head = head_of(requirement.table) if requirement.need is Need.CLASSES else None
    site = head.site if head else requirement.site if requirement.need is Need.IDS else None
    if site is None or site.layer_ref is None:
        return False
    return site.layer is None or getattr(site.layer, "num_embeddings", requirement.size) != requirement.size


def _loader_of(batch: HostBatch) -> Any:
    return batch.source.loader() if batch.source else None


class LateAsserts:
    """The latest batches of a run on an accelerator, and the terms that they have to meet."""

    def __init__(self, loaders: LoaderWatch) -> None:
        self.batches = HostBatches(loaders)
        self._terms: dict[LoaderKey, list[_KeptTerm]] = {}
        self._key_of: WeakKeyDictionary[Any, LoaderKey] = WeakKeyDictionary()  # by loader
        self._key_of_dataset: dict[int, LoaderKey] = {}
        self._prefix_of: WeakKeyDictionary[Any, Path] = WeakKeyDictionary()
        self._offsets: WeakKeyDictionary[Pass, int] = WeakKeyDictionary()  # of the framework's count of batches

    def learn(self, step: Step, first: Baseline) -> None:
        """Note which tensors to keep for a loader, and their terms. Called when its first step has worked."""
        key = stage, dataloader = step.stage, step.info.dataloader
        feeding = [info for info in step.adapter.loaders(stage, dataloader) if info.stage == stage] if stage else []
        feeding = feeding or [LoaderInfo(stage or "", (), None)]
        if mover := step.adapter.batch_mover():
            self.batches.keep_moved_batches(*mover)
        self._terms[key] = list(self._terms_of(step, first, feeding))
        own_number = min(info.batch_number for info in feeding)

        def is_needed(batch: HostBatch) -> bool:
            """Whether to keep the batch. Whatever came before the first training step has not asserted."""
            is_earlier = batch.source and (not batch.source.is_under_way or (batch.number or 0) < own_number)
            return not (stage == "train" and is_earlier)

        paths = {whole for _, prefix, path, _ in self._terms[key] for whole in (path, (*prefix, *path))}
        self.batches.want(paths, is_needed)
        kept = self.batches.kept
        for loader in (*(info.loader for info in feeding), *map(_loader_of, kept[-1:])):
            if isinstance(loader, DataLoader):
                self._key_of[loader] = self._key_of_dataset[id(loader.dataset)] = key
        self._prefix_of.update({info.loader: info.prefix for info in feeding if isinstance(info.loader, DataLoader)})
        self._align(kept, step.info)
        for batch in kept:
            if batch.source and batch.number == own_number and self._known_key(batch) == key:
                # What the host's batch breaks although the step has worked, a hook must have rewritten on the way.
                broken = [kept for kept, part in self._parts(batch, key) if late_batches.offenders(kept.term, part)]
                self._terms[key] = [kept for kept in self._terms[key] if kept not in broken]

    def _terms_of(self, step: Step, first: Baseline, feeding: list[LoaderInfo]) -> Iterator[_KeptTerm]:
        may_assert_on_nan = any(map(asserting.asserts_on_nan, asserting.calls(step.record)))
        for term in first.terms:
            if term.requirement.doubt == MAY_BE_CAUGHT:  # no handler undoes an assert
                term = term._replace(requirement=replace(term.requirement, doubt=None))
            for info in feeding:
                field, prefix = term.route.field, info.prefix
                if _is_kept(term, may_assert_on_nan) and field.path[: len(prefix)] == prefix:
                    path = _path_as_loaded(field, prefix, self.batches.places)
                    yield _KeptTerm(term, prefix, path, objection(step, info, term))

    def terms(self, key: LoaderKey) -> list[Term]:
        return [kept.term for kept in self._terms.get(key, ())]

    def key_for(self, info: StepInfo) -> LoaderKey:
        """The key of the step's loader, or else of the training loader, or else of any."""
        keys = ((info.stage, info.dataloader), ("train", 0), *self._terms)
        return next((key for key in keys if key in self._terms), keys[0])

    def results(self, info: StepInfo) -> Iterator[TestedBatch]:
        """Test each kept batch that has run against each of its terms, oldest first."""
        ran = list(self._ran(info))
        latest_pass = {key: batch.source for batch, key, _ in ran}
        for at, (batch, key, number) in enumerate(ran, 1):
            is_foreign = batch.source is not None and self._known_key(batch) is None
            is_of_latest_pass = batch.source is latest_pass[key] or bool(batch.source and batch.source.is_under_way)
            for (term, _, _, doubt), part in self._parts(batch, key):
                if not _is_outdated(term.requirement):
                    doubt = doubt or ("it is another loader's" if is_foreign else None)
                    offenders = late_batches.offenders(term, part)
                    yield TestedBatch(
                        term, batch, key, number, len(ran) - at, is_of_latest_pass, part, offenders, doubt
                    )

    def _ran(self, info: StepInfo) -> Iterator[tuple[HostBatch, LoaderKey, int | None]]:
        """The kept batches that are not still waiting for their step, each with its number."""
        kept, running = self.batches.kept, (info.stage, info.dataloader)
        self._align(kept, info)
        for at, batch in enumerate(kept, 1):
            key = self._known_key(batch) or (running if info.stage else self.key_for(info))
            if batch.source:
                number = (batch.number or 0) + self._offsets.get(batch.source, 0)
            elif info.batch_index is None:
                yield batch, key, None
                continue
            else:  # counted back from the latest that was moved
                number = info.batch_index - (info.batch is None) - (len(kept) - at)
            is_of_this_pass = batch.source is kept[-1].source and key == running and info.batch_index is not None
            if number >= 0 and not (is_of_this_pass and number > (info.batch_index or 0)):
                yield batch, key, number

    def _align(self, kept: list[HostBatch], info: StepInfo) -> None:
        """Note how far the framework's batch count is ahead of each pass's, after a resume or a restarted loader."""
        newest = {batch.source: batch for batch in kept}
        for source, batch in newest.items():
            if source and source.is_under_way and self._known_key(batch) == (info.stage, info.dataloader):
                behind = 0 if info.batch is None else (info.batch_index or 0) - (batch.number or 0)
                self._offsets[source] = max(self._offsets.get(source, 0), source.batches_skipped, behind)

    def _known_key(self, batch: HostBatch) -> LoaderKey | None:
        if batch.source is None:
            return None
        loader = batch.source.loader()
        return (None if loader is None else self._key_of.get(loader)) or self._key_of_dataset.get(
            batch.source.dataset_id
        )

    def _parts(self, batch: HostBatch, key: LoaderKey) -> list[tuple[_KeptTerm, Any]]:
        loader = _loader_of(batch)
        own_prefix = None if loader is None else self._prefix_of.get(loader)
        places = (
            (kept, kept.path if batch.source else (*kept.prefix, *kept.path))  # a batch is moved once it is combined
            for kept in self._terms.get(key, ())
            if own_prefix in (None, kept.prefix)
        )
        return [(kept, batch.parts[path]) for kept, path in places if path in batch.parts]
