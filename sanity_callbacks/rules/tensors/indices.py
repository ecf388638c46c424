"""Ids outside the tensor that they index, and labels that a hand-written loss uses as such ids."""

import math
from collections.abc import Iterator

import torch

from sanity_callbacks.contract.view import Contract
from sanity_callbacks.contract.writer import holds_labels
from sanity_callbacks.observe.ops import EMBEDDINGS
from sanity_callbacks.observe.origins import BATCH, SAME_VALUES, Origin, ancestry
from sanity_callbacks.ops import bounds, cuts, lookups, values
from sanity_callbacks.ops.lookups import BRACKETS, INDEXING, Lookup
from sanity_callbacks.ops.values import Outliers, dtype_name
from sanity_callbacks.plugin import Call, Finding, Step, When, on_call, register
from sanity_callbacks.rules.common.label_advice import Limits
from sanity_callbacks.rules.common.wording import MAKE_ROOM, disagreement, edit_at, out_of_range

INDEX_RANGE = register(
    "index-range",
    "An id is outside an embedding table or another indexed tensor.",
    "The tokenizer gained tokens and the table did not, a padding value was used as an id, or a sequence is longer "
    "than the position table.",
    (
        "IndexError: index out of range in self",
        "CUDA error: device-side assert triggered",
        "Assertion `srcIndex < srcSelectDimSize` failed",
        "index 51 is out of bounds for dimension 0 with size 50",
        "The size of tensor a (600) must match the size of tensor b (512) at non-singleton dimension 1",
    ),
    setup="ids = torch.tensor([3, 51])",
    failing="nn.Embedding(50, 8)(ids)",
    fixed="nn.Embedding(52, 8)(ids)",
    quiet_for="Negative indices where torch counts them from the end.",
)


_KEEP_COUNTING = SAME_VALUES | {"getitem", "add", "sub", "mul", "repeat"}
_MOST_RESERVED = 4  # rows at the start of a table of positions, as for padding


@on_call(When.GUARD, INDEXING, codes=(INDEX_RANGE, "label-range", "num-classes"))
def check_indices(step: Step, call: Call) -> Iterator[Finding]:
    for lookup in lookups.of_call(call):
        # Python reads a 0-dim index itself, and raises an error that harms nothing.
        is_read_on_host = call.name in BRACKETS and not lookup.ids.ndim and not call.error
        if lookup.ids.dtype not in (torch.int64, torch.int32) or is_read_on_host:
            continue
        low, known = lookup.least, bounds.known(step.origins, lookup.ids)
        if known and low <= known.low and known.high < lookup.size:
            continue
        span = values.span(lookup.ids)
        bounds.remember(step.origins, lookup.ids, *span)
        if found := values.outliers(lookup.ids, low, lookup.size, within=span):
            yield (
                _bad_labels(step, call, lookup, found)
                if holds_labels(step.origins, step.state(Contract), call, lookup)
                else _bad_ids(step, call, lookup, found)
            )


def _bad_labels(step: Step, call: Call, lookup: Lookup, found: Outliers) -> Finding:
    index, scores = step.origins.of(lookup.ids), lookups.scores(step.origins, lookup)
    size = int(found.span.high + 1 if lookup.size == math.inf else lookup.size)
    table = step.name_of(step.origins.of(lookup.indexed), call.frame) if lookup.indexed is not None else None
    for labels in step.state(Contract).on_labels:
        if labels.tensor.fields & index.fields and found.span.low >= 0 and found.span.high < labels.size:
            other = f"{table or f'`{call.op.label}`'} is for"
            return disagreement(step, call.site, None, labels.size, other, size)
    bound = None if scores else f"{table or f'`{call.op.label}`'} has room for {size}"
    name = step.describe(index, "the target", call.frame)
    return out_of_range(step, call.site, name, found, Limits(size, prediction=scores), bound)


