"""A loss gets its arguments in the wrong order, dtype or encoding."""

from collections.abc import Iterator

import torch
from torch import Tensor

from sanity_callbacks.observe.calls import tensors_in
from sanity_callbacks.observe.origins import BATCH, SAME_VALUES
from sanity_callbacks.ops import values
from sanity_callbacks.ops.heads import LOG_SOFTMAXES, SCORING_LAYERS, SOFTMAXES
from sanity_callbacks.ops.losses import (
    BINARY_LOSSES,
    CLASS_LOSSES,
    CROSS_ENTROPIES,
    INDEX_LIST_LOSSES,
    LOSSES,
    SYMMETRIC_LOSSES,
    Loss,
    loss_arguments,
)
from sanity_callbacks.ops.probes import fails_in_backward
from sanity_callbacks.ops.values import dtype_name
from sanity_callbacks.plugin import Call, Finding, Step, When, on_call, register
from sanity_callbacks.rules.common.label_advice import either
from sanity_callbacks.rules.common.wording import (
    ENCODE_NAMES,
    TENSOR_IN_THE_DATASET,
    edit_at,
    non_finite_advice,
    not_a_tensor,
    not_floating,
    target_name,
)
from sanity_callbacks.step.findings import IfTrained

TARGET_DTYPE = register(
    "target-dtype",
    "The target has a dtype that the loss cannot take.",
    "Class labels are floats, int32, booleans or strings, where int64 is needed; binary cross-entropy gets "
    "integers, where floats are needed; or a regression target has a dtype that fails only in backward.",
    (
        "\"nll_loss_forward_reduce_cuda_kernel_2d_index\" not implemented for 'Float'",
        "expected scalar type Long but found Float",
        "expected target dtype to be Long or Byte, but got Float",
        "result type Float can't be cast to the desired output type Long",
        "Found dtype Double but expected Float",
    ),
    setup="y = y.float()",
    failing="F.cross_entropy(model(x), y)",
    fixed="F.cross_entropy(model(x), y.long())",
    quiet_for="Whatever torch accepts: uint8 labels, soft labels, float64 into MSE.",
)
PREDICTION_DTYPE = register(
    "prediction-dtype",
    "The prediction given to a loss is not a floating-point tensor.",
    "The scores were cast to long, replaced by their argmax, or are still inside the model's tuple.",
    (
        "\"host_softmax\" not implemented for 'Long'",
        "\"log_softmax_lastdim_kernel_impl\" not implemented for 'Long'",
        "cross_entropy_loss(): argument 'input' (position 1) must be Tensor, not tuple",
    ),
    failing="F.cross_entropy(model(x).long(), y)",
    fixed="F.cross_entropy(model(x), y)",
)
SWAPPED_ARGUMENTS = register(
    "swapped-arguments",
    "The loss got (target, prediction).",
    "torch's losses take the prediction first; scikit-learn's and Keras's take the target first. Where both are "
    "floats of one shape, the swap raises nothing.",
    ("\"host_softmax\" not implemented for 'Long'", "0D or 1D target tensor expected, multi-target not supported"),
    failing="F.cross_entropy(y, model(x))",
    fixed="F.cross_entropy(model(x), y)",
    quiet_for="Symmetric losses, and soft targets that come from a teacher.",
)
ONE_HOT_TARGET = register(
    "one-hot-target",
    "The target holds one-hot rows, where class indices are needed.",
    "Cross-entropy reads integers as class indices, one for each row. skorch's default split needs indices too.",
    (
        "Expected floating point type for target with class probabilities, got Long",
        "0D or 1D target tensor expected, multi-target not supported",
        "Stratified CV requires explicitly passing a suitable y.",
    ),
    setup="y = F.one_hot(y, 4)",
    failing="F.cross_entropy(model(x), y)",
    fixed="F.cross_entropy(model(x), y.argmax(1))",
    quiet_for="Float one-hot rows into cross-entropy, which reads them as probabilities.",
)

