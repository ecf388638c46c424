"""Stored rows, or a later batch, with values or sizes that a call of the first step cannot take."""

import math
from collections.abc import Iterator

from sanity_callbacks.contract.requirements import Breach, Need, Requirement
from sanity_callbacks.contract.view import on_breach
from sanity_callbacks.ops import values
from sanity_callbacks.ops.optimizers import is_scaled
from sanity_callbacks.plugin import Finding, Step
from sanity_callbacks.render import counted
from sanity_callbacks.report import Severity
from sanity_callbacks.rules.common.wording import DROP_LAST, MAKE_ROOM, consequence, non_finite_advice

_CAP_THE_GRADIENT = ("F.smooth_l1_loss", "F.huber_loss")  # of an infinite target, though not of NaN


def _field(step: Step, needed: Requirement) -> str:
    field = step.origins.field_of(needed.tensor)
    return f"`{field.name}`" if field else "the batch"


def _is_embedding(needed: Requirement) -> bool:
    return "embedding" in needed.label and hasattr(needed.site.layer, "num_embeddings")


def _table(step: Step, needed: Requirement) -> str:
    if _is_embedding(needed) or needed.table is None:
        return step.layer(needed.site.layer)
    return step.describe(needed.table, f"the table of `{needed.label}`")


@on_breach(Need.IDS, codes="index-range")
def name_bad_ids(step: Step, breach: Breach) -> Iterator[Finding]:
    needed, bad = breach.requirement, [int(value) for value in breach.values]
    if bad[0] < 0:
        advice = f"if {bad[0]} marks padding or a missing value, replace it with a valid id before the lookup"
    else:
        advice = MAKE_ROOM.format(bad[-1] + 1)
        advice = step.advice("widen-table", advice, needed.site if _is_embedding(needed) else None, size=needed.size)
    table = _table(step, needed)
    yield step.finding(
        "index-range",
        needed.site,
        f"{breach.subject} contains {values.named(bad, 'id', 'ids')}, but {table} has {counted(needed.size, 'row')}",
        advice,
        [f"valid ids in {_field(step, needed)} are 0 to {needed.size - 1}; {consequence(breach)}", *breach.evidence],
        cause=(breach.store, bad, table),
    )


@on_breach(Need.LENGTH, codes="index-range")
def name_long_sequences(step: Step, breach: Breach) -> Iterator[Finding]:
    needed, longest = breach.requirement, int(breach.values[-1])
    table = _table(step, needed)
    advice = f"cut the sequences to {needed.size}, or make room for {longest} positions"
    yield step.finding(
        "index-range",
        needed.site,
        f"{breach.subject} contains a sequence of length {longest}, but {table} has {counted(needed.size, 'position')}",
        step.advice("shorten-sequences", advice, needed.site, size=needed.size),
        [f"each place in {_field(step, needed)} needs a position; {consequence(breach)}", *breach.evidence],
        cause=(breach.store, "length", table),
    )


@on_breach(Need.PROBABILITIES, codes="target-range")
def name_bad_binary_targets(step: Step, breach: Breach) -> Iterator[Finding]:
    needed, bad = breach.requirement, breach.values
    if bad[0] > 0 and bad[-1] == 255:
        advice = "if these are pixel values, divide them by 255; if 255 marks void pixels, mask those entries out"
    elif bad == [-1]:
        advice = "if -1 marks a missing label, mask those entries out; if it is the negative class, make it 0"
    else:
        advice = "scale the targets into [0, 1]; if they are mistakes, correct those rows"
    effect = consequence(breach) if needed.is_enforced else "with such a target the loss can fall without limit"
    yield step.finding(
        "target-range",
        needed.site,
        f"{breach.subject} contains {values.named(bad, 'target', 'targets')}, "
        f"but `{needed.label}` needs values from 0 to 1",
        advice,
        [f"the target is {_field(step, needed)}; {effect}", *breach.evidence],
        "error" if needed.is_fatal else "warning",
        cause=(breach.store, bad),
    )


@on_breach(Need.FINITE, codes="non-finite")
def name_non_finite_values(step: Step, breach: Breach) -> Iterator[Finding]:
    needed, bad = breach.requirement, values.named(breach.values)
    severity: Severity = "warning"
    if needed.is_enforced:
        severity, effect = "error", consequence(breach)
    elif breach.store is None:
        severity, effect = "error", "all that is computed from such a value is NaN or inf as well"
    elif breach.stage != "train" or not _breaks_the_gradient(needed, breach.values):
        effect = "the loss of a batch with such a row would not be finite"
    elif step.info.scales_gradients or any(map(is_scaled, step.record.trained_losses)):
        effect = "the gradient scaler would skip each batch with such a row, and lower its scale"
    else:
        severity, effect = "error", "one batch with such a row would turn the weights into NaN"
    is_in_a_layer = not needed.is_target and needed.site.layer is not None
    taker = step.layer(needed.site.layer) if is_in_a_layer else f"`{needed.label}`"
    yield step.finding(
        "non-finite",
        needed.site,
        f"{breach.subject} contains {bad}, which {'would reach' if breach.store else 'has reached'} {taker}",
        non_finite_advice(any(map(math.isnan, breach.values)), needed.is_target),
        [f"it arrives in {_field(step, needed)}; {effect}", *breach.evidence],
        severity,
        cause=(breach.store, bad, severity),
    )


def _breaks_the_gradient(needed: Requirement, bad: list[float]) -> bool:
    return needed.is_fatal and (needed.label not in _CAP_THE_GRADIENT or any(map(math.isnan, bad)))


@on_breach(Need.ROWS, codes="last-batch")
def name_lone_last_row(step: Step, breach: Breach) -> Iterator[Finding]:
    needed = breach.requirement
    layer = step.layer(needed.site.layer)
    has_one_row = "ends with a batch of 1 row" if breach.store else "has 1 row"
    effect = "would fail at the end of the first pass" if breach.store else "failed because of this"
    edit = step.advice("drop-last", DROP_LAST)
    if breach.stage not in (None, "train"):
        edit = f"let {layer} keep running statistics, and leave it in evaluation mode"
    yield step.finding(
        "last-batch",
        needed.site,
        f"{breach.subject} {has_one_row}, but {layer} needs at least 2",
        edit,
        [f"batch norm gets one value for each channel, and {effect}", *breach.evidence],
        cause=layer,
    )