def _bad_ids(step: Step, call: Call, lookup: Lookup, found: Outliers) -> Finding:
    index, size = step.origins.of(lookup.ids), int(lookup.size)
    name = step.describe(index, "the index", call.frame)
    indexed = None if lookup.indexed is None else step.origins.of(lookup.indexed)
    if call.name in EMBEDDINGS and hasattr(call.site.layer, "num_embeddings"):
        table = step.layer(call.site.layer)
    elif indexed:
        table = step.describe(indexed, "the indexed tensor", call.frame)
    else:
        table = f"the result of `{call.op.label}`"
    room = f"{size} rows" if lookup.dim == 0 else f"{size} entries in dimension {lookup.dim}"
    needed = found.values[-1] + 1
    if found.values[0] < 0:
        advice = f"if {found.values[0]} marks padding, replace it with a valid id before the lookup"
        # An encoder-decoder looks its labels up, and leaves out only -100.
        if call.site.is_in_a_library and "label" in name:
            advice = f"if {found.values[0]} marks padding, replace it with -100" if found.values[0] != -100 else ""
    elif indexed and step.origins.field_behind(indexed):
        advice = f"check the shape of {table}, {indexed.shape}: if each row has an extra dimension of 1, squeeze it"
    elif index.maker(_KEEP_COUNTING).op.name in ("arange", "cumsum"):
        fitting = found.first[-1] if found.first and 0 < size - found.first[-1] <= _MOST_RESERVED else size
        advice = _too_long_advice(step, call, fitting, needed)
    elif call.name in EMBEDDINGS:
        advice = step.advice("widen-table", MAKE_ROOM.format(needed), call.site, size=size)
    else:
        advice = edit_at(call.site, MAKE_ROOM.format(needed))
    notes = [f"{name} spans {found.span}; valid ids are 0 to {size - 1}", found.note("ids")]
    ids = values.named(found.values, "id", "ids")
    return step.finding(INDEX_RANGE, call.site, f"{table} has {room}, but got {ids}", advice, notes)


def _too_long_advice(step: Step, call: Call, size: int, length: int) -> str:
    advice = f"if these are positions, cut the sequences to {size}, or make room for {length}"
    return step.advice("shorten-sequences", advice, call.site, size=size)


@on_call(When.FAILED, INDEXING - EMBEDDINGS, codes=("target-shape", "target-dtype"))
def explain_unusable_labels(step: Step, call: Call) -> Iterator[Finding]:
    for lookup in lookups.of_call(call):
        is_refused = call.error_mentions("int64", "long", "int32") and lookup.ids.dtype is not torch.int64
        if not holds_labels(step.origins, step.state(Contract), call, lookup):
            continue
        name = step.describe(lookup.ids, "the target", call.frame)
        if call.error_mentions("same number of dimensions") and lookup.indexed is not None:
            shapes = f"shape {tuple(lookup.ids.shape)}, but `{call.op.label}` needs {lookup.indexed.ndim} dimensions"
            advice = f"give the labels a class dimension: `y.unsqueeze({lookup.dim})`"
            yield step.finding("target-shape", call.site, f"{name} has {shapes}", advice)
        elif is_refused:
            message = f"{name} is {dtype_name(lookup.ids.dtype)}, but `{call.op.label}` needs int64 class indices"
            advice = step.advice("cast-target", "cast the target: `y.long()`", dtype="int64")
            advice = advice if values.is_whole(lookup.ids) else ""  # a cast would cut the fractions off
            yield step.finding("target-dtype", call.site, message, advice)


_PICK_BY_POSITION = SAME_VALUES | {"getitem", "embedding", "dropout", "gather"}


def _truncated_table(step: Step, call: Call) -> tuple[Origin, int, int] | None:
    """The stored table, its size and the length, if an operand comes from a `table[:length]` past its end."""
    for _, tensor in call.operands:
        for origin in ancestry([step.origins.of(tensor)], lambda origin: origin.op.name in _PICK_BY_POSITION):
            table = origin.parents[0] if origin.index is not None else None
            if table is None or table.maker().parents or table.maker().op is BATCH:
                continue
            parts = (part for part in cuts.parts_of(origin) if part is not None)
            for part, size in zip(parts, table.shape, strict=False):
                if part is Ellipsis:
                    break
                if isinstance(part, slice) and part.stop is not None and part.stop > size:
                    return table, size, part.stop
    return None


@on_call(When.FAILED, codes=INDEX_RANGE, hides="input-shape")
def explain_short_table(step: Step, call: Call) -> Iterator[Finding]:
    """Explain a shape error after a slice past the end of a position table, which silently gives fewer rows."""
    if call.error_mentions("must match the") and (short := _truncated_table(step, call)):
        table, size, length = short
        name = step.describe(table, "the table", call.frame)
        message = f"{name} has {size} positions, but the sequence has {length}"
        yield step.finding(INDEX_RANGE, call.site, message, _too_long_advice(step, call, size, length))
