"""A run that has turned NaN after its audited steps, and what its kept losses say of the cause."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from statistics import quantiles
from typing import Any

import torch

from sanity_callbacks.crash.rows import named_rows
from sanity_callbacks.introspect.datasets import holder_of
from sanity_callbacks.introspect.sites import Site
from sanity_callbacks.observe.origins import Origin, ancestry
from sanity_callbacks.ops.domains import UnguardedCalls
from sanity_callbacks.plugin import Finding, Step
from sanity_callbacks.render import joined
from sanity_callbacks.rules.common import update_wording
from sanity_callbacks.update.onset import RUINED_WEIGHTS, Harm, Onset, Sample, on_late_nan
from sanity_callbacks.update.sharing import has_peers

_NON_FINITE = "non-finite"
_LAST_LOSSES = 4  # in which a divergence shows. The very last can be small again
_DIVERGED = 1000  # times the usual loss
_LEAST_USUAL_LOSS = 0.1  # a loss that is near 0 can grow a thousandfold and still be ordinary
_MOST_SUSPECTS, _MOST_BATCHES, _MOST_OPTIMIZERS = 4, 4, 3
_LEAST_ORDINARY = 8  # losses before a jump
_MOST_ROWS = 16
_LEAST_HALF = 6e-8  # below which float16 has only 0


@on_late_nan(codes=_NON_FINITE)
def explain_late_nan(step: Step, onset: Onset) -> Iterator[Finding]:
    since, rerun, runaway = _since(onset), _rerun(step, onset), _runaway(onset)
    if onset.harm is Harm.UNKNOWN:
        message = f"{since}; the weights had been freed, so they could not be tested"
        yield step.finding(_NON_FINITE, None, message, rerun, severity="remark", cause=message)
        return
    is_stalled = onset.harm is Harm.STALLED
    is_first_model = not onset.ruined or not step.modules or bool(update_wording.parameter_names(step, onset.ruined))
    state = "huge" if onset.harm is Harm.EXPLODED else "NaN"
    harm = "the gradient scaler has come to skip every step" if is_stalled else f"the weights are {state}"
    if runaway is None:
        notes = [*_of_a_sudden_nan(onset), _suspects(step) if is_first_model else None]
        advice = "; ".join(filter(None, [_precision_advice(onset), rerun]))
    elif runaway < 0:
        harm, notes = f"the loss has run away below zero, and {harm}", [_last_losses(onset)]
        advice = "the loss has no floor: look for a negative weight or target in it, or a term with the wrong sign"
    else:
        harm, notes = f"training has diverged, and {harm}", [_last_losses(onset), *_rates(onset)]
        advice = step.advice("tame-updates", "lower the learning rate or warm it up for longer, and clip the gradients")
        if jump := _jump(onset):
            rows = f", which holds {_rows(jump.dataset, jump.rows)}" if jump.rows else ""
            notes.append(f"the loss was ordinary until it jumped to {jump.loss:.3g} in {_place(jump)}{rows}")
            advice = f"if that batch holds an outlier or a placeholder such as -999999, mend it; otherwise {advice}"
    notes += [_extent(step, onset), step.advice("hidden-nan", "") if onset.broken else None]
    sites = [origin.site for origin in step.record.backpropagated()] if is_first_model else []
    site = next((site for site in sites if site.is_editable), sites[0] if sites else Site())
    site = site._replace(library_frame=None, layer_ref=None)
    finding = step.finding(_NON_FINITE, site, f"{harm}; {since}", advice, notes, "warning", RUINED_WEIGHTS)
    first = onset.broken[0] if onset.is_exact else None
    batch = first.batches[0] if first and first.batches and len(first.batches) == 1 else None
    yield replace(finding, stage="train", batch=batch, epoch=first.epoch if first else None)


def _since(onset: Onset) -> str:
    if not onset.samples:
        return "the loop calls no `backward`, so no loss was kept to say since when"
    broken, before, last = onset.broken, onset.before, onset.samples[-1]
    if last.loss is None:
        start = next((sample for sample in onset.samples if sample.number >= onset.sound_until - 1), last)
        return f"it began between {_place(start, last.epoch)} and {_place(last)}"
    if not broken:
        return f"the loss was still finite in {_place(last)}, the last that was trained on"
    kinds = {"NaN" if math.isnan(one.loss or 0) else "infinite" if one.is_broken else f"{one.loss:g}" for one in broken}
    kind = " or ".join(sorted(kinds, reverse=True))
    if onset.is_exact or not before:
        return f"the loss has been {kind} since {_place(broken[0])}"
    return f"the loss turned {kind} between {_place(before[-1], broken[0].epoch)} and {_place(broken[0])}"


def _place(sample: Sample, known_epoch: int | None = None) -> str:
    """Name a loss's batch, as in "batch 13 of epoch 2". An epoch that the sentence has already is left out."""
    if (batches := sample.batches) is None:
        return f"backward pass {sample.number}"
    batch = f"batch {batches[0]}" if len(batches) == 1 else f"one of batches {batches[0]} to {batches[-1]}"
    return batch if sample.epoch in (None, known_epoch) else f"{batch} of epoch {sample.epoch}"


def _runaway(onset: Onset) -> float | None:
    """The largest of the last finite losses, if it shows a divergence. It is negative only if all of them are."""
    losses = [sample.loss or 0 for sample in onset.before]
    if len(losses) < 2:
        return None
    usual = quantiles(map(abs, losses), n=4, method="inclusive")[0]
    usual = min(usual, abs(losses[0])) if onset.scale is None else usual  # a scaler's scale may have grown since
    last = losses[-_LAST_LOSSES * onset.passes_per_update :]
    if abs(peak := max(last, key=abs)) <= _DIVERGED * max(usual, _LEAST_USUAL_LOSS):
        return None
    return peak if all(loss < 0 for loss in last) else abs(peak)


