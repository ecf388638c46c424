"""One torch call, with its arguments by name however they were passed."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from types import FrameType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sanity_callbacks.observe.sites import Site
from sanity_callbacks.torch_internals import MODULE_FILE

_LAYER = ("input", "weight", "bias")
_CONVOLUTION = (*_LAYER, "stride", "padding", "dilation", "groups")
_RECURRENT_CELL = ("input", "hx", "w_ih", "w_hh", "b_ih", "b_hh")
_ALONG_DIM = ("input", "dim", "index", "source")
CONVOLUTIONS = ("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
RECURRENT_CELLS = tuple(f"{name}_cell" for name in RECURRENT)
INDEXING_ALONG_DIM = (
    *("gather", "index_select", "scatter", "scatter_add", "scatter_reduce"),
    *("index_add", "index_copy", "index_fill", "index_reduce"),
)

# Functions written in C++ have no signature to inspect.
_BUILTIN_PARAMETERS: dict[str, tuple[str, ...]] = {
    "linear": _LAYER,
    "bilinear": ("input", "input2", "weight", "bias"),
    "prelu": _LAYER,
    "embedding": ("weight", "input"),
    "one_hot": ("tensor", "num_classes"),
    "getitem": ("input", "index"),
    "setitem": ("input", "index", "source"),
    "index_put": ("input", "indices", "values"),
    "take": ("input", "index"),
    "take_along_dim": ("input", "indices", "dim"),
    "scaled_dot_product_attention": ("query", "key", "value", "attn_mask"),
    "_pack_padded_sequence": ("input", "lengths"),
    "_pad_packed_sequence": ("input", "batch_sizes"),
    **dict.fromkeys(CONVOLUTIONS, _CONVOLUTION),
    **dict.fromkeys(RECURRENT, ("input", "hx", "params")),
    **dict.fromkeys(RECURRENT_CELLS, _RECURRENT_CELL),
    **dict.fromkeys(INDEXING_ALONG_DIM, _ALONG_DIM),
}
_SEQUENCES = (list, tuple)
_AUGMENTED = frozenset({"iadd", "isub", "imul", "idiv", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor"})


class Op(NamedTuple):
    name: str  # with no underscores of operators or in-place forms: `add` for `+`, `+=` and `add_`
    label: str  # for messages
    parameters: tuple[str, ...] = ()
    in_place: bool = False
    functional: bool = False  # a Python function of torch.nn.functional, and so with its argument names


_ops: dict[Any, Op] = {}


def op_of(function: Callable[..., Any]) -> Op:
    try:
        return _ops[function]
    except KeyError:
        return _ops.setdefault(function, _describe(function))
    except TypeError:  # some methods of extensions cannot be hashed
        return _describe(function)


def _describe(function: Any) -> Op:
    spelling = getattr(getattr(function, "overloadpacket", function), "__name__", type(function).__name__)
    if spelling in ("__get__", "__set__"):
        owner = getattr(function.__self__, "fget", function.__self__)
        attribute = getattr(owner, "__name__", spelling)
        is_setter = spelling == "__set__"
        return Op(f"set_{attribute}" if is_setter else attribute, f".{attribute}", in_place=is_setter)
    is_operator = spelling.startswith("__")
    name = spelling.strip("_") if is_operator else spelling.removesuffix("_")
    in_place = name in _AUGMENTED or name == "setitem" or (spelling.endswith("_") and not is_operator)
    name = name[1:] if name in _AUGMENTED else name
    functional = isinstance(function, FunctionType) and function.__module__ == "torch.nn.functional"
    if functional:
        parameters = tuple(inspect.signature(function).parameters)
    else:
        parameters = _BUILTIN_PARAMETERS.get(name, ("input",))
    if name in ("getitem", "setitem"):
        label = "tensor[index]"
    elif vars(torch.nn.functional).get(spelling) is function:
        label = f"F.{spelling}"
    else:
        label = f"torch.{spelling}" if vars(torch).get(spelling) is function else f"Tensor.{spelling}"
    return Op(name, label, parameters, in_place, functional)


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    found = []
    if isinstance(value, _SEQUENCES) and not (len(value) > 8 and isinstance(value[0], int | float | str)):
        for part in value:
            if isinstance(part, Tensor):
                found.append(part)
            elif isinstance(part, _SEQUENCES):
                found += tensors_in(part)
    return found


class Operand(NamedTuple):
    role: str
    tensor: Tensor


@dataclass
class Call:
    op: Op
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    site: Site
    frame: FrameType | None = None
    function: Callable[..., Any] | None = None
    autocast: bool = False  # of a call that failed
    result: Any = None
    error: BaseException | None = None

    @property
    def name(self) -> str:
        return self.op.name

    @cached_property
    def arguments(self) -> dict[str, Any]:
        names = self.op.parameters
        if self.name in RECURRENT and len(self.args) > 3 and isinstance(self.args[3], list | tuple):
            names = ("input", "batch_sizes", "hx", "params")  # the form that takes a packed sequence
        named = {names[at] if at < len(names) else f"argument {at + 1}": value for at, value in enumerate(self.args)}
        return named | self.kwargs

    def get(self, name: str, default: Any = None) -> Any:
        value = self.arguments.get(name)
        return default if value is None else value

    @cached_property
    def operands(self) -> list[Operand]:
        return [Operand(role, tensor) for role, value in self.arguments.items() for tensor in tensors_in(value)]

    @property
    def is_part_of_module_move(self) -> bool:
        return self.frame is not None and self.frame.f_code.co_filename == MODULE_FILE

    def is_under_autocast(self) -> bool:
        kinds = {tensor.device.type for _, tensor in self.operands}
        return any(torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind) for kind in kinds)

    def error_mentions(self, *words: str) -> bool:
        text = str(self.error).lower() if self.error else ""
        return any(word in text for word in words)
