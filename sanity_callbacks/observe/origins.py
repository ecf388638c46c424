"""A weak table that says where each tensor of a step came from. It keeps no activation alive."""

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sanity_callbacks.introspect.containers import Leaf, Path
from sanity_callbacks.introspect.sites import Site
from sanity_callbacks.observe.ops import Op

BATCH, PARAMETER, OUTSIDE = (Op(f"<{name}>", name) for name in ("batch", "parameter", "outside"))
UNTRACED = Op("<untraced>", "an earlier call")  # its history was dropped, or never recorded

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
_PICKS = SAME_VALUES | {"getitem", "index_select", "gather", "masked_select", "masked_fill", "narrow", "select"}
_CARRYING = _PICKS | {"pad", "roll", "flip", "repeat", "cat", "stack", "setitem", "copy", "where", "unbind", "chunk"}
# Calls whose first operand gives the values, while any other only lends its shape, dtype or device.
_FIRST_OPERAND_ONLY = frozenset({"to", "type_as", "view_as", "reshape_as", "expand_as"})


_MOST_FIELD_BITS = 2048
_MOST_EDITS = 500
_LONGEST_CHAIN = 1000  # history is dropped after this many calls in a row without a gradient


class Origin:
    """The call that made a tensor, or the way that it entered the step."""

    __slots__ = (
        *("bounds", "chain", "dtype", "fields", "from_model", "grad", "index"),
        *("op", "parents", "place", "shape", "site", "tensor"),
    )

    def __init__(self, tensor: Tensor, op: Op, parents: tuple["Origin", ...], site: Site) -> None:
        self.tensor: Callable[[], Tensor | None] = weakref.ref(tensor)
        self.dtype = tensor.dtype
        try:
            self.shape = tuple(tensor.shape)
        except RuntimeError:  # a nested tensor
            self.shape = ()
        self.place: torch.device | None = tensor.device  # a rehearsal puts the foreseen device here, or None
        self.grad = tensor.requires_grad
        self.index: Any = None  # for `tensor[index]` and similar calls, an index that holds no tensor
        self.bounds: Any = None  # for integers, what their construction says of their range
        from_model, fields, chain = False, 0, 0
        for parent in parents:
            from_model = from_model or parent.from_model
            fields |= parent.fields
            if parent.chain > chain:
                chain = parent.chain
        self.from_model: bool = from_model
        self.fields: int = fields  # one bit for each tensor of the batch that this one depends on
        self.chain: int = 0 if self.grad else chain + 1
        if self.chain > _LONGEST_CHAIN:
            op, parents, self.chain = UNTRACED, (), 0
        self.op, self.parents, self.site = op, parents, site

    def lineage(self, through: frozenset[str]) -> Iterator["Origin"]:
        """This origin, then each one before it, for as long as only calls named in `through` lie between."""
        origin = self
        yield origin
        while origin.parents and origin.op.name in through:
            origin = origin.parents[0]
            yield origin

    def maker(self, through: frozenset[str] = SAME_VALUES | {"getitem"}) -> "Origin":
        """The origin that computed these values: the earliest of `lineage(through)`."""
        *_, earliest = self.lineage(through)
        return earliest


@cache
def _value_operands(name: str) -> int | None:
    """How many of a call's first operands give its result their values. None means all."""
    if name.endswith("_like") or name.startswith("new_"):
        return 0
    return 1 if name in _FIRST_OPERAND_ONLY else None


def _dead_reference() -> None:
    return None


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


class Edit(NamedTuple):
    """A call that has overwritten a tensor that autograd may need."""

    op: Op
    site: Site
    before: Origin
    version: int  # of the tensor, after it
    is_optimizers: bool