def _jump(onset: Onset) -> Sample | None:
    """The batch whose loss was far above all before it, after many that were alike. A high rate takes several steps."""
    losses = [abs(sample.loss or 0) for sample in onset.before]
    for at in range(max(len(losses) - _LAST_LOSSES, _LEAST_ORDINARY), len(losses)):
        highest = max(*losses[:at], _LEAST_USUAL_LOSS)
        if losses[at] > _DIVERGED * highest:
            is_next = onset.before[at].number == onset.before[at - 1].number + 1
            return onset.before[at] if is_next and highest < 10 * max(losses[0], _LEAST_USUAL_LOSS) else None
    return None


def _last_losses(onset: Onset) -> str:
    first, last = onset.before[0], onset.before[1:][-_LAST_LOSSES - 1 :]
    losses, scaled = joined([f"{sample.loss:.3g}" for sample in last]), "" if onset.scale is None else ", as scaled,"
    shown = f"the last finite losses that were kept{scaled or ','} from {_place(last[0])} on, were {losses}"
    return f"{shown}; in {_place(first, last[0].epoch)} it was {first.loss:.3g}"


def _rates(onset: Onset) -> Iterator[str]:
    if not onset.optimizers and (rate := onset.before[-1].rate):  # the optimizer has been freed
        yield f"the learning rate was {rate:.4g}"
    for optimizer in onset.optimizers[:_MOST_OPTIMIZERS]:
        groups = optimizer.param_groups
        rates = [group.get("lr") for group in groups]
        if optimizer is onset.rates_of and len(set(map(id, rates))) == 1 and onset.before[-1].rate:
            rates = [onset.before[-1].rate]  # as it was then
        if shown := list(dict.fromkeys(f"{rate:.4g}" for rate in rates if isinstance(rate, int | float))):
            base = groups[0].get("initial_lr")
            is_scheduled = isinstance(base, float) and shown != [f"{base:.4g}"] and not shown[1:]
            schedule = f", on a schedule whose base is {base:.4g}" if is_scheduled else ""
            yield f"the learning rate of {type(optimizer).__name__} was {joined(shown[:4])}{schedule}"


def _of_a_sudden_nan(onset: Onset) -> Iterator[str]:
    broken, before = onset.broken, onset.before
    if onset.harm is Harm.STALLED:
        yield f"its scale has fallen to {onset.scale:.3g}" + ("" if broken else ", since no gradient is finite")
    elif before and onset.scale is None:
        losses = joined([f"{sample.loss:.3g}" for sample in before[-3:]])
        if broken and not onset.is_exact:
            yield f"the last finite losses that were kept, {losses}, are too far apart to rule out a divergence"
            yield from _rates(onset)
        else:
            yield f"the last finite losses show no divergence: {losses}"
    if not before or (broken and not onset.is_exact) or (onset.harm is Harm.STALLED and not broken):
        return
    epoch = (broken or before[-1:])[0].epoch
    suspected = {_place(sample, epoch): sample for sample in onset.samples if sample.number in onset.suspected}
    earlier = [place for place in suspected if not broken or place != _place(broken[0], epoch)]
    span = " to ".join(dict.fromkeys([*earlier[:1], *earlier[-1:]]))
    if earlier and broken:
        yield f"it began in that batch, or in the gradient of {span}, whose loss was finite"
    elif earlier:
        yield f"it began in the update from {span}, or the NaN lies where no loss has used it"
    if len(suspected) <= _MOST_BATCHES + 1:
        yield "; ".join(f"{place} holds {_rows(one.dataset, one.rows)}" for place, one in suspected.items() if one.rows)
    if has_peers():
        yield "these are this rank's losses and rows; the NaN may have come with another rank's gradient"


def _rows(dataset: Any, rows: list[int]) -> str:
    """Name the rows, past any `Subset`, which numbers them in a way of its own."""
    holders, inner = zip(*(holder_of(dataset, row) for row in rows), strict=True)
    is_split = holders[0] is not dataset and all(holder is holders[0] for holder in holders)
    shown = list(inner) if is_split else rows
    named = named_rows(shown)
    if "..." in named and len(shown) <= _MOST_ROWS:
        named = f"rows {joined([*map(str, sorted(shown))])}"
    return named + " of the dataset before its split" * is_split


def _precision_advice(onset: Onset) -> str:
    if onset.harm is Harm.STALLED:
        return "if a value has outgrown float16, lower the learning rate or train in bfloat16"
    for group in (group for optimizer in onset.optimizers for group in optimizer.param_groups):
        is_tiny = isinstance(eps := group.get("eps"), float) and eps < _LEAST_HALF
        if is_tiny and any(weight.dtype is torch.float16 for weight in group["params"]):
            return f"the optimizer's `eps` of {eps:g} is 0 in float16: keep float32 weights under autocast, or raise it"
    return ""


def _suspects(step: Step) -> str | None:
    behind = set(ancestry(step.record.trained_losses))
    calls = [origin for origin in step.state(UnguardedCalls) if origin in behind and not origin.site.by_framework]
    by_line: dict[object, Origin] = {}
    for origin in sorted(calls, key=lambda origin: (origin.site.is_in_a_library, origin.op.name == "exp")):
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
    if not onset.samples:
        return step.rerun_advice("finds where the NaN begins")
    if step.settings.audit_batch is not None or step.settings.batches < 0:
        return ""
    first, last = onset.suspected[0], onset.suspected[-1]
    value, those = (first, "that batch") if first == last else (f'"{first}-{last}"', "those batches")
    return f"rerun with the same seed and `audit_batch={value}`, which audits {those} to name the call or the input"
