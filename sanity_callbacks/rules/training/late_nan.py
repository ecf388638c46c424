"""A run that has turned NaN after its audited steps, and what its kept losses say of the cause."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from statistics import quantiles

from sanity_callbacks.crash.rows import named_rows
from sanity_callbacks.introspect.sites import Site
from sanity_callbacks.observe.origins import Origin, ancestry
from sanity_callbacks.plugin import Finding, Step
from sanity_callbacks.render import joined
from sanity_callbacks.rules.common import update_wording
from sanity_callbacks.update.onset import RUINED_WEIGHTS, Onset, Sample, Unguarded, on_late_nan

_NON_FINITE = "non-finite"
_LAST_LOSSES = 4  # in which a divergence shows. The very last can be small again
_DIVERGED = 1000  # times the usual loss
_LEAST_USUAL_LOSS = 0.1  # a loss that is near 0 can grow a thousandfold and still be ordinary
_MOST_SUSPECTS = 4


@on_late_nan(codes=_NON_FINITE)
def explain_late_nan(step: Step, onset: Onset) -> Iterator[Finding]:
    runaway = _runaway(onset)
    if not onset.weights and not onset.ruined:
        message = f"{_since(onset)}; the weights had been freed, so they could not be tested"
        yield step.finding(_NON_FINITE, None, message, _rerun(step, onset), severity="remark", cause=message)
        return
    if onset.ruined:
        harm = "training has diverged, and the weights are NaN" if runaway else "the weights have turned NaN"
    else:
        harm = "the gradient scaler skips every step, so the weights no longer change"
    notes = [*(_of_divergence(onset) if runaway else _of_a_sudden_nan(step, onset)), _extent(step, onset)]
    if runaway is None:
        advice = _rerun(step, onset)
        if not onset.ruined:
            advice = "; ".join(filter(None, ["if a value has outgrown float16, train in bfloat16", advice]))
    elif runaway < 0:
        advice = "the loss has no floor: look for a negative weight or target in it, or a term with the wrong sign"
    else:
        advice = step.advice("tame-updates", "lower the learning rate or warm it up for longer, and clip the gradients")
    hidden = step.advice("hidden-nan", "") if onset.broken else None
    sites = [origin.site for origin in step.record.backpropagated()]
    site = next((site for site in sites if site.is_editable), sites[0] if sites else Site())._replace(
        library_frame=None
    )
    finding = step.finding(
        _NON_FINITE, site, f"{harm}; {_since(onset)}", advice, [*notes, hidden], "warning", RUINED_WEIGHTS
    )
    first = onset.broken[0] if _is_exact(onset) else None
    batch = first.batches[0] if first and first.batches and len(first.batches) == 1 else None
    yield replace(finding, stage="train", batch=batch, epoch=first.epoch if first else None, layer=None)


def _is_exact(onset: Onset) -> bool:
    """Whether the very first loss that is not finite was kept."""
    return bool(onset.broken) and onset.broken[0].number == (onset.before[-1].number + 1 if onset.before else 0)


def _since(onset: Onset) -> str:
    broken, before, last = onset.broken, onset.before, onset.samples[-1]
    if last.loss is None:
        return f"it began {_between(next(s for s in onset.samples if s.number >= onset.sound_until - 1), last)}"
    if not broken:
        return f"the loss was still finite in {_place(last)}, the last that was trained on"
    kind = "NaN" if all(math.isnan(sample.loss or 0) for sample in broken) else "infinite"
    kind = "infinite or NaN" if kind == "infinite" and any(math.isnan(s.loss or 0) for s in broken) else kind
    if _is_exact(onset) or not before:
        return f"the loss has been {kind} since {_place(broken[0])}"
    return f"the loss turned {kind} {_between(before[-1], broken[0])}"


def _between(first: Sample, last: Sample) -> str:
    return f"between {_place(first, last.epoch)} and {_place(last)}"


def _place(sample: Sample, known_epoch: int | None = None) -> str:
    """Name a loss's batch, as in "batch 13 of epoch 2". An epoch that the sentence has already is left out."""
    if (batches := sample.batches) is None:
        return f"backward pass {sample.number}"
    batch = f"batch {batches[0]}" if len(batches) == 1 else f"one of batches {batches[0]} to {batches[-1]}"
    return batch if sample.epoch in (None, known_epoch) else f"{batch} of epoch {sample.epoch}"


def _runaway(onset: Onset) -> float | None:
    """The largest of the last finite losses, if it shows a divergence. A scaler's losses are not comparable."""
    losses = [sample.loss for sample in onset.before if sample.loss is not None and math.isfinite(sample.loss)]
    if len(losses) < 2 or onset.scale is not None:
        return None
    usual = min(abs(losses[0]), quantiles(map(abs, losses), n=4, method="inclusive")[0])
    last = losses[-_LAST_LOSSES:]
    if abs(peak := max(last, key=abs)) <= _DIVERGED * max(usual, _LEAST_USUAL_LOSS):
        return None
    return peak if all(loss < 0 for loss in last) else abs(peak)


