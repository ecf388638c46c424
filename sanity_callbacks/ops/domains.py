"""The calls that give NaN or inf, or such a gradient, for some finite inputs, and what guards them."""

from torch import Tensor

from sanity_callbacks.observe.calls import Call
from sanity_callbacks.observe.origins import SAME_VALUES, Origin

_DIVISIONS = frozenset({"div", "divide", "truediv", "true_divide"})
_ROOTS_AND_LOGS = frozenset({
    "log", "log2", "log10", "log1p", "logit", "sqrt", "rsqrt", "pow", "reciprocal", "rdiv", "rtruediv",
    "acos", "arccos", "asin", "arcsin", "atanh", "arctanh",
})  # fmt: skip
PARTIAL_FUNCTIONS = _DIVISIONS | _ROOTS_AND_LOGS | {"exp", "ctc_loss"}

_BOUNDS = frozenset({"clamp", "clip", "clamp_min", "clamp_max", "maximum", "minimum", "where", "masked_fill"})
_SHIFTS = frozenset({"add", "radd"})
_KEEP_A_BOUND = SAME_VALUES | {"getitem", "sqrt", "pow", "sum", "mean"}


def is_unguarded(call: Call) -> bool:
    """Whether nothing keeps the operand of one of the `PARTIAL_FUNCTIONS` inside its domain."""
    if call.name == "ctc_loss":
        return not call.get("zero_infinity")
    exponent = call.args[1] if call.name == "pow" and len(call.args) > 1 else 0.5
    if not isinstance(exponent, Tensor) and exponent >= 0 and exponent == int(exponent):
        return False
    operands = call.sources[1:2] if call.name in _DIVISIONS else call.sources[:1]
    return any(_varies(operand) and not _is_bounded(operand.maker(_KEEP_A_BOUND)) for operand in operands)


def _varies(origin: Origin) -> bool:
    """Whether the tensor depends on the batch or on a weight."""
    return bool(origin.fields) or origin.grad


def _is_bounded(origin: Origin) -> bool:
    """Whether the tensor was clamped, or has had a constant added."""
    name = origin.op.name
    is_clamped = name in _BOUNDS or (name in ("max", "min") and len(origin.parents) > 1)
    return is_clamped or (name in _SHIFTS and sum(map(_varies, origin.parents)) < 2)
