"""A layer gets an input whose dtype or shape it cannot take."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sanity_callbacks.checking.contents import keys_of
from sanity_callbacks.checking.operands import finding_at, fit_advice, torch_says
from sanity_callbacks.checking.registry import Rule, When, on_call, register
from sanity_callbacks.checking.step import Step
from sanity_callbacks.checking.wording import before_training, edit_at, is_in_a_pipeline
from sanity_callbacks.facts.dtypes import first_of_dtype, unusualness
from sanity_callbacks.facts.lookups import INDEXING
from sanity_callbacks.facts.losses import LOSSES
from sanity_callbacks.facts.values import dtype_name, is_integer, is_whole
from sanity_callbacks.observe.calls import AUTOCAST_DTYPES, Call, tensors_in
from sanity_callbacks.observe.failures import DTYPE_WORDS, LAYER, PYTHON
from sanity_callbacks.observe.names import Keeping
from sanity_callbacks.observe.ops import CONVOLUTIONS, EMBEDDINGS, NORMS, WEIGHTED
from sanity_callbacks.observe.origins import BATCH, CASTS, COPIES, MOVES, Origin
from sanity_callbacks.report import Finding

INPUT_DTYPE = register(
    Rule(
        "input-dtype",
        "A layer gets a dtype that it cannot take.",
        "float64 from NumPy or pandas, uint8 images or int64 features meet float32 weights, or floats go into an "
        "embedding. In a scikit-learn Pipeline, a step before the net may turn float32 into float64. The code also "
        "covers float64 class weights.",
        (
            "mat1 and mat2 must have the same dtype, but got Double and Float",
            "expected scalar type Float but found Double",
            "Input type (unsigned char) and bias type (float) should be the same",
            "Expected tensor for argument #1 'indices' to have one of the following scalar types: Long, Int",
        ),
        setup="x = x.double()",
        failing="model(x)",
        fixed="model(x.float())",
        quiet_for="Whatever autocast reconciles, and casts made in `forward`.",
    )
)
INPUT_SHAPE = register(
    Rule(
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
)

_ATTENTION = frozenset({"multi_head_attention_forward", "scaled_dot_product_attention"})
_PRODUCTS = frozenset({"matmul", "rmatmul", "mm", "bmm", "mv", "addmm", "baddbmm", "einsum", "tensordot", "dot"})
LAYER_CALLS = WEIGHTED | NORMS | EMBEDDINGS | _ATTENTION | _PRODUCTS | {LAYER}

_SHAPE_WORDS = ("shape", "size", "dimension", "channel", "d input", "elements", "features", "dims")
_WEIGHT_ROLES = ("weight", "params", "w_ih", "in_proj_weight", "q_proj_weight", "running_mean")
_CASTING_STEP = '`FunctionTransformer(operator.methodcaller("astype", np.{}))`'  # for sparse matrices too
_HEADS = re.compile(r"\b(fc|heads?|classifier)\b")  # which people replace in a library's model
_DATA_ROLES = ("input", "input2", "hx", "query", "key", "value", "src", "tgt", "memory")


def _weight(step: Step, call: Call) -> Tensor | None:
    for role in _WEIGHT_ROLES:
        for tensor in tensors_in(call.get(role)):
            return tensor
    makers = ((tensor, step.origins.of(tensor).maker()) for _, tensor in call.operands)
    return next((tensor for tensor, maker in makers if isinstance(maker.tensor(), nn.Parameter)), None)


def _subject(step: Step, call: Call) -> str:
    layer = call.site.layer
    is_torch_layer = type(layer).__module__.startswith("torch.") or call.name == LAYER
    if layer is not None and is_torch_layer:
        return step.layer(layer)
    return f"`{call.op.label}`" + (f" in {step.layer(layer)}" if layer is not None else "")


@on_call(When.FAILED, LAYER_CALLS, codes=INPUT_DTYPE)
def explain_layer_dtype(step: Step, call: Call) -> Iterator[Finding]:
    weight = _weight(step, call)
    is_embedding = call.name in EMBEDDINGS
    if is_embedding:
        ids = call.get("input")
        if isinstance(ids, Tensor) and ids.dtype not in (torch.int64, torch.int32):
            finding = _dtype_finding(step, call, ids, torch.int64, "but it takes ids, as int64 or int32")
            fractions = "it holds fractions, which a cast would cut off"
            yield finding if is_whole(ids) else replace(finding, help="", notes=(*finding.notes, fractions))
        return
    data = [tensor for role, tensor in call.operands if role in _DATA_ROLES or call.name in _PRODUCTS]
    if call.name not in WEIGHTED and not call.error_mentions(*DTYPE_WORDS):
        return
    if weight is not None and is_integer(weight) and any(tensor.is_floating_point() for tensor in data):
        message = f"{_subject(step, call)} has {dtype_name(weight.dtype)} weights, which `{call.op.label}` cannot take"
        advice = "if they are quantised, run them in the layer class that packed them, or dequantise them first"
        yield step.finding(INPUT_DTYPE, call.site, message, advice)
        return
    floats = [tensor.dtype for tensor in data if tensor.is_floating_point()]
    needed = weight.dtype if weight is not None else min(floats, key=unusualness, default=torch.float32)
    if call.name == LAYER and any(isinstance(part, nn.Embedding | nn.EmbeddingBag) for part in _parts(call)):
        data = [tensor for tensor in data if tensor.is_floating_point()]  # its integers may well be ids
    for tensor in data:
        reconciled = call.autocast and tensor.dtype in AUTOCAST_DTYPES and needed in AUTOCAST_DTYPES
        if tensor.dtype != needed and not reconciled:
            what = "its weights are" if weight is not None else "it needs"
            yield _dtype_finding(step, call, tensor, needed, f"but {what} {dtype_name(needed)}")
            return


@on_call(When.FAILED, (LAYER,), codes=INPUT_DTYPE)
def explain_non_tensor_input(step: Step, call: Call) -> Iterator[Finding]:
    given = call.get("input")
    is_leaf = call.site.layer is not None and next(call.site.layer.children(), None) is None
    if (
        is_leaf
        and given is not None
        and not isinstance(given, Tensor)
        and isinstance(call.error, TypeError | AttributeError)
    ):
        if isinstance(given, tuple):
            advice = "if the layer before it returns (output, state), as recurrent ones do, pass on `output` alone"
        elif isinstance(given, Mapping):
            advice = f"pass on one of its tensors; it has {keys_of(given)}"
        else:
            advice = "make it a tensor in the dataset: `torch.as_tensor(x)`"
        yield step.finding(
            INPUT_DTYPE, call.site, f"{_subject(step, call)} got a {type(given).__name__}, not a tensor", advice
        )


def _parts(call: Call) -> Iterator[nn.Module]:
    return call.site.layer.modules() if call.site.layer is not None else iter(())


@on_call(When.FAILED, codes=INPUT_DTYPE)
def explain_integer_input(step: Step, call: Call) -> Iterator[Finding]:
    """Pooling, interpolation and the like have no kernel for integers."""
    given = call.get("input")
    judged_elsewhere = call.name in LAYER_CALLS | LOSSES | INDEXING | {PYTHON}
    if judged_elsewhere or not isinstance(given, Tensor) or given.is_floating_point():
        return
    if call.error_mentions("not implemented for") and not step.origins.of(given).from_model:
        yield _dtype_finding(step, call, given, torch.float32, "but it needs floats")


@on_call(When.FAILED, ("masked_fill", "masked_select", "where", *_ATTENTION), codes=INPUT_DTYPE)
def explain_mask_dtype(step: Step, call: Call) -> Iterator[Finding]:
    masks = [tensor for _, tensor in call.operands if is_integer(tensor)]
    if masks and call.error_mentions("bool"):
        name = step.describe(step.origins.of(masks[-1]), "the mask", call.frame)
        message = f"{name} is {dtype_name(masks[-1].dtype)}, but {_subject(step, call)} needs a mask of booleans"
        yield step.finding(INPUT_DTYPE, call.site, message, "cast the mask: `mask.bool()`")


@on_call(When.FAILED, LOSSES, codes=INPUT_DTYPE)
def explain_class_weight_dtype(step: Step, call: Call) -> Iterator[Finding]:
    prediction, weight = call.get("input"), call.get("weight")
    if not isinstance(prediction, Tensor) or not isinstance(weight, Tensor) or not prediction.is_floating_point():
        return
    needed = torch.float32 if call.autocast and prediction.dtype in AUTOCAST_DTYPES else prediction.dtype
    strict = call.name in (
        "cross_entropy",
        "nll_loss",
        "linear_cross_entropy",
        "multi_margin_loss",
        "binary_cross_entropy",
    )
    if strict and weight.dtype != needed and call.error_mentions(*DTYPE_WORDS):
        name = step.describe(step.origins.of(weight), "the `weight`", call.frame)
        yield step.finding(
            INPUT_DTYPE,
            call.site,
            f"{name} of `{call.op.label}` is {dtype_name(weight.dtype)}, but the prediction is {dtype_name(needed)}",
            f"make the class weights with `dtype=torch.{dtype_name(needed)}`",
        )


def _dtype_finding(step: Step, call: Call, tensor: Tensor, needed: torch.dtype, need: str) -> Finding:
    given, wanted = dtype_name(tensor.dtype), dtype_name(needed)
    first = first_of_dtype(step.origins.of(tensor))
    name = step.name_of(first, call.frame)
    from_batch = first.op is BATCH
    note = f"{name} is {given}" if name and not first.parents else None
    if first.parents or (note is None and first.site.file and first.op.label != "outside"):
        note = f"it became {given} in {step.made_by(first)}"
    if not from_batch:
        advice = edit_at(first.site, f"cast it where it is made: `.to(torch.{wanted})`")
    elif tensor.dtype is torch.uint8 and needed.is_floating_point:
        advice = f"if these are pixels, scale them to floats before the layer: `x.to(torch.{wanted}) / 255`"
    elif not needed.is_floating_point and tensor.numel() < math.prod(first.shape):  # the rest may be measurements
        advice = edit_at(call.site, "cast only this part, where it is taken from the batch: `.long()`")
    elif is_in_a_pipeline(call):
        advice = f"an earlier step of the Pipeline gives {given}; put {_CASTING_STEP.format(wanted)} before the net"
    else:
        advice = f"cast it in {{data}}: `x.to(torch.{wanted})`"
        advice = step.data_advice("" if needed is torch.bfloat16 else "cast-input", advice, dtype=wanted)  # not NumPy's
    message = f"{_subject(step, call)} got {given}, {need}"
    return step.finding(INPUT_DTYPE, call.site, message, advice, [note], cause=name)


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
    if weight is None or name == LAYER:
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
    weight = _weight(step, call)
    if weight is not None and is_integer(weight):  # packed, so its shape says nothing
        return
    fit, shape = _fit(call, weight, given), tuple(given.shape)
    subject = _subject(step, call)
    origin, earlier = step.origins.of(given), step.earlier_use(call)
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
    elif _is_layers_own_complaint(step, call, weight):
        yield _own_complaint(step, call, given, notes[0])
        return
    else:
        return
    yield step.finding(INPUT_SHAPE, call.site, message, advice, notes)


def _own_complaint(step: Step, call: Call, given: Tensor, arrival: str) -> Finding:
    message = f"{_subject(step, call)} cannot take its input's shape"
    others = [f"`{role}` {tuple(t.shape)}" for role, t in call.operands if t is not given and role != "weight"]
    arrival += f"; {torch_says(call)}"
    arrival += f"; it also got {', '.join(others[:3])}" if others and call.name == LAYER else ""
    if call.error_mentions("more than 1 value per channel"):
        advice = "batch norm needs 2 rows to train on: use a larger batch, with `drop_last=True`"
        return step.finding(INPUT_SHAPE, call.site, message, advice, [arrival])
    if call.error_mentions("kernel size can't be greater") and call.site.is_in_a_library:
        return step.finding(INPUT_SHAPE, call.site, message, "give the model larger inputs", [arrival])
    advice = fit_advice(step, call)
    if call.error_mentions("hidden", "mask"):
        advice = "give the hidden state or the mask the shape that torch asks for"
        advice += "" if step.earlier_use(call) else ", and check `batch_first`"
    return finding_at(step, call, INPUT_SHAPE, message, advice, [arrival])


def _is_layers_own_complaint(step: Step, call: Call, weight: Tensor | None) -> bool:
    if not call.error_mentions(*_SHAPE_WORDS) or call.error_mentions(*DTYPE_WORDS, "device"):
        return False
    if call.name == LAYER:
        is_python_mistake = isinstance(call.error, TypeError | AttributeError | NameError)
        return not is_python_mistake and not call.error_mentions("target", "out of bounds")
    return weight is not None or call.name not in _PRODUCTS


def _can_edit_the_input(call: Call, given: Origin) -> bool:
    """Inside a library's model, only what still comes straight from the data."""
    return call.site.is_editable or not given.from_model


