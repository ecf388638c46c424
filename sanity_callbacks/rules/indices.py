"""Ids outside the tensor that they index, and labels that a hand-written loss uses as such ids."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sanity_callbacks import values
from sanity_callbacks.observe.calls import INDEXING_ALONG_DIM, Call
from sanity_callbacks.observe.origins import BATCH, SAME_VALUES, Origin
from sanity_callbacks.report import Finding
from sanity_callbacks.rules.classes import disagreement, head_of, head_width
from sanity_callbacks.rules.labels import Limits, out_of_range
from sanity_callbacks.rules.loss_arguments import TARGET_DTYPE
from sanity_callbacks.rules.losses import LOG_SOFTMAXES, SOFTMAXES
from sanity_callbacks.rules.probes import take_along_dim_checks_range
from sanity_callbacks.rules.registry import Rule, When, on_call, register
from sanity_callbacks.rules.step import Step
from sanity_callbacks.rules.target_shapes import TARGET_SHAPE
from sanity_callbacks.values import Outliers, dtype_name

INDEX_RANGE = register(
    Rule(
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
)

_TABLES = frozenset({"embedding", "embedding_bag"})
_BRACKETS = frozenset({"getitem", "setitem", "index_put"})
INDEXING = _TABLES | _BRACKETS | {"one_hot", "take", "take_along_dim", *INDEXING_ALONG_DIM}

_WRAPPING = _BRACKETS | {"take", "index_fill"}
_LABEL_NAME = re.compile(r"label|target|class|tag|\by\b", re.IGNORECASE)
_ELEMENTWISE = frozenset({"getitem", "log", "exp", "neg", "add", "sub", "rsub", "mul", "div", "pow", "clamp"})
_BLANKS = frozenset({"zeros", "zeros_like", "new_zeros", "full", "full_like", "new_full", "empty_like", "zero", "fill"})


class _Lookup(NamedTuple):
    ids: Tensor
    size: float
    indexed: Tensor | None = None
    dim: int = 0


def _lookups(call: Call) -> list[_Lookup]:
    name, indexed = call.name, call.get("input")
    if name == "one_hot":
        classes = call.get("num_classes", -1)
        return [_Lookup(call.get("tensor", indexed), classes if isinstance(classes, int) and classes > 0 else math.inf)]
    if name in _TABLES:
        table = call.get("weight")
        return [_Lookup(indexed, table.shape[0], table)] if isinstance(table, Tensor) and table.ndim == 2 else []
    if not isinstance(indexed, Tensor) or indexed.is_nested or not indexed.ndim:
        return []
    index, dim = call.get("index", call.get("indices")), call.get("dim")
    if name in _BRACKETS:
        return _bracket_lookups(indexed, index)
    if name == "take_along_dim" and not call.error and not take_along_dim_checks_range():
        return []
    if dim is None and name.startswith("take"):
        return [_Lookup(index, indexed.numel(), indexed)]
    if isinstance(dim, int) and -indexed.ndim <= dim < indexed.ndim:
        return [_Lookup(index, indexed.shape[dim], indexed, dim % indexed.ndim)]
    return []


def _bracket_lookups(indexed: Tensor, index: Any) -> list[_Lookup]:
    is_tuple = isinstance(index, tuple) or (
        isinstance(index, list) and any(isinstance(p, Tensor) and p.ndim for p in index)
    )
    parts = list(index) if is_tuple else [index]
    if not any(isinstance(part, Tensor) for part in parts):
        return []
    widths = [_dims_used(part) for part in parts]
    lookups, dim = [], 0
    for part, width in zip(parts, widths, strict=True):
        if isinstance(part, Tensor) and part.dtype not in (torch.bool, torch.uint8) and dim < indexed.ndim:
            lookups.append(_Lookup(part, indexed.shape[dim], indexed, dim))
        dim += max(0, indexed.ndim - sum(widths)) if part is Ellipsis else width
    return lookups if all(lookup.ids.numel() for lookup in lookups) else []


def _dims_used(part: Any) -> int:
    if part is None or part is Ellipsis or isinstance(part, bool):
        return 0
    is_mask = str(getattr(part, "dtype", "")).endswith(("bool", "uint8"))
    return int(part.ndim) if is_mask else 1


def _tensor_lookups(call: Call) -> list[_Lookup]:
    return [lookup for lookup in _lookups(call) if isinstance(lookup.ids, Tensor)]


def _scores(step: Step, lookup: _Lookup) -> Origin | None:
    """The indexed tensor, if it holds a model's scores and the index picks among the classes."""
    if lookup.indexed is None or lookup.dim == 0:
        return None
    origin = step.origins.of(lookup.indexed)
    maker = origin.maker(SAME_VALUES | _ELEMENTWISE)
    if head := head_of(maker):
        return origin if head_width(head) == lookup.size else None
    return origin if maker.op.name in SOFTMAXES | LOG_SOFTMAXES or maker.op.label.endswith(" code") else None


