"""A layer gets an input whose shape it cannot take."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sanity_callbacks.introspect.error_text import DTYPE_WORDS
from sanity_callbacks.introspect.names import HeldAs
from sanity_callbacks.observe.ops import CONVOLUTIONS, FORWARD, NORMS
from sanity_callbacks.observe.origins import CASTS, COPIES, MOVES, Origin
from sanity_callbacks.ops.values import is_integer
from sanity_callbacks.plugin import Call, Finding, Step, When, on_call, register
from sanity_callbacks.rules.common.layers import LAYER_CALLS, PRODUCTS, earlier_use, subject_of, weight_of
from sanity_callbacks.rules.common.operands import finding_at, fit_advice, torch_says
from sanity_callbacks.rules.common.wording import before_training

INPUT_SHAPE = register(
    "input-shape",
    "A layer's input does not fit it.",
    "The number of features or channels differs from the layer's, the channels come last, or a dimension is "
    "missing. The code also covers batch norm that has to train on batches of one row; if only the last batch is "
    "so small, that is `last-batch`.",
    (
        "mat1 and mat2 shapes cannot be multiplied",
        "Given groups=1, weight of size [4, 3, 3, 3], expected input[8, 10, 10, 3] to have 3 channels",
        "input.size(-1) must be equal to input_size",
        "running_mean should contain 6 elements not 8",
        "Given normalized_shape=[8], expected input with shape [*, 8]",
        "expected 4D input (got 3D input)",
    ),
    setup="x = x.view(-1, 2, 3)",
    failing="model(x)",
    fixed="model(x.flatten(1))",
)

_SHAPE_WORDS = ("shape", "size", "dimension", "channel", "d input", "elements", "features", "dims")
_HEADS = re.compile(r"\b(fc|heads?|classifier)\b")  # which people replace in a library's model


class _Fit(NamedTuple):
    """What a layer needs of its input."""

    size: int
    dim: int
    unit: str
    argument: str
    ranks: tuple[int, ...] = ()


def _fit(call: Call, weight: Tensor | None, given: Tensor) -> _Fit | None:
    layer, name = call.site.layer, call.name
    if isinstance(layer, nn.RNNBase | nn.RNNCellBase):
        return _Fit(layer.input_size, -1, "features", "input_size", (2, 3) if isinstance(layer, nn.RNNBase) else (1, 2))
    if isinstance(layer, nn.MultiheadAttention):
        return _Fit(layer.embed_dim, -1, "features", "embed_dim", (2, 3))
    if name in ("layer_norm", "rms_norm"):
        return _Fit(tuple(call.get("normalized_shape"))[-1], -1, "features", "normalized_shape")
    if isinstance(features := getattr(layer, "num_features", None), int):
        ranks = {"1d": (2, 3), "2d": (4,), "3d": (5,)}.get(type(layer).__name__[-2:], ())
        return _Fit(features, 1, "channels", "num_features", ranks)
    if weight is None or name == FORWARD:
        return None
    if name in CONVOLUTIONS:
        groups = call.get("groups", 1)
        channels = weight.shape[0] if "transpose" in name else weight.shape[1] * groups
        unbatched = given.ndim == weight.ndim - 1
        return _Fit(channels, 0 if unbatched else 1, "channels", "in_channels", (weight.ndim - 1, weight.ndim))
    if name == "linear":
        return _Fit(weight.shape[-1], -1, "features", "in_features")
    if name in ("addmm", "matmul", "mm") and weight.ndim == 2 and call.operands[-1].tensor is weight:
        return _Fit(weight.shape[0], -1, "features", "its input width")
    return _Fit(weight.shape[0], 1, "channels", "num_channels") if name in NORMS else None


@on_call(When.FAILED, LAYER_CALLS, codes=INPUT_SHAPE)
def explain_layer_shape(step: Step, call: Call) -> Iterator[Finding]:
    given = call.get("argument 2") if call.name == "addmm" else call.get("input", call.get("query"))
    if not isinstance(given, Tensor) or given.is_nested:
        return
    weight = weight_of(step, call)
    if weight is not None and is_integer(weight):  # packed, so its shape says nothing
        return
    fit, shape = _fit(call, weight, given), tuple(given.shape)
    subject = subject_of(step, call)
    origin, earlier = step.origins.of(given), earlier_use(step, call)
    name = step.name_of(origin)
    notes = [f"{f'its input, {name},' if name else 'its input'} has shape {shape}"]
    if fit and fit.ranks and given.ndim not in fit.ranks:
        message = f"{subject} takes {fit.ranks[-1]} dimensions, but got {given.ndim}"
        advice = (
            f"reshape the input so that it has the batch first and its {fit.size} {fit.unit} in dimension {fit.dim}"
        )
        advice = advice if _can_edit_the_input(call, origin) else ""
    elif fit and -given.ndim <= fit.dim < given.ndim and shape[fit.dim] != fit.size:
        message = f"{subject} takes {fit.size} {fit.unit}, but got {shape[fit.dim]}"
        advice = _input_advice(step, call, fit, origin) or _size_advice(step, call, fit, origin)
        if earlier and (reshaping := _reshaping(origin)):
            notes.append(f"it has worked on other inputs; this one was shaped by {step.made_by(reshaping)}")
    elif _is_layers_shape_error(step, call, weight):
        yield _layer_error(step, call, given, notes[0])
        return
    else:
        return
    yield step.finding(INPUT_SHAPE, call.site, message, advice, notes)


def _layer_error(step: Step, call: Call, given: Tensor, note: str) -> Finding:
    message = f"{subject_of(step, call)} cannot take its input's shape"
    others = [f"`{role}` {tuple(t.shape)}" for role, t in call.operands if t is not given and role != "weight"]
    note += f"; {torch_says(call)}"
    note += f"; it also got {', '.join(others[:3])}" if others and call.name == FORWARD else ""
    if call.error_mentions("more than 1 value per channel"):
        advice = "batch norm needs 2 rows to train on: use a larger batch, with `drop_last=True`"
        advice = advice if step.may_train else "call `eval()` on the model before it is evaluated"
        return step.finding(INPUT_SHAPE, call.site, message, advice, [note])
    if call.error_mentions("kernel size can't be greater") and call.site.is_in_a_library:
        return step.finding(INPUT_SHAPE, call.site, message, "give the model larger inputs", [note])
    advice = fit_advice(step, call)
    if call.error_mentions("hidden", "mask"):
        advice = "give the hidden state or the mask the shape that torch asks for"
        advice += "" if earlier_use(step, call) else ", and check `batch_first`"
    return finding_at(step, call, INPUT_SHAPE, message, advice, [note])


def _is_layers_shape_error(step: Step, call: Call, weight: Tensor | None) -> bool:
    if not call.error_mentions(*_SHAPE_WORDS) or call.error_mentions(*DTYPE_WORDS, "device"):
        return False
    if call.name == FORWARD:
        is_python_mistake = isinstance(call.error, TypeError | AttributeError | NameError)
        return not is_python_mistake and not call.error_mentions("target", "out of bounds")
    return weight is not None or call.name not in PRODUCTS


def _can_edit_the_input(call: Call, given: Origin) -> bool:
    """Whether the user can change the input. In a library's model, it must come straight from the data."""
    return call.site.is_editable or not given.from_model


