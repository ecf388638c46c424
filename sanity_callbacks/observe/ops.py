"""What a torch function is called, and what its arguments are."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import FunctionType
from typing import Any

import torch

_LAYER = ("input", "weight", "bias")
_CONVOLUTION = (*_LAYER, "stride", "padding", "dilation", "groups")
_RECURRENT_CELL = ("input", "hx", "w_ih", "w_hh", "b_ih", "b_hh")
_ALONG_DIM = ("input", "dim", "index", "source")
FORWARD = "forward"  # the name of a call of a whole layer
CONVOLUTIONS = ("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
RECURRENT_CELLS = tuple(f"{name}_cell" for name in RECURRENT)
NORMS = frozenset({"batch_norm", "instance_norm", "group_norm", "layer_norm", "rms_norm"})
EMBEDDINGS = frozenset({"embedding", "embedding_bag"})
WEIGHTED = frozenset({"linear", "bilinear", "prelu", *CONVOLUTIONS, *RECURRENT, *RECURRENT_CELLS})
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
    "put": ("input", "index", "source"),
    "masked_scatter": ("input", "mask", "source"),
    "repeat_interleave": ("input", "repeats", "dim"),
    "bernoulli": ("input", "p"),
    "_grouped_mm": ("input", "mat2", "offs"),
    "take_along_dim": ("input", "indices", "dim"),
    "scaled_dot_product_attention": ("query", "key", "value", "attn_mask"),
    "_pack_padded_sequence": ("input", "lengths"),
    "_pad_packed_sequence": ("input", "batch_sizes"),
    **dict.fromkeys(CONVOLUTIONS, _CONVOLUTION),
    **dict.fromkeys(RECURRENT, ("input", "hx", "params")),
    **dict.fromkeys(RECURRENT_CELLS, _RECURRENT_CELL),
    **dict.fromkeys(INDEXING_ALONG_DIM, _ALONG_DIM),
}
_AUGMENTED = frozenset({"iadd", "isub", "imul", "idiv", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor"})


@dataclass(frozen=True, slots=True, eq=False)
class Op:
    """A torch function, method or operator. It is looked up at every call, so it is compared by identity."""

    name: str  # with no underscores of operators or in-place forms: `add` for `+`, `+=` and `add_`
    label: str  # for messages
    parameters: tuple[str, ...] = ()
    in_place: bool = False
    functional: bool = False  # a Python function of torch.nn.functional, and so with its argument names
    is_slice: bool = False  # brackets around nothing but numbers and slices
    is_python: bool = False  # a layer, or other code of torch's that no observer sees


_ops: dict[Any, Op] = {}
_shared_op = cache(Op)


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
        return _shared_op(f"set_{attribute}" if is_setter else attribute, f".{attribute}", in_place=is_setter)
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
    return _shared_op(name, label, parameters, in_place, functional)