_FOLLOW_FROM_A_SWAP = (
    *(TARGET_DTYPE, PREDICTION_DTYPE, ONE_HOT_TARGET),
    *("target-shape", "target-range", "wrong-activation", "non-finite"),
)
_TYPE_WORDS = ("type", "not implemented for", "bool", "floating")


@on_call(When.FAILED, LOSSES, codes=(PREDICTION_DTYPE, TARGET_DTYPE))
def explain_loss_arguments(step: Step, call: Call) -> Iterator[Finding]:
    if not call.op.functional:
        return
    prediction, target = loss_arguments(call)
    label = f"`{call.op.label}`"
    if not isinstance(prediction, Tensor):
        yield not_a_tensor(step, call.site, label, prediction)
    elif not isinstance(target, Tensor):
        is_text = isinstance(target, list | tuple) and any(isinstance(entry, str) for entry in target[:1])
        kind = type(target).__name__ + (" of strings" if is_text else "")
        advice = ENCODE_NAMES if is_text else "make it a tensor: `torch.as_tensor(y, device=prediction.device)`"
        advice = TENSOR_IN_THE_DATASET if isinstance(target, list) and tensors_in(target) else advice
        yield step.finding(TARGET_DTYPE, call.site, f"the target given to {label} is a {kind}, not a tensor", advice)
    if not (loss := step.loss(call)):
        return
    always_needs_floats = loss.name in CLASS_LOSSES | BINARY_LOSSES | INDEX_LIST_LOSSES
    if not prediction.is_floating_point() and (always_needs_floats or call.error_mentions(*_TYPE_WORDS)):
        yield not_floating(step, call.site, label, loss.predicted)


@on_call(When.FAILED, CLASS_LOSSES, codes=(ONE_HOT_TARGET, TARGET_DTYPE), hides="target-shape")
def explain_hot_rows(step: Step, call: Call) -> Iterator[Finding]:
    loss = step.loss(call)
    if loss is None:
        return
    dim = _one_hot_dim(loss)
    if dim is not None:
        held = f"{target_name(step, loss)} holds {dtype_name(loss.target.dtype)} one-hot rows"
        advice = step.advice("target-indices", f"pass the indices: `y.argmax({dim})`", dim=dim)
        notes = [f"it has shape {tuple(loss.target.shape)}; indices would have {loss.index_shape}"]
        yield step.finding(ONE_HOT_TARGET, call.site, f"{held}, but {loss.label} needs class indices", advice, notes)
    elif _is_multi_hot(loss):
        edit = step.advice("use-multi-label-loss", "use `nn.BCEWithLogitsLoss` with float targets", call.site)
        held = f"{target_name(step, loss)} holds {dtype_name(loss.target.dtype)} multi-hot rows"
        message = f"{held}, but {loss.label} needs int64 indices"
        yield step.finding(TARGET_DTYPE, call.site, message, either(("a row can have several classes", edit)))


def _is_multi_hot(loss: Loss) -> bool:
    is_table = loss.has_scores_shape and len(loss.shape) > 1 and loss.classes != 1
    return is_table and not loss.target.is_floating_point() and values.is_binary(loss.target)


@on_call(When.FAILED, CLASS_LOSSES, codes=PREDICTION_DTYPE, hides=("target-shape", TARGET_DTYPE, "label-range"))
def explain_chosen_classes(step: Step, call: Call) -> Iterator[Finding]:
    """Explain a prediction that is an argmax cast to float: the dtype is right, but the class dimension is gone."""
    loss = step.loss(call)
    chosen = loss and loss.prediction.is_floating_point() and loss.predicted.maker()
    if loss and chosen and chosen.from_model and chosen.op.name in ("argmax", "max") and chosen.dtype is torch.int64:
        message = f"the prediction given to {loss.label} holds chosen classes, but it needs a score for each class"
        advice = edit_at(chosen.site, f"pass the model's output as it is, without the `{chosen.op.label}`")
        yield step.finding(PREDICTION_DTYPE, call.site, message, advice, [f"they come from {step.made_by(chosen)}"])


