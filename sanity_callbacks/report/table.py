"""The facts of the first step as a table, and that table as text."""

from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import NamedTuple

from sanity_callbacks import render
from sanity_callbacks.report import phrases
from sanity_callbacks.report.contents import Contents, FirstStep
from sanity_callbacks.report.facts import LossFacts, ModelFacts

_MOST_CLASSES_LISTED = 12
_WIDEST_COLUMN = 40  # a longer cell shifts its own row, and no other


class Section(NamedTuple):
    """Rows that share their columns. Each row has as many cells as the others."""

    title: str
    rows: list[tuple[str, ...]]


def of_first_step(step: FirstStep | None) -> Iterator[Section]:
    if step is None:
        return
    if step.tensors:
        rows: list[tuple[str, ...]] = [
            (name, str(shape), dtype, device, phrases.value_range(low, high))
            for name, shape, dtype, device, low, high in step.tensors
        ]
        if step.unlisted_tensors:
            rows.append((f"and {step.unlisted_tensors:,} more", "", "", "", ""))
        yield Section(f"first {render.printable(step.stage)} batch" if step.stage else "first batch", rows)
    if step.model:
        yield Section("model", [(", ".join(step.model.devices), ", ".join(step.model.dtypes), _parameters(step.model))])
    if rows := list(_loss_rows(step)):
        yield Section("first loss", rows)


def of_coverage(report: Contents) -> Iterator[Section]:
    """How much was audited, and what was not."""
    if report.checks:
        done = [render.counted(count, f"{stage} batch", f"{stage} batches") for stage, count in report.batches.items()]
        done += [render.counted(report.scanned_rows, "stored row")] if report.scanned_rows else []
        yield Section("audited", [(render.counted(report.checks, "check") + " of " * bool(done) + ", ".join(done),)])
    if ignored := phrases.ignored(report):
        yield Section("ignored", [(ignored,)])
    if report.skipped:
        yield Section("skipped", [(str(entry),) for entry in report.skipped])


def class_total(counts: Mapping[int, int]) -> str:
    return f"{sum(counts.values()):,} labels in {render.counted(len(counts), 'class', 'classes')}"


def as_text(report: Contents) -> str:
    splits = report.class_counts.items()
    counts = [(split, class_total(counts), _class_list(counts, report.class_names)) for split, counts in splits]
    sections = [*of_first_step(report.first_step), Section("class counts", [*counts]), *of_coverage(report)]
    sections = [section for section in sections if section.rows]
    title_width = max((len(section.title) for section in sections), default=0)
    lines = []
    for section in sections:
        for title, row in zip_longest([section.title], _aligned(section.rows), fillvalue=""):
            lines.append(f"{title:<{title_width}}  {row}".rstrip())
    return "\n".join(lines)


def _aligned(rows: list[tuple[str, ...]]) -> Iterator[str]:
    cells = [[render.printable(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True) if width)


def _parameters(model: ModelFacts) -> str:
    counts = {
        "trainable parameters": model.trainable,
        "frozen": model.frozen,
        "without a gradient": model.without_gradient,
        "in no optimizer": model.in_no_optimizer,
    }
    return ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count is not None)


def _loss_rows(step: FirstStep) -> Iterator[tuple[str, ...]]:
    for loss in step.losses:
        yield loss.name, phrases.against_chance(loss), _labels(loss), loss.place
    printed = (loss.value if loss.mean is None else loss.mean for loss in step.losses)
    shown = [phrases.loss_value(value) for value in printed if value is not None]
    if step.loss is not None and shown != [phrases.loss_value(step.loss)]:
        yield "the step's loss", phrases.loss_value(step.loss), "", ""


def _labels(loss: LossFacts) -> str:
    ignored = "" if loss.ignore_index is None else f"ignore_index={loss.ignore_index}"
    return ", ".join(filter(None, (phrases.labels_against_classes(loss), ignored)))


def _class_list(counts: Mapping[int, int], names: Mapping[int, str]) -> str:
    if len(counts) <= _MOST_CLASSES_LISTED:
        return "  ".join(f"{names.get(label, label)}: {count:,}" for label, count in counts.items())
    rarest, commonest = min(counts, key=counts.__getitem__), max(counts, key=counts.__getitem__)
    if counts[rarest] == counts[commonest]:
        return f"{counts[rarest]:,} of each"
    ends = (f"{counts[label]:,} of class {names.get(label, label)}" for label in (rarest, commonest))
    return f"from {' to '.join(ends)}"
