"""Evaluates the operands of a line that has failed, from the variables of its frame.

It repeats only torch calls that change nothing and draw no random number. No layer runs, and no code of the user's.
"""

import ast
import operator
from collections import UserDict
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from sanity_callbacks.authors import comes_from, is_within
from sanity_callbacks.introspect import torch_internals
from sanity_callbacks.introspect.best_effort import best_effort
from sanity_callbacks.introspect.expressions import UNKNOWN, Scope, Unknown, parent_of, stored_attribute
from sanity_callbacks.introspect.sites import Site
from sanity_callbacks.observe.calls import tensors_in
from sanity_callbacks.observe.ops import op_of
from sanity_callbacks.observe.origins import SAME_VALUES, Origins

# Each operator's function, and the name of the tensor method that torch dispatches it to.
OPERATORS: dict[type, tuple[Callable[..., Any], str]] = {
    ast.Add: (operator.add, "add"),
    ast.Sub: (operator.sub, "sub"),
    ast.Mult: (operator.mul, "mul"),
    ast.Div: (operator.truediv, "div"),
    ast.FloorDiv: (operator.floordiv, "__floordiv__"),
    ast.Mod: (operator.mod, "remainder"),
    ast.Pow: (operator.pow, "pow"),
    ast.MatMult: (operator.matmul, "matmul"),
    ast.BitAnd: (operator.and_, "__and__"),
    ast.BitOr: (operator.or_, "__or__"),
    ast.BitXor: (operator.xor, "__xor__"),
    ast.Eq: (operator.eq, "__eq__"),
    ast.NotEq: (operator.ne, "ne"),
    ast.Lt: (operator.lt, "lt"),
    ast.LtE: (operator.le, "le"),
    ast.Gt: (operator.gt, "gt"),
    ast.GtE: (operator.ge, "ge"),
    ast.USub: (operator.neg, "neg"),
    ast.Invert: (operator.invert, "__invert__"),
}
_REPEATABLE = SAME_VALUES | {
    "size", "dim", "numel", "item", "cat", "concat", "stack", "split", "chunk", "unbind", "narrow", "select", "repeat",
    "flip", "roll", "pad", "gather", "index_select", "masked_fill", "masked_select", "where", "nonzero", "one_hot",
    "sum", "mean", "max", "min", "amax", "amin", "argmax", "argmin", "any", "all", "norm", "std", "var", "cumsum",
    "softmax", "log_softmax", "normalize", "topk", "sort", "argsort", "matmul", "mm", "bmm", "einsum", "triu", "tril",
    "zeros", "ones", "full", "eye", "arange", "tensor", "from_numpy", "zeros_like", "ones_like", "full_like",
    "new_zeros", "new_ones", "new_full",
}  # fmt: skip
_TENSOR_ATTRIBUTES = frozenset({"shape", "ndim", "dtype", "device", "data", "T", "mT", "grad"})
_BUILT_INS = (len, int, float, range, list, tuple, min, max, slice)
_PLAIN = (int, float, str, list, tuple, range, slice, torch.Size, Tensor)
_MOST_ITEMS = 10_000


def is_known(value: Any) -> bool:
    return all(map(is_known, value)) if type(value) in (list, tuple) else not isinstance(value, Unknown)


def is_torchs(function: Any) -> bool:
    return callable(function) and comes_from(getattr(function, "__objclass__", function), "torch")


