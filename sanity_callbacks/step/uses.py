"""What a step does with its tensors besides computing: which it reads, rewrites, or asks for the gradient of."""

from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn

from sanity_callbacks.authors import Author, author_of
from sanity_callbacks.introspect.guesses import has_branch_after_call
from sanity_callbacks.introspect.names import Names
from sanity_callbacks.introspect.sites import Site, layer_under_construction
from sanity_callbacks.observe import blind_spots
from sanity_callbacks.observe.calls import Call
from sanity_callbacks.observe.observer import SIZE_READS, Listener
from sanity_callbacks.observe.ops import Op
from sanity_callbacks.observe.origins import PARAMETER, Origin, Origins

# Calls that let Python, or a shape, depend on a tensor's values.
_VALUE_READS = frozenset({
    "bool", "int", "float", "index", "item", "tolist", "numpy", "array", "contains", "equal", "allclose", "is_nonzero",
    "nonzero", "argwhere", "unique", "unique_consecutive", "masked_select", "bincount",
})  # fmt: skip
_NUMBER_READS = frozenset({"int", "index", "item", "tolist", "numpy"})
_GRADIENT_USES = frozenset({"grad", "register_hook", "register_post_accumulate_grad_hook"})
_WANTED = _VALUE_READS | _GRADIENT_USES | {"getitem", "where"}
_ALL_FIELDS = -1


class TensorUses(Listener):
    """The uses seen so far in one step."""

    def __init__(self) -> None:
        self.has_read_model_output = False  # into Python or NumPy
        self.has_read_batch_numbers = False  # such as a length, by which the user's code may then slice
        self.gradients_asked_for: set[Origin] = set()  # tensors whose gradient the step reads, or hooks into
        self.layers_built: dict[int, Site] = {}  # those whose weights were initialised in the step, by id
        self.size_readers: dict[CodeType, None] = {}  # the functions that have asked a tensor for its size
        self.branched_on = 0  # the bits of the batch's tensors that may have decided a branch in the user's code
        self._changed_fields = 0
        self._origins = Origins()

    @property
    def changed_fields(self) -> int:
        """The bits of the batch's tensors that the step has rewritten, or may have branched on."""
        return self._changed_fields if self._origins.is_complete else _ALL_FIELDS

    @property
    def asks_for_other_gradients(self) -> bool:
        """Whether the step asks for the gradient of a non-parameter, which it may pass on or apply by hand."""
        return any(origin.op is not PARAMETER for origin in self.gradients_asked_for)

    def attached(self, origins: Origins, names: Names) -> None:
        self._origins = origins

    def wants(self, op: Op) -> bool:
        is_wanted = op.in_place or "inplace" in op.parameters or (op.name in _WANTED and not op.is_slice)
        return is_wanted and (self._origins.is_complete or op.name in _GRADIENT_USES)

    def after(self, call: Call) -> None:
        if call.name in _GRADIENT_USES and not call.is_part_of_module_move:
            self.gradients_asked_for.update(call.sources)
        if _reads_values(call) and not call.site.is_within("torchmetrics"):
            self._note_read(call)
        for tensor in call.written:
            self._note_change(call.sources[:1])
            is_new = isinstance(tensor, nn.Parameter) and call.sources[0].site is call.site
            if is_new and (layer := layer_under_construction(call.frame)) is not None:
                self.layers_built.setdefault(id(layer), call.site.in_layer(layer))

    def metadata_read(self, op: Op, args: tuple[Any, ...], result: Any, caller: FrameType, /) -> None:
        if op.name in SIZE_READS and author_of(caller) <= Author.LIBRARY:
            self.size_readers[caller.f_code] = None

    def made_unobserved(self, kind: str, sources: tuple[Origin, ...], made: list[Origin]) -> None:
        if kind != blind_spots.ATTENTION:
            self._note_change(sources)

    def _note_read(self, call: Call) -> None:
        self.has_read_model_output |= any(source.from_model for source in call.sources)
        self._note_change(call.sources)
        if call.site.library_frame is None and call.name in _NUMBER_READS:
            self.has_read_batch_numbers |= any(source.fields and not source.from_model for source in call.sources)
        if call.site.library_frame is None and _may_decide_a_branch(call):
            self.branched_on |= call.sources[0].fields
        is_users_branch = call.name == "bool" and call.site.library_frame is None
        field = self._origins.field_of(call.sources[0]) if is_users_branch else None
        if field and len(field.origin.shape) == 1 and not field.origin.dtype.is_floating_point:
            self._changed_fields = _ALL_FIELDS  # a flag such as `has_label` may decide which rows reach the loss

    def _note_change(self, origins: Iterable[Origin]) -> None:
        for origin in origins:
            if not origin.from_model:
                self._changed_fields |= origin.fields


def _may_decide_a_branch(call: Call) -> bool:
    return call.name == "bool" or (call.name in ("item", "float", "int") and has_branch_after_call(call.frame))


def _reads_values(call: Call) -> bool:
    if call.name == "getitem":
        return any(index.dtype is torch.bool for index in call.sources[1:])
    if call.name in ("bool", "int", "float"):  # `bool(y)` reads, and `y.bool()` casts
        return not isinstance(call.result, Tensor)
    return call.name in _VALUE_READS or (call.name == "where" and len(call.args) == 1 and not call.kwargs)
