"""Dtypes that clash outside a layer or a loss."""

from collections.abc import Iterator
from statistics import mode

import torch

from sanity_callbacks.crash import history
from sanity_callbacks.crash.history import History
from sanity_callbacks.introspect.error_text import DTYPE_WORDS
from sanity_callbacks.observe.origins import BATCH
from sanity_callbacks.ops.dtypes import first_of_dtype, rarity_of
from sanity_callbacks.ops.values import dtype_name
from sanity_callbacks.plugin import Call, Crash, Finding, Kind, Step, When, on_call, on_crash, register
from sanity_callbacks.rules.common.operands import Described, failed_in, finding_at, operands_of, torch_says

TENSOR_DTYPE = register(
    "tensor-dtype",
    "Dtypes clash outside a layer or a loss.",
    "A product, an assignment or an optimizer gets two dtypes, floats are used as indices, or a call has no kernel "
    "for the dtype. The finding names the odd operand, and where it took on that dtype.",
    (
        "Index put requires the source and destination dtypes match",
        "tensors used as indices must be long, int, byte or bool tensors",
        "mean(): could not infer output dtype",
        "value cannot be converted to type at::Half without overflow",
    ),
    failing="model(x)[y.float()]",
    fixed="model(x)[y]",
)

_WORDS = (*DTYPE_WORDS, "used as indices", "scalartype", "without overflow", "bool tensor", "boolean", "longtensor")
_REFUSED = "cannot take that"
_BITWISE = ("bitwise", "only implemented on integer", "boolean", "bool tensor")


@on_crash(codes=TENSOR_DTYPE, kind=Kind.TORCH, saying=_WORDS, is_fallback=True)
def explain_dtypes(step: Step, crash: Crash) -> Iterator[Finding]:
    if (call := crash.call) is None or call.name == "backward" or crash.mentions("ambiguous"):
        return
    if isinstance(call.error, TypeError) and not call.error_mentions("scalartype"):  # a wrong argument
        return
    if call.error_mentions("longtensor{"):  # torch spells out a tensor whose shape it refuses
        return
    operands = operands_of(step, call)
    if not operands:
        return
    odd, needed, need = _odd_one(step, call, operands)
    if odd.origin.dtype is torch.float32 and need == _REFUSED and not call.error_mentions("float", "integ"):
        return  # the error lists the dtype among other causes
    given = dtype_name(odd.origin.dtype)
    advice = f"cast it: `.to(torch.{dtype_name(needed)})`"
    if call.error_mentions("without overflow"):
        need, advice = "was given a number that this dtype cannot hold", "use `torch.finfo(x.dtype).min` as that number"
    elif odd.origin.dtype is torch.bool and call.name in ("sub", "rsub", "neg"):
        advice = f"to invert a mask, write `~mask`; otherwise {advice}"
    first = first_of_dtype(odd.origin)
    source = step.name_of(first, call.frame)
    notes = [
        f"it became {given} in {step.made_by(first)}"
        if first.parents or (not source and first.op.label != "outside")
        else None,
        f"{source} is {given} already" if source and not first.parents and source != odd.name else None,
        torch_says(call) if odd.is_freed else None,
    ]
    message = f"{odd.name} is {given}, but {failed_in(step, call)} {need}"
    if not call.site.is_editable and first.op is BATCH and not call.error_mentions("without overflow"):
        advice = f"cast {source} in the dataset: `.to(torch.{dtype_name(needed)})`"
        yield step.finding(TENSOR_DTYPE, call.site, message, advice, notes)
    else:
        yield finding_at(step, call, TENSOR_DTYPE, message, advice, notes)


def _odd_one(step: Step, call: Call, operands: list[Described]) -> tuple[Described, torch.dtype, str]:
    """The operand to cast, the dtype to cast it to, and the words for what the call needs."""
    weights = [weight.dtype for module in step.modules for weight in module.parameters(recurse=False)]
    usual = mode([dtype for dtype in weights if dtype.is_floating_point] or [torch.float32])
    floats = [operand for operand in operands if operand.origin.dtype.is_floating_point]
    if call.error_mentions("as indices", "for index", "index tensor", "longtensor", "int64"):
        indices = [operand for operand in operands[1:] or operands if operand.origin.dtype is not torch.int64]
        if indices:
            return indices[0], torch.int64, "needs int64 indices"
    if call.error_mentions(*_BITWISE) and call.name not in ("sub", "rsub", "neg"):
        masks = [operand for operand in operands if operand.origin.dtype is not torch.bool] or operands
        return masks[-1 if call.name.startswith("masked") else 0], torch.bool, "needs booleans"
    values = (
        [operands[0], operands[-1]] if call.name.startswith(("setitem", "index", "scatter", "masked")) else operands
    )
    values = floats if len({operand.origin.dtype for operand in floats}) > 1 else values
    ranked = sorted(
        values,
        key=lambda one: (
            one.origin.dtype != usual,
            not one.origin.dtype.is_floating_point,
            rarity_of(one.origin.dtype),
        ),
    )
    partner, odd = ranked[0], ranked[-1]
    if partner.origin.dtype != odd.origin.dtype:
        return (
            odd,
            partner.origin.dtype,
            f"joins it with {partner.name.removesuffix(',')}, which is {dtype_name(partner.origin.dtype)}",
        )
    return (
        operands[0],
        torch.float32 if operands[0].origin.dtype is not torch.float32 else torch.int64,
        _REFUSED,
    )


@on_call(When.FAILED, ("backward",), codes=(TENSOR_DTYPE, "target-dtype"), is_fallback=True)
def explain_changed_dtype(step: Step, call: Call) -> Iterator[Finding]:
    """Explain a backward that fails on a dtype which changed after the first batch. Some losses fail only there."""
    if not call.error_mentions(*DTYPE_WORDS) or not step.state(History).is_of_this_loader:
        return
    fed_to_the_model = {
        field.name
        for field in step.origins.fields
        for loss in step.record.losses
        if loss.prediction.fields & field.origin.fields
    }
    for name, now in history.layouts_of(step.batch).items():
        was = step.state(History).first_batch.get(name, now).dtype
        if now.dtype != was:
            code = TENSOR_DTYPE if name in fed_to_the_model else "target-dtype"
            message = f"`{name}` is {dtype_name(now.dtype)}, but backward needs {dtype_name(was)}"
            yield step.finding(
                code, call.site, message, f"cast every row in the dataset: `.to(torch.{dtype_name(was)})`"
            )
            return
