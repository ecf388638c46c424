"""Decides, loader by loader, whether stored labels can be judged, and reports a bad one only with proof."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from sanity_callbacks.containers import Path
from sanity_callbacks.render import counted
from sanity_callbacks.report import Finding
from sanity_callbacks.rules.labels import LABEL_RANGE, Limits, classes_phrase, range_advice
from sanity_callbacks.rules.step import LabelUse, Step
from sanity_callbacks.scan import layout, proof, sampling, stores
from sanity_callbacks.scan.layout import Bounds, Search
from sanity_callbacks.scan.proof import NoProofError
from sanity_callbacks.values import Span

_DATA = {"train": "training", "validation": "validation"}


class LabelSource(NamedTuple):
    """A loader that an adapter offers for scanning."""

    stage: str
    key: Path  # among several loaders
    loader: Any
    prefix: Path = ()  # where its part sits in a combined batch
    most_batches: float = math.inf
    obstacle: str | None = None


def title(stage: str, key: Path = ()) -> str:
    return f"the scan of the {_DATA[stage]} labels" + "".join(f" of loader {part!r}" for part in key)


def scan(step: Step, find_sources: Callable[[], list[LabelSource]]) -> Iterator[Finding]:
    """Called whenever weights may be about to change; each use of labels is judged once."""
    done: set[object] = step.memory.setdefault("scanned", set())
    uses = [use for use in step.label_uses if id(use) not in done]
    done.update(map(id, uses))
    if not uses:
        if not step.label_uses and step.observer.unseen and not step.losses:
            step.skipped["the label scan"] = "no loss was seen"
        return
    by_cause: dict[str, Finding] = {}
    for source in find_sources():
        for use in uses:
            try:
                for finding in _scan_for(step, source, use, done):
                    if first := by_cause.get(finding.cause):  # the other side of a split
                        finding = replace(first, notes=(*first.notes, finding.notes[1]))
                    by_cause[finding.cause] = finding
            except NoProofError as reason:
                step.skipped.setdefault(title(source.stage, source.key), str(reason))
    yield from by_cause.values()


def _scan_for(step: Step, source: LabelSource, use: LabelUse, done: set[object]) -> Iterator[Finding]:
    if source.obstacle:
        raise NoProofError(source.obstacle)
    route = proof.route_to(step, use)
    if route.field.path[: len(source.prefix)] != source.prefix:
        return
    path = route.field.path[len(source.prefix) :]
    bounds = Bounds(use.low, use.classes, use.ignore_index)
    if (key := (source.stage, source.key, path, bounds, repr(route.crops))) in done:
        return
    done.add(key)
    dataset = _dataset(source.loader)
    search = Search(bounds, route.crops)
    tree = layout.describe(dataset, stores.Wanted(path, len(route.field.origin.shape)), search)
    bad = tree.bad_rows(None, search)
    step.checks += 1
    if (counted_key := (source.stage, source.key)) not in done:
        done.add(counted_key)
        step.scanned_rows += min(search.rows_read, tree.size) if search.gaps else tree.size
    if search.gaps:
        step.skipped[title(source.stage, source.key)] = search.gaps[0]
    if bad is None:
        return
    drawable = sampling.drawable_rows(source.loader, tree.size, source.most_batches)
    if drawable is None:
        raise NoProofError("some are out of range, but it is not known which rows the sampler draws")
    rows = np.flatnonzero(bad & drawable)
    if len(rows):
        stored = bounds.offenders(tree.labels(rows[:1], search))
        proof.require_fixed_classes(step, use)
        proof.require_certain_failure(step, use, stored)
        proof.require_same_label(source.loader, int(rows[0]), path, route, stored, bounds)
        yield _finding(step, source, use, tree, rows, search)


def _dataset(loader: Any) -> Any:
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        raise NoProofError("they do not come from a plain DataLoader")
    if isinstance(loader.dataset, IterableDataset) or not hasattr(loader.dataset, "__len__"):
        raise NoProofError("the dataset is a stream")
    if loader.batch_sampler is None:
        raise NoProofError("the dataset makes its own batches")
    return loader.dataset


def _finding(step: Step, source: LabelSource, use: LabelUse, tree: layout.Node, rows: Any, search: Search) -> Finding:
    sample = rows[:: max(1, len(rows) // 10_000)]
    bad = search.bounds.offenders(tree.labels(sample, search))
    column, row = tree.locate(int(rows[0]))
    file = column.file_of(row)
    first = f"row {row} of {column.name}" + (f" ({file})" if file else "")
    first += f", which is row {rows[0]} of the loader's dataset" if row != rows[0] else ""
    data = f"the {_DATA[source.stage]} data" + "".join(f" of loader {part!r}" for part in source.key)
    verb = "is" if len(rows) == 1 else "are"
    span = Span(tree.least_label(search) if bad == [use.classes] else 0, bad[-1])
    limits = Limits(use.classes, use.ignore_index, use.scores, use.takes_ignore_index)
    finding = step.finding(
        LABEL_RANGE,
        use.site,
        f"{data} contains {classes_phrase(bad)}, but the model scores {counted(use.classes, 'class', 'classes')}",
        range_advice(step, bad, span, limits),
        [
            f"valid classes are 0 to {use.classes - 1}; `{use.label}` would fail on reaching such a row",
            f"in {data}, {len(rows)} of {counted(tree.size, 'row')} {verb} affected, first {first}",
        ],
        cause=(column.name, bad, use.classes),
    )
    return replace(finding, stage=source.stage)
