"""Counts, offsets and rates that an accelerator's kernel would assert on."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sanity_callbacks.ops import values
from sanity_callbacks.plugin import Call, Finding, Step, When, on_call
from sanity_callbacks.rules.common.wording import edit_at


def _least_and_total(counts: Tensor) -> tuple[int, list[int]]:
    """The minimum count, and the minimum and maximum sum along the last dimension, in one device read."""
    counts = torch.atleast_1d(values.readable(counts)).long()
    sums = counts.sum(-1)
    least, *totals = torch.stack([counts.min(), sums.min(), sums.max()]).tolist()
    return least, totals


def _are_counts(value: Any) -> bool:
    return isinstance(value, Tensor) and values.is_integer(value) and value.numel() > 0


@on_call(When.GUARD, ("masked_scatter",), codes="index-range")
def check_scattered_values(step: Step, call: Call) -> Iterator[Finding]:
    target, mask, source = (call.get(role) for role in ("input", "mask", "source"))
    if not all(isinstance(operand, Tensor) for operand in (target, mask, source)) or mask.dtype is not torch.bool:
        return
    sides = zip(mask.shape[::-1], target.shape[::-1], strict=False)
    if not mask.numel() or any(1 not in pair and pair[0] != pair[1] for pair in sides):
        return
    entries = math.prod(torch.broadcast_shapes(target.shape, mask.shape))
    if source.numel() >= entries:
        return
    needed = int(values.readable(mask).sum()) * (entries // mask.numel())
    if source.numel() < needed:
        mask_name = step.describe(mask, "the mask", call.frame)
        source_name = step.describe(source, "the source", call.frame)
        yield step.finding(
            "index-range",
            call.site,
            f"{mask_name} selects {needed} entries, but {source_name} has only {source.numel()} for `{call.op.label}`",
            "give one value for each selected entry; if the mask marks placeholder tokens, count them in the prompt",
            [f"the mask has shape {tuple(mask.shape)}, and the source {tuple(source.shape)}"],
        )


@on_call(When.GUARD, ("repeat_interleave",), codes="index-range")
def check_repeats(step: Step, call: Call) -> Iterator[Finding]:
    given, size = call.get("input"), call.get("output_size")
    repeats = call.get("repeats", given)
    if not _are_counts(repeats) or not isinstance(size, int):  # without a size, torch reads and checks them itself
        return
    least, (total, _) = _least_and_total(repeats)
    if repeats is not given and repeats.numel() == 1 and isinstance(given, Tensor) and given.ndim:
        total *= given.numel() if call.get("dim") is None else given.shape[call.get("dim")]
    name = step.describe(repeats, "the repeats", call.frame)
    if least < 0:
        message = f"{name} holds {least}, but `{call.op.label}` needs counts from 0 up"
        advice = edit_at(call.site, "if that marks padding, use `repeats.clamp(min=0)`")
        yield step.finding("index-range", call.site, message, advice)
    elif total != size:
        message = f"{name} adds up to {total}, but `output_size` is {size}"
        advice = edit_at(call.site, "pass the sum of the repeats, or leave `output_size` out")
        yield step.finding("index-range", call.site, message, advice)


@on_call(When.GUARD, ("segment_reduce", "_segment_reduce"), codes="index-range")
def check_segments(step: Step, call: Call) -> Iterator[Finding]:
    data, lengths, axis = call.get("input", call.get("data")), call.get("lengths"), call.get("axis", 0)
    if not isinstance(data, Tensor) or not -data.ndim <= axis < data.ndim:
        return
    size = data.shape[axis]
    if _are_counts(lengths):
        least, totals = _least_and_total(lengths)
        if least < 0 or totals[1] > size or (totals[0] < size and not call.get("unsafe")):
            name = step.describe(lengths, "the lengths", call.frame)
            fault = f"holds {least}" if least < 0 else f"adds up to {totals[totals[1] > size]}"
            message = f"{name} {fault}, but `{call.op.label}` has {size} rows to divide"
            yield step.finding("index-range", call.site, message, f"pass lengths from 0 up that add up to {size}")
    else:
        yield from _check_offsets(step, call, call.get("offsets"), size)


@on_call(When.GUARD, ("embedding_bag",), codes="index-range")
def check_bags(step: Step, call: Call) -> Iterator[Finding]:
    ids = call.get("input")
    if isinstance(ids, Tensor) and ids.ndim == 1:
        yield from _check_offsets(step, call, call.get("offsets"), len(ids), starts_at_zero=True)


@on_call(When.GUARD, ("grouped_mm", "_grouped_mm"), codes="index-range")
def check_groups(step: Step, call: Call) -> Iterator[Finding]:
    matrices, offsets = [tensor for _, tensor in call.operands[:2]], call.get("offs")
    if not isinstance(offsets, Tensor) or len(matrices) < 2:
        return
    counted = step.origins.of(offsets).maker()
    if counted.op.name == "cumsum" and counted.parents[0].maker().op.name in ("histc", "bincount"):
        return  # running counts of the rows themselves
    left, right = matrices
    size = right.shape[-1] if left.ndim == 3 else left.shape[0 if right.ndim == 3 else 1]
    yield from _check_offsets(step, call, offsets, size)


def _check_offsets(step: Step, call: Call, offsets: Any, size: int, starts_at_zero: bool = False) -> Iterator[Finding]:
    if not _are_counts(offsets) or not offsets.ndim:
        return
    marks = values.readable(offsets).long()
    steps = marks.diff(prepend=marks.new_zeros(*marks.shape[:-1], 1))
    first, least_step, last = torch.stack([marks.flatten()[0], steps.min(), marks.max()]).tolist()
    if last > size:
        fault = f"reaches {last}"
    elif least_step < 0:
        fault = "falls from one entry to the next"
    elif starts_at_zero and first:
        fault = f"starts at {first}"
    else:
        return
    name = step.describe(offsets, "`offsets`", call.frame)
    yield step.finding(
        "index-range",
        call.site,
        f"{name} {fault}, but `{call.op.label}` needs offsets that rise from 0 to {size}",
        "build the offsets from the lengths of this batch, with `cumsum`",
    )


@on_call(When.GUARD, ("poisson",), codes="wrong-activation")
def check_rates(step: Step, call: Call) -> Iterator[Finding]:
    rates = call.get("input")
    if isinstance(rates, Tensor) and rates.is_floating_point() and not (span := values.span(rates)).low >= 0:
        message = (
            f"{step.describe(rates, 'the rate', call.frame)} spans {span}, but `{call.op.label}` needs rates from 0 up"
        )
        yield step.finding("wrong-activation", call.site, message, "make the rates positive with `softplus` or `exp`")