@on_call(When.FAILED, SOFTMAXES | LOG_SOFTMAXES, codes=PREDICTION_DTYPE)
def explain_integer_scores(step: Step, call: Call) -> Iterator[Finding]:
    scores = call.get("input")
    if isinstance(scores, Tensor) and not scores.is_floating_point() and step.origins.of(scores).from_model:
        yield not_floating(step, call.site, f"`{call.op.label}`", step.origins.of(scores))


@on_call(When.FAILED, LOSSES, codes=TARGET_DTYPE, hides="target-shape")
def explain_missing_target(step: Step, call: Call) -> Iterator[Finding]:
    if (loss := step.loss(call)) and _is_placeholder(step, loss):
        placeholder = f"{step.adapter.name}'s stand-in, a column of float32 zeros"
        message = f"no `y` was given, so {loss.label} got {placeholder}"
        yield step.finding(TARGET_DTYPE, call.site, message, step.advice("pass-labels", "pass the labels"))


@on_call(When.FAILED, LOSSES, codes=TARGET_DTYPE)
def explain_target_dtype(step: Step, call: Call) -> Iterator[Finding]:
    loss = step.loss(call)
    if loss is None or _is_placeholder(step, loss):
        return
    target = loss.target
    if loss.name in CLASS_LOSSES:
        holds_rows = (loss.has_scores_shape and len(loss.shape) > 1) or _one_hot_dim(loss) is not None
        if target.dtype not in loss.index_dtypes and not loss.takes_probabilities and not holds_rows:
            has_one_per_row = target.numel() == torch.Size(loss.index_shape).numel()
            if has_one_per_row or target.shape == loss.shape[:-1] or not target.is_floating_point():
                yield _wrong_dtype(step, loss, torch.int64)
    elif loss.name in INDEX_LIST_LOSSES:
        if target.dtype not in loss.index_dtypes and call.error_mentions(*_TYPE_WORDS):
            yield _wrong_dtype(step, loss, torch.int64)
    elif target.dtype != loss.prediction.dtype:
        needed = loss.prediction.dtype if loss.prediction.is_floating_point() and not call.autocast else torch.float32
        never_integers = loss.name.startswith("binary_cross_entropy") and not target.is_floating_point()
        if target.numel() != loss.prediction.numel() and never_integers:  # class indices, which no cast fixes
            return
        if target.dtype != needed and (never_integers or call.error_mentions(*_TYPE_WORDS)):
            yield _wrong_dtype(step, loss, needed)


def _is_placeholder(step: Step, loss: Loss) -> bool:
    features, labels = step.info.data
    return (
        labels is None
        and hasattr(features, "shape")
        and loss.wanted.maker().op is BATCH
        and loss.target.shape[1:] == (1,)
    )


def _one_hot_dim(loss: Loss) -> int | None:
    """The dimension along which the target is one-hot, if this class loss cannot take such a target."""
    target = loss.target
    if loss.takes_probabilities or loss.has_index_shape or target.ndim < 2:
        return None
    if (loss.classes or 0) > 1 and loss.has_scores_shape and values.is_one_hot(target, loss.class_dim):
        return loss.class_dim
    has_extra_dim = tuple(target.shape[:-1]) == loss.index_shape and target.shape[-1] > 1
    is_usable = target.is_floating_point() and loss.name in CROSS_ENTROPIES and target.ndim == 2
    return target.ndim - 1 if has_extra_dim and not is_usable and values.is_one_hot(target, -1) else None