def _holds_labels(step: Step, call: Call, lookup: _Lookup) -> bool:
    if call.name == "one_hot":
        return True
    index = step.origins.of(lookup.ids)
    if call.name in _TABLES or index.from_model or lookup.indexed is None:
        return False
    if _scores(step, lookup) or any(use.labels.fields & index.fields for use in step.label_uses):
        return True
    maker = step.origins.of(lookup.indexed).maker().op.name
    if maker == "eye" or (maker in _BLANKS and lookup.dim > 0 and call.name in ("scatter", "setitem")):
        return True
    field = step.origins.field_of(index)
    is_last_of_pair = field is not None and field.path == (1,) and len(step.origins.fields) == 2
    is_label_field = field is not None and (is_last_of_pair or bool(_LABEL_NAME.search(field.name)))
    return is_label_field and (lookup.indexed.ndim == 1 or lookup.dim == lookup.indexed.ndim - 1)


@on_call(When.GUARD, INDEXING)
def check_indices(step: Step, call: Call) -> Iterator[Finding]:
    for lookup in _tensor_lookups(call):
        # Python reads a 0-dim index itself, and raises an error that harms nothing.
        is_read_on_host = call.name in _BRACKETS and not lookup.ids.ndim and not call.error
        if lookup.ids.dtype not in (torch.int64, torch.int32) or is_read_on_host:
            continue
        found = values.outliers(lookup.ids, -lookup.size if call.name in _WRAPPING else 0, lookup.size)
        if found:
            yield (
                _bad_labels(step, call, lookup, found)
                if _holds_labels(step, call, lookup)
                else _bad_ids(step, call, lookup, found)
            )


@on_call(When.AFTER, INDEXING - _TABLES)
def remember_label_use(step: Step, call: Call) -> Iterator[Finding]:
    for lookup in _tensor_lookups(call):
        is_one_hot = call.name == "one_hot" and lookup.size != math.inf
        picks_class = is_one_hot or (lookup.dim > 0 and _holds_labels(step, call, lookup))
        if picks_class and step.origins.field_of(step.origins.of(lookup.ids)):
            size = int(lookup.size)
            step.note_label_use(
                call, lookup.ids, size, None, low=-size if call.name in _WRAPPING else 0, scores=_scores(step, lookup)
            )
    yield from ()


def _bad_labels(step: Step, call: Call, lookup: _Lookup, found: Outliers) -> Finding:
    index, scores = step.origins.of(lookup.ids), _scores(step, lookup)
    size = int(found.span.high + 1 if lookup.size == math.inf else lookup.size)
    table = step.name_of(step.origins.of(lookup.indexed), call.frame) if lookup.indexed is not None else None
    for use in step.label_uses:
        if use.labels.fields & index.fields and found.span.low >= 0 and found.span.high < use.classes:
            other = f"{table or f'`{call.op.label}`'} is for"
            return disagreement(step, call.site, None, use.classes, other, size)
    bound = None if scores else f"{table or f'`{call.op.label}`'} has room for {size}"
    name = step.describe(index, "the target", call.frame)
    return out_of_range(step, call.site, name, found, Limits(size, prediction=scores), bound)