def _reshaping(given: Origin) -> Origin | None:
    maker = given.maker(MOVES | CASTS | COPIES | {"dropout", "relu", "gelu"})
    return maker if maker.op.name in ("view", "reshape", "flatten", "squeeze") else None


def _size_advice(step: Step, call: Call, fit: _Fit, given: Origin) -> str:
    """A layer that has worked, or that is only being tested, keeps its size."""
    if step.earlier_use(call) or step.info.stage in ("test", "predict"):
        reshaping, rows = _reshaping(given), {field.origin.shape[:1] for field in step.origins.fields}
        if reshaping and reshaping.site.is_editable and rows and given.shape[:1] not in rows:
            return f"take the number of rows for that `{reshaping.op.name}` from the tensor: `x.size(0)`"
        return f"prepare this data as the rest was, so that the layer gets {fit.size} {fit.unit}"
    is_replaceable = _can_edit_the_input(call, given) or _HEADS.search(step.names.layer(call.site.layer) or "")
    resize = f"build the layer with {fit.argument} = {given.shape[fit.dim]}"
    resize = before_training(resize) if step.is_validation_of_a_fit else f"if the input is right, {resize}"
    return resize if is_replaceable and not call.site.is_within("transformers") else ""


def _input_advice(step: Step, call: Call, fit: _Fit, given: Origin) -> str | None:
    """Where the input's shape shows what was meant."""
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
        resize = _size_advice(step, call, fit, given)
        return 'if these are pictures, load them with `convert("RGB")`' + (f"; {resize}" if "build" in resize else "")
    return None


@on_call(When.FAILED, ("add", "sub", "mul", "div", "radd", "rsub", "rmul"), codes=INPUT_SHAPE)
def explain_parameter_broadcast(step: Step, call: Call) -> Iterator[Finding]:
    """A learned position table, scale or shift of another size than the data."""
    if not call.error_mentions("must match the size") or len(call.operands) != 2:
        return
    for (_, own), (_, data) in (call.operands, call.operands[::-1]):
        holder = step.names.holder(step.origins.of(own).maker().tensor())
        if holder and holder.keeping is Keeping.REGISTERED and step.origins.of(data).fields:
            message = f"{holder} has shape {tuple(own.shape)}, but the data that it meets has {tuple(data.shape)}"
            yield finding_at(step, call, INPUT_SHAPE, message, fit_advice(step, call), ())
            return