def _of_divergence(onset: Onset) -> Iterator[str]:
    before, first = onset.before, onset.before[0]
    last = before[1:][-_LAST_LOSSES - 1 :]
    losses = joined([f"{sample.loss:.3g}" for sample in last])
    shown = f"the last finite losses that were kept, from {_place(last[0])} on, were {losses}"
    yield f"{shown}; in {_place(first, last[0].epoch)} it was {first.loss:.3g}"
    if (_runaway(onset) or 0) < 0:
        return
    for at, optimizer in enumerate(onset.optimizers[:2]):
        group = optimizer.param_groups[0]
        rate, base = (not at and last[-1].rate) or group.get("lr"), group.get("initial_lr")
        if isinstance(rate, int | float):
            is_scheduled = isinstance(base, float) and f"{base:.4g}" != f"{rate:.4g}"
            schedule = f", on a schedule whose base is {base:.4g}" if is_scheduled else ""
            yield f"the learning rate of {type(optimizer).__name__} was {rate:.4g}{schedule}"


def _of_a_sudden_nan(step: Step, onset: Onset) -> Iterator[str | None]:
    broken, before = onset.broken, onset.before
    is_in_the_forward = _is_in_the_forward(onset)
    if before and onset.scale is None:
        losses = joined([f"{sample.loss:.3g}" for sample in before[-3:]])
        yield f"the last finite losses that were kept show no divergence: {losses}"
    if onset.scale is not None and not onset.ruined:
        yield f"its scale has fallen to {onset.scale:.3g}" + ("" if broken else ", since no gradient is finite")
    suspected = broken[:1] if _is_exact(onset) else []
    if before and not is_in_the_forward and (suspected or not broken) and onset.ruined:
        earlier = _place(before[-1], broken[0].epoch if broken else None)
        update = "the update after" if onset.passes_per_update > 1 else "the gradient of"
        if broken:
            yield f"it began in that batch, or in {update} {earlier}, whose loss was finite"
        else:
            yield f"it began in {update} that batch, or in weights that no later loss has used"
        suspected.insert(0, before[-1])
    epoch = suspected[-1].epoch if suspected else None
    holding = dict.fromkeys(f"{_place(one, epoch)} holds {named_rows(one.rows)}" for one in suspected if one.rows)
    yield "; ".join(holding)
    yield _suspects(step)


def _is_in_the_forward(onset: Onset) -> bool:
    """Whether the first broken loss cannot come from weights that were NaN already."""
    return _is_exact(onset) and (not onset.ruined or math.isinf(onset.broken[0].loss or 0))


def _suspects(step: Step) -> str | None:
    behind = set(ancestry(step.record.trained_losses))
    calls = [origin for origin in step.state(Unguarded) if origin in behind and not origin.site.by_framework]
    calls.sort(key=lambda origin: (origin.site.is_in_a_library, origin.op.name == "exp"))
    by_line: dict[object, Origin] = {}
    for origin in calls:
        by_line.setdefault((origin.op.label, str(origin.site)), origin)
    named = [re.sub(r"`Tensor\.\w*div\w*`", "the division", step.made_by(origin)) for origin in by_line.values()]
    more = f", and {len(named) - _MOST_SUSPECTS} more" if len(named) > _MOST_SUSPECTS else ""
    listed = "; ".join(named[:_MOST_SUSPECTS])
    return f"suspects, since the first step showed no guard on their input: {listed}{more}" if named else None


def _extent(step: Step, onset: Onset) -> str | None:
    if not 0 < len(onset.ruined) < onset.weights:
        return None
    layers = update_wording.layers(step, onset.ruined, "")
    return f"{len(onset.ruined)} of the {onset.weights} parameters hold NaN" + f", in {layers}" * bool(layers)


def _rerun(step: Step, onset: Onset) -> str:
    """The advice to audit each batch in which it may have begun. Empty if this run has chosen its batches."""
    if step.settings.audit_batch is not None or step.settings.batches < 0:
        return ""
    last = (onset.broken or onset.samples[-1:])[0].number
    if onset.samples[-1].loss is None:
        first = onset.sound_until
    elif _is_in_the_forward(onset) or not (onset.ruined or onset.broken):
        first = last
    else:
        first = (onset.before[-1].number + 1 if onset.before else 0) - onset.passes_per_update
    first = onset.start_of_batch(max(min(first, last), 0))
    value, those = (first, "that batch") if first == last else (f'"{first}-{last}"', "those batches")
    return f"rerun with the same seed and `audit_batch={value}`, which audits {those} to name the call or the input"
