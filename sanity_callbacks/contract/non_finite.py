"""Which tensors of the batch would carry a NaN or an inf into the weights, or into the loss of an evaluation."""

from collections.abc import Iterable, Iterator

from sanity_callbacks.contract.requirements import FINITE, Need, Requirement
from sanity_callbacks.contract.routes import ROUTE_CALLS
from sanity_callbacks.observe.ops import CONVOLUTIONS, NORMS, RECURRENT, RECURRENT_CELLS
from sanity_callbacks.observe.origins import BATCH, SAME_VALUES, Origin, ancestry
from sanity_callbacks.ops.cuts import may_drop_values
from sanity_callbacks.ops.losses import BINARY_LOSSES, CROSS_ENTROPIES, REGRESSION_LOSSES
from sanity_callbacks.step.uses import TensorUses

# The gradient of such a layer's weight is a product with its input, so not even a mask further on can keep it finite.
_LAYERS = NORMS | {
    "linear", "bilinear", "addmm", "matmul", "mm", "multi_head_attention_forward", *CONVOLUTIONS, *RECURRENT,
    *RECURRENT_CELLS,
}  # fmt: skip
_LOSSES_ON_SCORES = BINARY_LOSSES | CROSS_ENTROPIES | {"kl_div"}
_LOSSES = REGRESSION_LOSSES | _LOSSES_ON_SCORES | {"pow", "square", "abs"}
_BOUNDED_GRADIENT = frozenset({"l1_loss", "abs"})
# Calls whose result is not finite if an operand is not.
_PROPAGATING = SAME_VALUES | NORMS | {
    "getitem", "pad", "cat", "concat", "hstack", "stack", "add", "sub", "rsub", "mul", "div", "neg", "mean", "sum",
    "dropout", "flip", "linear", "avg_pool1d", "avg_pool2d", "adaptive_avg_pool1d", "adaptive_avg_pool2d",
    *CONVOLUTIONS,
}  # fmt: skip
# These drop -inf, so they pass it on only after a layer in `_MIXERS`, which turns some of that into inf or NaN.
_RECTIFIERS = frozenset({"relu", "leaky_relu", "gelu", "silu", "max_pool1d", "max_pool2d"})
_MIXERS = NORMS | {"linear", *CONVOLUTIONS}
_MASKS = frozenset({
    "where", "masked_fill", "masked_select", "setitem", "nan_to_num", "nanmean", "nansum", "nanmedian", "clamp", "clip",
    "min", "minimum", "fmin", "topk", "median",
})  # fmt: skip


def requirements(uses: TensorUses, losses: Iterable[Origin], is_trained: bool) -> Iterator[Requirement]:
    """Yield a FINITE requirement for each path from the batch to a layer or a loss that `losses` depend on."""
    behind = list(ancestry(losses, lambda origin: bool(origin.fields) and (origin.grad or not is_trained)))
    masked = set(ancestry(filter(_may_mask, behind)))
    followed: set[tuple[Origin, bool]] = set()
    # The layers come first, so that the input of an autoencoder is named as an input.
    consumers = [origin for origin in reversed(behind) if _is_layer(origin, is_trained)]
    consumers += [origin for origin in behind if origin.op.name in _LOSSES and origin.from_model]
    inputs = 0
    for consumer in consumers:
        is_loss = consumer.op.name in _LOSSES
        for tensor in _sources(consumer, followed):
            inputs |= 0 if is_loss else tensor.fields
            requirement = Requirement(Need.FINITE, tensor, FINITE, consumer.op.label, consumer.site, is_enforced=False)
            requirement.is_target = not inputs & tensor.fields
            requirement.is_fatal = is_trained and consumer.op.name not in _BOUNDED_GRADIENT
            is_maskable = is_loss or not is_trained
            if is_maskable and (consumer in masked or any(map(_may_mask, consumer.parents))):
                requirement.doubt = "the step may mask such values out"
            elif (uses.changed_fields | uses.branched_on) & tensor.fields:
                requirement.doubt = "the step may rewrite such values, or branch on them or on the loss"
            elif _may_stride_past(consumer, tensor):
                requirement.doubt = "the convolution's stride may pass the last values by"
            yield requirement


def _may_stride_past(consumer: Origin, tensor: Origin) -> bool:
    """Whether this is a convolution with a stride that does not divide its input."""
    sizes = zip(tensor.shape[2:], consumer.shape[2:], strict=False) if consumer.op.name in CONVOLUTIONS else ()
    return any(given >= 2 * made > 0 and given % made for given, made in sizes)


def _is_layer(origin: Origin, is_trained: bool) -> bool:
    weights = (parent for parent in origin.parents if parent.from_model and not parent.fields)
    return origin.op.name in _LAYERS and any(weight.grad or not is_trained for weight in weights)


def _may_mask(origin: Origin) -> bool:
    return origin.op.name in _MASKS or (origin.op.name == "getitem" and origin.index is None)


def _sources(consumer: Origin, followed: set[tuple[Origin, bool]]) -> Iterator[Origin]:
    """The tensors of the batch, or slices of them, whose every value has a part in this call."""
    pending = [(operand, False) for operand in reversed(_exposed_operands(consumer))]
    while pending:
        origin, is_rectified = pending.pop()
        if (origin, is_rectified) in followed or not origin.fields or not origin.dtype.is_floating_point:
            continue
        followed.add((origin, is_rectified))
        route = list(origin.lineage(ROUTE_CALLS))
        if route[-1].op is BATCH:
            if not is_rectified and all(step.dtype.is_floating_point for step in route):
                yield origin
        elif origin.op.name in _PROPAGATING | _RECTIFIERS and not may_drop_values(origin):
            is_rectified = origin.op.name in _RECTIFIERS or (is_rectified and origin.op.name not in _MIXERS)
            pending += [(operand, is_rectified) for operand in reversed(_exposed_operands(origin))]


def _exposed_operands(origin: Origin) -> tuple[Origin, ...]:
    """The operands that must be finite. A divisor may be infinite, and so may a mask for scores or attention."""
    name = origin.op.name
    if name in _LOSSES_ON_SCORES:
        return origin.parents[1:]
    return origin.parents[: {"div": 1, "pow": 1, "multi_head_attention_forward": 3}.get(name)]