def _reshaping(given: Origin) -> Origin | None:
    maker = given.maker(MOVES | CASTS | COPIES | {"dropout", "relu", "gelu"})
    return maker if maker.op.name in ("view", "reshape", "flatten", "squeeze") else None


def _keeps_its_size(step: Step, call: Call) -> bool:
    """Whether the layer has worked before or is only being tested, so that the data must be at fault."""
    return earlier_use(step, call) is not None or step.stage in ("test", "predict")


def _size_advice(step: Step, call: Call, fit: _Fit, given: Origin) -> str:
    """Advise resizing the layer, or fixing the data if the layer must keep its size."""
    if _keeps_its_size(step, call):
        reshaping, rows = _reshaping(given), {field.origin.shape[:1] for field in step.origins.fields}
        if reshaping and reshaping.site.is_editable and rows and given.shape[:1] not in rows:
            return f"take the number of rows for that `{reshaping.op.name}` from the tensor: `x.size(0)`"
        return f"prepare this data in the same way as the rest, so that the layer gets {fit.size} {fit.unit}"
    is_replaceable = _can_edit_the_input(call, given) or _HEADS.search(step.names.layer(call.site.layer) or "")
    resize = f"build the layer with {fit.argument} = {given.shape[fit.dim]}"
    resize = before_training(resize) if step.is_validation_of_a_fit else f"if the input is right, {resize}"
    return resize if is_replaceable and not call.site.is_within("transformers") else ""


