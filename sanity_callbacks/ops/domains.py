"""The calls that give NaN or inf, or such a gradient, for some finite inputs, and what guards them."""

from sanity_callbacks.observe.calls import Call
from sanity_callbacks.observe.origins import SAME_VALUES, Origin

_DIVISIONS = frozenset({"div", "divide", "truediv", "true_divide"})
_ROOTS_AND_LOGS = frozenset({
    "log", "log2", "log10", "log1p", "logit", "sqrt", "rsqrt", "pow", "reciprocal", "rdiv", "rtruediv",
    "acos", "arccos", "asin", "arcsin", "atanh", "arctanh",
})  # fmt: skip
_CLAMPS = frozenset({"clamp", "clip", "clamp_min", "clamp_max"})
FOLLOWED = _DIVISIONS | _ROOTS_AND_LOGS | _CLAMPS | {"exp", "ctc_loss"}

_BOUNDS = _CLAMPS | {"maximum", "minimum", "where", "masked_fill"}
_SHIFTS = frozenset({"add", "radd"})
_KEEP_A_BOUND = SAME_VALUES | {"getitem", "sqrt", "pow", "sum", "mean"}


class UnguardedCalls(list[Origin]):
    """The state of a step: its calls whose operand nothing keeps inside their domain."""

    def __init__(self) -> None:
        self._at_the_edge: set[Origin] = set()  # clamped to 0 or to -1, where a root or an arccosine is still steep

    def note(self, call: Call) -> None:
        """Take in one of the `FOLLOWED` calls."""
        if call.name not in _CLAMPS:
            self.extend(call.made[:1] if self._is_unguarded(call) else ())
        elif type(least := call.args[1] if call.args[1:] else call.kwargs.get("min")) in (int, float):
            self._at_the_edge.update(call.made if least in (0, -1) and call.name != "clamp_max" else ())

    def _is_unguarded(self, call: Call) -> bool:
        if call.name == "ctc_loss":
            return not call.get("zero_infinity")
        exponent = call.args[1] if call.name == "pow" and len(call.args) > 1 else 0.5
        if isinstance(exponent, int | float) and exponent >= 0 and float(exponent).is_integer():
            return False
        operands = call.sources[1:2] if call.name in _DIVISIONS else call.sources[:1]
        makers = (operand.maker(_KEEP_A_BOUND) for operand in operands if _varies(operand))
        return any(not _is_bounded(maker) or (maker in self._at_the_edge and call.name != "exp") for maker in makers)


def _varies(origin: Origin) -> bool:
    """Whether the tensor depends on the batch or on a weight."""
    return bool(origin.fields) or origin.grad


def _is_bounded(origin: Origin) -> bool:
    """Whether the tensor was clamped, or has had a constant added."""
    name = origin.op.name
    is_clamped = name in _BOUNDS or (name in ("max", "min") and len(origin.parents) > 1)
    return is_clamped or (name in _SHIFTS and sum(map(_varies, origin.parents)) < 2)
