"""A weak table that says where each tensor of a step came from. It keeps no activation alive."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from sanity_callbacks.containers import Leaf, Path
from sanity_callbacks.observe.calls import Op
from sanity_callbacks.observe.sites import Site

BATCH, PARAMETER, OUTSIDE = (Op(f"<{name}>", name) for name in ("batch", "parameter", "outside"))

MOVES = frozenset({"to", "cpu", "cuda", "type", "type_as", "as_tensor", "pin_memory"})
CASTS = frozenset({"long", "int", "short", "byte", "char", "bool", "float", "double", "half", "bfloat16"})
COPIES = frozenset({"contiguous", "clone", "detach", "data"})
REORDERINGS = frozenset({"permute", "transpose", "t", "T", "mT", "movedim", "moveaxis", "swapaxes"})
RESHAPES = frozenset({
    "view", "view_as", "reshape", "reshape_as", "flatten", "ravel", "unflatten", "squeeze", "unsqueeze",
    "expand", "expand_as", "broadcast_tensors",
})  # fmt: skip
# Calls after which the tensor still holds the same numbers.
SAME_VALUES = MOVES | CASTS | COPIES | REORDERINGS | RESHAPES
# Calls whose first operand gives the values, while any other only lends its shape, dtype or device.
_FIRST_OPERAND_ONLY = frozenset({"to", "type_as", "view_as", "reshape_as", "expand_as"})


class Origin:
    """The call that made a tensor, or the way that it entered the step."""

    __slots__ = ("dtype", "fields", "from_model", "grad", "index", "op", "parents", "place", "shape", "site", "tensor")

    def __init__(self, tensor: Tensor, op: Op, parents: tuple["Origin", ...], site: Site) -> None:
        self.op, self.parents, self.site = op, parents, site
        # torch.utils.swap_tensors refuses a weakly referenced parameter, and parameters outlive the step anyway.
        self.tensor: Callable[[], Tensor | None] = (
            (lambda: tensor) if isinstance(tensor, nn.Parameter) else weakref.ref(tensor)
        )
        self.dtype = tensor.dtype
        self.shape = () if tensor.is_nested or is_lazy(tensor) else tuple(tensor.shape)
        self.place: torch.device | None = tensor.device  # a rehearsal puts the foreseen device here, or None
        self.grad = tensor.requires_grad
        self.index: Any = None  # for `tensor[index]`, an index that holds no tensor
        self.from_model = False
        self.fields = 0  # one bit for each tensor of the batch that this one depends on
        for parent in parents:
            self.from_model |= parent.from_model
            self.fields |= parent.fields

    def lineage(self, through: frozenset[str]) -> Iterator["Origin"]:
        """This origin, then each one before it, for as long as only calls named in `through` lie between."""
        origin = self
        yield origin
        while origin.parents and origin.op.name in through:
            origin = origin.parents[0]
            yield origin

    def maker(self, through: frozenset[str] = SAME_VALUES | {"getitem"}) -> "Origin":
        """The call that computed the numbers."""
        *_, earliest = self.lineage(through)
        return earliest


def ancestry(last: Iterable[Origin], follow: Callable[[Origin], bool] = lambda _: True) -> Iterator[Origin]:
    """The given origins and all that they depend on, as far as `follow` admits them."""
    pending = [origin for origin in last if follow(origin)]
    seen = set(pending)
    while pending:
        origin = pending.pop()
        yield origin
        for parent in origin.parents:
            if parent not in seen:
                seen.add(parent)
                if follow(parent):
                    pending.append(parent)


class Field(NamedTuple):
    """A tensor of the batch."""

    name: str
    path: Path
    holders: tuple[type, ...]
    origin: Origin


class Origins:
    def __init__(self) -> None:
        self._table: dict[int, Origin] = {}
        self.fields: list[Field] = []
        self.parameters: list[Origin] = []
        self.on_entry: Callable[[Tensor, Origin], None] | None = None

    def __iter__(self) -> Iterator[Origin]:
        return iter(self._table.values())

    def find(self, tensor: Tensor) -> Origin | None:
        origin = self._table.get(id(tensor))
        return origin if origin is not None and origin.tensor() is tensor else None

    def of(self, tensor: Tensor, site: Site = Site()) -> Origin:  # noqa: B008
        """`site` is where the tensor is first seen, should it be new."""
        if (origin := self.find(tensor)) is None:
            is_parameter = isinstance(tensor, nn.Parameter)
            origin = self._table[id(tensor)] = Origin(tensor, PARAMETER if is_parameter else OUTSIDE, (), site)
            origin.from_model = is_parameter or tensor.grad_fn is not None
            if is_parameter:
                self.parameters.append(origin)
            if self.on_entry:
                self.on_entry(tensor, origin)
        return origin

    def add_field(self, leaf: Leaf) -> None:
        if self.find(leaf.value) is None:
            origin = self._table[id(leaf.value)] = Origin(leaf.value, BATCH, (), Site())
            origin.fields = 1 << len(self.fields)
            self.fields.append(Field(leaf.name, leaf.path, tuple(map(type, leaf.parents)), origin))

    def add_result(self, tensor: Tensor, op: Op, operands: tuple[Origin, ...], site: Site) -> Origin:
        if op.name in _FIRST_OPERAND_ONLY:
            operands = operands[:1]
        elif op.name.endswith("_like") or op.name.startswith("new_"):
            operands = ()
        origin = self._table[id(tensor)] = Origin(tensor, op, operands, site)
        return origin

    def field_of(self, origin: Origin) -> Field | None:
        """The one tensor of the batch that this one is computed from, with no help from the model."""
        if origin.from_model or origin.fields.bit_count() != 1:
            return None
        return self.fields[origin.fields.bit_length() - 1]