def _input_advice(step: Step, call: Call, fit: _Fit, given: Origin) -> str | None:
    """Advise how to reshape or convert the input, if its shape shows what was meant."""
    if fit.argument == "embed_dim" or not _can_edit_the_input(call, given):  # attention may have reordered it
        return None
    field = step.origins.field_behind(given)
    shape = field.origin.shape if field and given.op.name == "pad" else given.shape
    trailing = torch.Size(shape[1:]).numel()
    if fit.dim == 1 and len(shape) > 2 and shape[-1] == fit.size:
        return "if the channels come last, move them to dimension 1: `x.movedim(-1, 1)`"
    if fit.dim == 0 and fit.size == 1:
        return "if the channel dimension is missing, add it: `x.unsqueeze(1)`"
    if fit.dim == 0 and field and field.origin.shape[:1] == shape[:1]:  # torch takes the batch for one row's channels
        if shape[1] == fit.size:
            return "if each row is one place with these channels, give it a length: `x.unsqueeze(-1)`"
        return f"the channel dimension is missing: add it with `x.unsqueeze(1)`, and give it {fit.size} channels"
    if fit.dim == -1 and len(shape) > 2 and trailing == fit.size:
        return "if each row should be one vector, flatten it: `x.flatten(1)`"
    if fit.dim == -1 and len(shape) > 2 and shape[1] == fit.size:
        return "if the features are in dimension 1, move them last: `x.movedim(1, -1)`"
    if fit.dim == -1 and fit.size == 1 and len(shape) not in fit.ranks[-1:]:
        return "if each value is one feature, give it a dimension: `x.unsqueeze(-1)`"
    if field and len(shape) == 4 and (fit.dim, fit.size) == (1, 3) and shape[1] in (1, 4):
        resize = "" if _keeps_its_size(step, call) else _size_advice(step, call, fit, given)
        return 'if these are images, load them with `convert("RGB")`' + (f"; {resize}" if resize else "")
    return None


@on_call(When.FAILED, ("add", "sub", "mul", "div", "radd", "rsub", "rmul"), codes=INPUT_SHAPE)
def explain_parameter_broadcast(step: Step, call: Call) -> Iterator[Finding]:
    """Explain a learned position table, scale or shift whose size differs from the data's."""
    if not call.error_mentions("must match the size") or len(call.operands) != 2:
        return
    for (_, own), (_, data) in (call.operands, call.operands[::-1]):
        holder = step.names.holder(step.origins.of(own).maker().tensor())
        if holder and holder.held_as is HeldAs.REGISTERED and step.origins.of(data).fields:
            message = f"{holder} has shape {tuple(own.shape)}, but the data that it meets has {tuple(data.shape)}"
            yield finding_at(step, call, INPUT_SHAPE, message, fit_advice(step, call), ())
            return