class Origins:
    """The origin of each tensor that is alive, by identity."""

    def __init__(self) -> None:
        self._table: dict[int, Origin] = {}
        self.fields: list[Field] = []
        self._field_at: dict[Origin, Field] = {}
        self.is_complete = True  # whether every call so far was recorded
        self.parameters: list[Origin] = []
        self.edits: deque[Edit] = deque(maxlen=_MOST_EDITS)
        self.on_entry: Callable[[Tensor, Origin], None] | None = None

    def __iter__(self) -> Iterator[Origin]:
        return iter(self._table.values())

    def find(self, tensor: Tensor) -> Origin | None:
        origin = self._table.get(id(tensor))
        return origin if origin is not None and origin.tensor() is tensor else None

    def of(self, tensor: Tensor, site: Site = Site()) -> Origin:  # noqa: B008
        """The tensor's origin. An unknown tensor gets a new one, as first seen at `site`."""
        if (origin := self.find(tensor)) is None:
            is_parameter = isinstance(tensor, nn.Parameter)
            op = PARAMETER if is_parameter else OUTSIDE if self.is_complete else UNTRACED
            origin = self._table[id(tensor)] = Origin(tensor, op, (), site)
            origin.from_model = op is not OUTSIDE or tensor.grad_fn is not None
            if is_parameter:
                self.parameters.append(origin)
            if self.on_entry:
                self.on_entry(tensor, origin)
        return origin

    def add_field(self, leaf: Leaf) -> None:
        if self.find(leaf.value) is None:
            origin = self._table[id(leaf.value)] = Origin(leaf.value, BATCH, (), Site())
            # The tensors of a very large batch share two bits, and so never pass for one field.
            origin.fields = 1 << len(self.fields) if len(self.fields) < _MOST_FIELD_BITS else 3 << _MOST_FIELD_BITS
            self._field_at[origin] = Field(leaf.name, leaf.path, tuple(map(type, leaf.parents)), origin)
            self.fields.append(self._field_at[origin])

    def add_result(self, tensor: Tensor, op: Op, operands: tuple[Origin, ...], site: Site) -> Origin:
        origin = self._table[id(tensor)] = Origin(tensor, op, operands[: _value_operands(op.name)], site)
        if origin.op is UNTRACED:  # the entries of freed tensors would keep the dropped history alive
            self._table = {key: known for key, known in self._table.items() if known.tensor() is not None}
        return origin

    def revive(self, origin: Origin, tensor: Tensor) -> None:
        """Attach an origin from an earlier step to the tensor that has the same role in a later one."""
        origin.tensor, origin.bounds = weakref.ref(tensor), None
        origin.shape, origin.dtype, origin.place = tuple(tensor.shape), tensor.dtype, tensor.device
        self._table[id(tensor)] = origin

    def forget(self, tensor: Any) -> None:
        """Drop every weak reference to the tensor, including those of its origins before an in-place edit."""
        if (latest := self.find(tensor)) is not None:
            for origin in list(ancestry([latest], lambda origin: origin.tensor() is tensor)):
                origin.tensor = _dead_reference

    def forget_all(self) -> None:
        for origin in self._table.values():
            if (tensor := origin.tensor()) is not None:
                self.forget(tensor)

    def field_of(self, origin: Origin) -> Field | None:
        """The one tensor of the batch that this one is computed from, with no help from the model."""
        if origin.from_model or origin.fields.bit_count() != 1:
            return self._field_at.get(origin)
        return self.fields[origin.fields.bit_length() - 1]

    def field_behind(self, origin: Origin) -> Field | None:
        """The tensor of the batch whose values this one still holds, even if padded, shifted or copied."""
        while origin.op.name in _CARRYING:
            carried = [parent for parent in origin.parents if parent.fields]
            carried = [parent for parent in carried if parent.dtype is not torch.bool] or carried
            if not carried or (origin.op.name in _PICKS and carried[0] is not origin.parents[0]):
                break
            if origin.op.name in ("cat", "stack") and len({parent.fields for parent in carried}) > 1:
                break
            origin = carried[0]
        return self._field_at.get(origin)