def _wrong_dtype(step: Step, loss: Loss, needed: torch.dtype, note: str | None = None) -> Finding:
    given, wanted = dtype_name(loss.target.dtype), dtype_name(needed)
    *steps, _ = loss.wanted.lineage(SAME_VALUES)
    cast = next((origin for origin in steps if origin.parents[0].dtype != origin.dtype), None)
    method = ".long()" if needed is torch.int64 else ".float()" if needed is torch.float32 else f".to(torch.{wanted})"
    is_fraction = needed is torch.int64 and not values.is_whole(loss.target)
    if is_fraction and (span := values.span(loss.target)).has_nan:
        note, advice = "it holds NaN, as a missing label does", f"{non_finite_advice(True, True)}, then cast it"
    elif is_fraction and loss.target.ndim > 2 and 0 <= span.low <= span.high <= 1:
        advice = "if a transform such as `ToTensor` has divided the mask by 255, load it as integers, unscaled"
    elif is_fraction:
        edit = step.advice("use-regression-loss", "use a regression loss such as `nn.MSELoss`", loss.call.site)
        advice = either(("these are measurements and not classes", edit))
    elif cast and cast.site.library_frame is None:
        advice = f"replace that cast with `{method}`"
    else:
        advice = step.data_advice("cast-target", f"cast the target: `y{method}`", dtype=wanted)
    kind = "class indices" if needed is torch.int64 else "targets"
    name = "the target" if cast else target_name(step, loss)
    return step.finding(
        TARGET_DTYPE,
        loss.call.site,
        f"{name} is {given}, but {loss.label} needs {wanted} {kind}",
        advice,
        [f"it was cast by {step.made_by(cast)}" if cast else None, note],
    )


def _is_swapped(loss: Loss) -> bool:
    """Whether the call is reversed, with a first argument that looks like labels or a second like scores."""
    if not loss.is_reversed or loss.name in ("margin_ranking_loss", "cosine_embedding_loss", "gaussian_nll_loss"):
        return False
    maker = loss.wanted.maker().op.name
    if loss.name == "kl_div":
        return maker in LOG_SOFTMAXES and not loss.call.get("log_target")
    return not loss.prediction.is_floating_point() or maker in SCORING_LAYERS or values.is_binary(loss.prediction)


@on_call(When.FAILED, LOSSES, codes=SWAPPED_ARGUMENTS, hides=_FOLLOW_FROM_A_SWAP)
@on_call(When.GUARD, ("binary_cross_entropy",), codes=SWAPPED_ARGUMENTS, hides=_FOLLOW_FROM_A_SWAP)
@on_call(When.AFTER, LOSSES - SYMMETRIC_LOSSES, codes=SWAPPED_ARGUMENTS, hides=_FOLLOW_FROM_A_SWAP)
def flag_swapped(step: Step, call: Call) -> Iterator[Finding]:
    if (loss := step.loss(call)) and _is_swapped(loss):
        first = step.describe(loss.predicted, "its first argument", call.frame)
        yield step.finding(
            SWAPPED_ARGUMENTS,
            call.site,
            f"{loss.label} got the target first and the prediction second",
            "pass the prediction first: `loss(prediction, target)`",
            [
                f"{first} is {dtype_name(loss.prediction.dtype)} of shape {tuple(loss.prediction.shape)}, "
                "and does not depend on the model",
                f"the second argument comes from {step.made_by(loss.wanted.maker())}",
            ],
        )


@on_call(When.AFTER, SYMMETRIC_LOSSES | {"soft_margin_loss"}, codes=TARGET_DTYPE)
def flag_backward_dtype(step: Step, call: Call) -> Iterator[IfTrained]:
    loss = step.loss(call)
    if loss is None or not loss.prediction.requires_grad:
        return
    given, needed = (_after_autocast(call, tensor.dtype) for tensor in (loss.target, loss.prediction))
    if given != needed and fails_in_backward(call.function, (1,), needed, given):
        yield IfTrained(
            _wrong_dtype(step, loss, needed, "torch accepts this in the forward pass, and fails in backward")
        )


def _after_autocast(call: Call, dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) and call.is_under_autocast() else dtype