def _result_of(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the function, or return `UNKNOWN` if it raises, as any part of a failed line may."""
    try:
        return function(*args, **kwargs)
    except Exception:
        return UNKNOWN


class Evaluation(Scope):
    """Evaluates expressions in one frame. Each tensor that is computed gets an origin at `site`."""

    def __init__(self, frame: FrameType, origins: Origins, site: Site) -> None:
        super().__init__(frame)
        self._code, self._origins, self._site = frame.f_code, origins, site

    @best_effort(UNKNOWN)
    def value(self, node: ast.AST) -> Any:
        match node:
            case ast.Constant(constant):
                return constant
            case ast.Tuple(parts):
                return tuple(self.values(parts))
            case ast.List(parts):
                return self.values(parts)
            case ast.Slice(lower, upper, step):
                ends = [self.value(end) if end else None for end in (lower, upper, step)]
                return slice(*ends) if is_known(ends) else UNKNOWN
            case ast.Attribute(owner, name):
                return self._attribute(self.value(owner), name)
            case ast.Subscript(owner, index):
                return self._item(self.value(owner), self.value(index))
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
                return self._operate(sign, self.value(left), self.value(right))
            case ast.UnaryOp(sign, operand):
                return self._operate(sign, self.value(operand))
            case ast.IfExp(test, body, orelse) if type(choice := self.value(test)) in (bool, int, type(None)):
                return self.value(body if choice else orelse)
            case ast.Call():
                return self._call(node)
            case ast.ListComp(item, [ast.comprehension(ast.Name(name), source, [])]):
                return self._comprehension(item, name, self.value(source))
        return super().value(node)

    def values(self, nodes: list[ast.expr]) -> list[Any]:
        found: list[Any] = []
        for node in nodes:
            spread = self.value(node.value) if isinstance(node, ast.Starred) else [self.value(node)]
            found += spread if isinstance(spread, list | tuple) else [UNKNOWN]
        return found

    def assigned_to(self, target: ast.AST) -> Any:
        statement = parent_of(self._code, target)
        return self.value(statement.value) if isinstance(statement, ast.Assign) else UNKNOWN

    def parts_of_call(self, node: ast.Call) -> tuple[Any, list[Any], dict[str, Any]]:
        """The function and its arguments. A method of a tensor, or of something unknown, gets its owner first."""
        args = self.values(node.args)
        kwargs = {keyword.arg: self.value(keyword.value) for keyword in node.keywords if keyword.arg}
        if not isinstance(node.func, ast.Attribute):
            return self.value(node.func), args, kwargs
        owner = self.value(node.func.value)
        if isinstance(owner, Tensor | Unknown):
            return getattr(Tensor, node.func.attr, UNKNOWN), [owner, *args], kwargs
        return self._attribute(owner, node.func.attr), args, kwargs

    def _attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, Unknown):
            return UNKNOWN
        if isinstance(owner, Tensor) and name in _TENSOR_ATTRIBUTES:
            return self._with_origins(_result_of(getattr, owner, name), getattr(Tensor, name).__get__, [owner])
        is_torchs_module = isinstance(owner, ModuleType) and is_within(owner.__name__, "torch")
        if is_torchs_module or (isinstance(owner, tuple) and hasattr(type(owner), name)):
            return getattr(owner, name, UNKNOWN)
        if isinstance(owner, nn.Module) and name == "device":  # a framework's property
            return next((weight.device for weight in nn.Module.parameters(owner)), UNKNOWN)
        return stored_attribute(owner, name)

    def _item(self, owner: Any, index: Any) -> Any:
        if not is_known(index):
            return UNKNOWN
        if isinstance(owner, Tensor):
            item = self._with_origins(_result_of(operator.getitem, owner, index), Tensor.__getitem__, [owner, index])
            if item is not UNKNOWN:
                self._origins.of(item).index = None if tensors_in(index) else index
            return item
        owner = owner.data if isinstance(owner, UserDict) else owner
        kind = next((kind for kind in (dict, list, tuple) if isinstance(owner, kind)), None)
        if kind is dict:  # `__getitem__` would run a `__missing__`
            return _result_of(dict.get, owner, index, UNKNOWN)
        return _result_of(kind.__getitem__, owner, index) if kind else UNKNOWN

    def _operate(self, sign: ast.AST, *operands: Any) -> Any:
        if type(sign) not in OPERATORS or not all(isinstance(one, _PLAIN) and is_known(one) for one in operands):
            return UNKNOWN
        function, method = OPERATORS[type(sign)]
        return self._with_origins(_result_of(function, *operands), getattr(Tensor, method), operands)

    def _call(self, node: ast.Call) -> Any:
        function, args, kwargs = self.parts_of_call(node)
        given = [*args, *kwargs.values()]
        if any(function is built_in for built_in in _BUILT_INS):
            is_plain = all(isinstance(value, _PLAIN) and is_known(value) for value in given)
            return _result_of(function, *args) if is_plain and not kwargs else UNKNOWN
        if not is_torchs(function) or isinstance(function, type | nn.Module):
            return UNKNOWN
        op = op_of(function)
        if op.in_place:  # it has run, and gave the tensor that it edited
            return next(iter(args), UNKNOWN)
        is_repeatable = op.name in _REPEATABLE or (torch_internals.is_elementwise(op.name) and op.name != "rrelu")
        writes = "out" in kwargs or kwargs.get("inplace") or ("inplace" in op.parameters and len(args) > 1)
        if writes or not is_repeatable or not is_known(given) or any(not keyword.arg for keyword in node.keywords):
            return UNKNOWN
        return self._with_origins(_result_of(function, *args, **kwargs), function, given)

    def _comprehension(self, item: ast.expr, name: str, source: Any) -> Any:
        if type(source) not in (list, tuple, range) or len(source) > _MOST_ITEMS:
            return UNKNOWN
        outer, found = self._names, []
        self._names = dict(outer)
        for self._names[name] in source:
            found.append(self.value(item))
        self._names = outer
        return found

    def _with_origins(self, result: Any, function: Callable[..., Any], given: Any) -> Any:
        sources = tuple(self._origins.of(tensor) for tensor in tensors_in(given))
        for tensor in tensors_in(result):
            if self._origins.find(tensor) is None:
                origin = self._origins.add_result(tensor, op_of(function), sources, self._site)
                origin.grad = tensor.is_floating_point() and any(source.grad for source in sources)
        return result