def _bad_ids(step: Step, call: Call, lookup: _Lookup, found: Outliers) -> Finding:
    assert lookup.indexed is not None
    index, size = step.origins.of(lookup.ids), int(lookup.size)
    name = step.describe(index, "the index", call.frame)
    is_layer = call.name in _TABLES and hasattr(call.site.layer, "num_embeddings")
    table = step.describe(step.origins.of(lookup.indexed), "the indexed tensor", call.frame)
    table = step.layer(call.site.layer) if is_layer else table
    room = f"{size} rows" if lookup.dim == 0 else f"{size} entries in dimension {lookup.dim}"
    needed = found.values[-1] + 1
    if found.values[0] < 0:
        advice = f"if {found.values[0]} marks padding, replace it with a valid id before the lookup"
    elif index.maker(SAME_VALUES | {"getitem", "add", "repeat"}).op.name in ("arange", "cumsum"):
        advice = _too_long_advice(size, needed)
    elif call.name in _TABLES and call.site.is_within("transformers"):
        advice = "if tokens were added, call `model.resize_token_embeddings(len(tokenizer))`"
    else:
        advice = f"if these ids are right, make room for at least {needed}; ids count from 0"
    at = found.first[0] if len(found.first) == 1 else found.first
    notes = [
        f"{name} spans {found.span}; valid ids are 0 to {size - 1}",
        f"{found.affected} of {found.total} ids {'is' if found.affected == 1 else 'are'} affected, first at index {at}",
    ]
    ids = f"{'id' if len(found.values) == 1 else 'ids'} {values.listed(found.values)}"
    return step.finding(INDEX_RANGE, call.site, f"{table} has {room}, but got {ids}", advice, notes)


def _too_long_advice(size: int, length: int) -> str:
    return f"if these are positions, cut the sequences to {size}, or make room for {length}"


@on_call(When.FAILED, INDEXING - _TABLES)
def explain_unusable_labels(step: Step, call: Call) -> Iterator[Finding]:
    for lookup in _tensor_lookups(call):
        is_refused = call.error_mentions("int64", "long", "int32") and lookup.ids.dtype is not torch.int64
        if not _holds_labels(step, call, lookup):
            continue
        name = step.describe(step.origins.of(lookup.ids), "the target", call.frame)
        if call.error_mentions("same number of dimensions") and lookup.indexed is not None:
            shapes = f"shape {tuple(lookup.ids.shape)}, but `{call.op.label}` needs {lookup.indexed.ndim} dimensions"
            advice = f"give the labels a class dimension: `y.unsqueeze({lookup.dim})`"
            yield step.finding(TARGET_SHAPE, call.site, f"{name} has {shapes}", advice)
        elif is_refused:
            message = f"{name} is {dtype_name(lookup.ids.dtype)}, but `{call.op.label}` needs int64 class indices"
            advice = step.advice("cast the target: `y.long()`", skorch="fit on `y.astype(np.int64)`")
            yield step.finding(TARGET_DTYPE, call.site, message, advice)


def truncated_table(step: Step, call: Call) -> tuple[Origin, int, int] | None:
    """A stored table of which an operand is `table[:length]`, with its size and that length, if it fell short."""
    for _, tensor in call.operands:
        for origin in step.origins.of(tensor).lineage(SAME_VALUES | {"getitem", "embedding", "dropout"}):
            table = origin.parents[0] if origin.index is not None else None
            if table is None or table.maker().parents or table.maker().op is BATCH:
                continue
            parts = origin.index if isinstance(origin.index, tuple) else (origin.index,)
            for part, size in zip((part for part in parts if part is not None), table.shape, strict=False):
                if part is Ellipsis:
                    break
                if isinstance(part, slice) and part.stop is not None and part.stop > size:
                    return table, size, part.stop
    return None


@on_call(When.FAILED)
def explain_short_table(step: Step, call: Call) -> Iterator[Finding]:
    """A slice past the end of a position table gives fewer rows in silence, and the next call fails on its shape."""
    if call.error_mentions("must match the") and (short := truncated_table(step, call)):
        table, size, length = short
        name = step.describe(table, "the table", call.frame)
        message = f"{name} has {size} positions, but the sequence has {length}"
        yield step.finding(INDEX_RANGE, call.site, message, _too_long_advice(size, length))
