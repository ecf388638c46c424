"""The torch function mode. It records origins, hands calls to a listener, and changes no result."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sanity_callbacks import torch_internals
from sanity_callbacks.containers import leaves
from sanity_callbacks.observe import detours
from sanity_callbacks.observe.calls import Call, Op, op_of, tensors_in
from sanity_callbacks.observe.names import Names
from sanity_callbacks.observe.origins import Origin, Origins
from sanity_callbacks.observe.rehearsal import DEVICE_READS, Rehearsal
from sanity_callbacks.observe.sites import Author, Site, author_of, layer_under_construction, locate, outward

_METADATA = DEVICE_READS | {
    "shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "len", "hash", "dtype", "layout", "stride",
    "requires_grad", "grad_fn", "is_leaf", "is_nested", "is_sparse", "is_meta", "is_floating_point", "is_complex",
    "is_contiguous", "data_ptr", "element_size", "storage_offset", "untyped_storage", "_version", "_set_grad_enabled",
    "_record_function_enter_new", "_record_function_exit",
}  # fmt: skip
# Calls that let Python, or a shape, depend on a tensor's values.
_VALUE_READS = frozenset({
    "bool", "int", "float", "index", "item", "tolist", "numpy", "array", "contains", "equal", "allclose", "is_nonzero",
    "nonzero", "argwhere", "unique", "unique_consecutive", "masked_select", "bincount",
})  # fmt: skip
_GRADIENT_USES = frozenset({"grad", "register_hook", "register_post_accumulate_grad_hook"})
_PLAIN_INDEX = (slice, int, type(None), type(Ellipsis))


class Listener(Protocol):
    def wants(self, op: Op) -> bool: ...
    def before(self, call: Call) -> None: ...
    def after(self, call: Call) -> None: ...


class Observer(TorchFunctionMode):
    def __init__(
        self, names: Names, contain: Callable[[str, Exception], None], rehearsal: Rehearsal | None, eager: bool
    ) -> None:
        super().__init__()
        self.names, self.contain, self.rehearsal, self.eager = names, contain, rehearsal, eager
        self._listener: Listener | None = None
        self.origins = Origins()
        self.modules = [module for _, module in names.registered_modules()]
        self.detours = detours.find(self.modules, around_compiled=not eager)
        self.seen: Counter[str] = Counter()
        self.unseen: dict[str, None] = {}  # the kinds of code that ran out of sight, in order
        self.read: set[Origin] = set()  # tensors whose values Python has had
        self.built: dict[int, Site] = {}  # layers whose weights were initialised in the step, by id
        self.tended: set[Origin] = set()  # tensors whose gradient the step asks for, or hooks into
        self.unsettled_fields = 0  # tensors of the batch that the step has rewritten, or may have branched on
        self._exit: ExitStack | None = None

    def attach(self, listener: Listener | None) -> None:
        self._listener = listener
        with ExitStack() as stack:
            if self.rehearsal:
                self.rehearsal.begin(self.origins, self.names)
                stack.callback(self.rehearsal.end)
            if self.eager:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.callback(detours.uninstall, self.detours)
            detours.install(self.detours, _take_detour)
            stack.callback(self._leave, torch_internals.compiled_graph_count())
            torch_internals.set_mode_stack([*torch_internals.mode_stack(), self])
            self._exit = stack.pop_all()

    def detach(self) -> None:
        stack, self._exit, self._listener = self._exit, None, None
        if stack:
            stack.close()

    def _leave(self, graphs_before: int) -> None:
        torch_internals.set_mode_stack([mode for mode in torch_internals.mode_stack() if mode is not self])
        if torch_internals.compiled_graph_count() != graphs_before:
            self.unseen[detours.COMPILED] = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or self._exit is None:
            return func(*args, **kwargs)
        op = op_of(func)
        if op.name in _METADATA and not op.in_place:
            result = func(*args, **kwargs)
            if self.rehearsal and op.name in DEVICE_READS and args and isinstance(args[0], Tensor):
                self.rehearsal.note_device_read(args[0], result, sys._getframe(1))
            return result
        caller = sys._getframe(1)
        if op.label == ".grad" and not op.in_place and author_of(caller) is Author.PLUMBING and func(*args) is None:
            return None  # `zero_grad` asks every parameter
        return self.observe(op, func, args, kwargs, caller)

    def observe(
        self, op: Op, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType
    ) -> Any:
        # If the call fails and the error escapes the step, `call` is read back from this frame of the traceback.
        call = Call(op, args, kwargs, locate(outward(frame)), frame, func)
        self.seen[op.name] += 1
        listener = self._listener if self._listener and self._listener.wants(op) else None
        if listener:
            listener.before(call)
        try:
            call.result = func(*args, **kwargs)
        except Exception:
            call.autocast = call.is_under_autocast()  # it will be off by the time that the error is explained
            raise
        if op.name == "backward":  # it makes nothing
            return call.result
        try:
            with torch_internals.unobserved():
                self._record(call)
        except Exception as error:
            self.contain(f"the origin of {op.label}", error)
        if listener:
            listener.after(call)
        return call.result

    def _record(self, call: Call) -> None:
        op, site, origins = call.op, call.site, self.origins
        operands = tensors_in(call.args) + tensors_in([*call.kwargs.values()])
        is_new = op.in_place and bool(operands) and origins.find(operands[0]) is None
        parents = tuple([origins.of(tensor, site) for tensor in operands])
        if op.name in _GRADIENT_USES and not call.is_part_of_module_move:
            self.tended.update(parents)
        if _reads_values(call, operands) and not site.is_within("torchmetrics"):
            self.read.update(parents)
            self._unsettle(parents)
            if op.name == "bool" and site.issuer is None and self._depends_on_flags(parents[0]):
                self.unsettled_fields = -1  # a flag such as `has_label` may decide which rows reach the loss
        if self.rehearsal:
            self.rehearsal.prepare(call)
        written = _written(call, operands)
        made = []
        is_pairwise = op.name == "broadcast_tensors"
        for at, tensor in enumerate(written or tensors_in(call.result)):
            if written:
                self._unsettle([origins.of(tensor)])
                if isinstance(tensor, nn.Parameter):  # it stays the same parameter
                    if is_new and (layer := layer_under_construction(call.frame)) is not None:
                        self.built.setdefault(id(layer), site._replace(layer=layer))
                    continue
            elif (known := origins.find(tensor)) and (known in parents or op.name == "grad"):
                continue
            made.append(origins.add_result(tensor, op, parents[at : at + 1] if is_pairwise else parents, site))
        if op.name == "getitem" and made and _is_plain_index(call.args[1]):
            made[0].index = call.args[1]
        if self.rehearsal:
            self.rehearsal.place(call, made)

    def _unsettle(self, origins: Iterable[Origin]) -> None:
        for origin in origins:
            if not origin.from_model:
                self.unsettled_fields |= origin.fields

    def _depends_on_flags(self, origin: Origin) -> bool:
        field = self.origins.field_of(origin)
        return field is not None and len(field.origin.shape) == 1 and not field.origin.dtype.is_floating_point

    def note_unseen(self, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, site: Site) -> None:
        """Link the results of code that ran out of sight to its arguments."""
        if reason != detours.ATTENTION:
            self.unseen[reason] = None
        try:
            with torch_internals.unobserved():
                given = leaves((args, kwargs), "", kinds=(Tensor, nn.Module))
                parents = tuple(self.origins.of(leaf.value, site) for leaf in given if isinstance(leaf.value, Tensor))
                for leaf in leaves(result, "", kinds=(Tensor,)):
                    if self.origins.find(leaf.value) is None:
                        origin = self.origins.add_result(leaf.value, Op(reason, f"{reason} code"), parents, site)
                        origin.from_model = True
                        if self.rehearsal:
                            origin.place = None
                if reason != detours.ATTENTION:
                    self._unsettle(parents)
        except Exception as error:
            self.contain(f"the origin of {reason} code's results", error)


def _reads_values(call: Call, operands: list[Tensor]) -> bool:
    name = call.op.name
    if name == "getitem":
        return any(index.dtype is torch.bool for index in operands[1:])
    if name in ("bool", "int", "float"):  # `bool(y)` reads, and `y.bool()` casts
        return not isinstance(call.result, Tensor)
    return name in _VALUE_READS or (name == "where" and len(call.args) == 1 and not call.kwargs)


def _written(call: Call, operands: list[Tensor]) -> list[Tensor]:
    if call.op.in_place or call.kwargs.get("inplace"):
        return operands[:1]
    return tensors_in(call.kwargs.get("out")) if call.kwargs else []


def _is_plain_index(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    bounds = (bound for part in parts if isinstance(part, slice) for bound in (part.start, part.stop, part.step))
    return all(isinstance(part, _PLAIN_INDEX) for part in (*parts, *bounds))


@contextmanager
def _stepped_aside(observers: list[Observer]) -> Iterator[None]:
    modes = torch_internals.mode_stack()
    try:
        torch_internals.set_mode_stack([mode for mode in modes if not isinstance(mode, Observer)])
        for observer in observers:
            detours.uninstall(observer.detours)
        yield
    finally:
        for observer in observers:
            detours.install(observer.detours, _take_detour)
        torch_internals.set_mode_stack(modes)


def _take_detour(
    detour: detours.Detour, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    observers = _observers()
    if not observers or (detour.reason == detours.ATTENTION and not detours.takes_fused_path(args[0])):
        return function(*args, **kwargs)
    with _stepped_aside(observers):
        result = function(*args, **kwargs)
    site = locate(outward(sys._getframe()))
    for observer in observers:
        observer.note_unseen(detour.reason, args, kwargs, result, site)
    return result


def _observers() -> list[Observer]:
    return [mode for mode in torch_internals.mode_stack() if isinstance(mode, Observer)]


def _leave_forked_child() -> None:
    """A loader's workers may be forked while we watch, and would go on recording for as long as they live."""
    for observer in _observers():
        observer._exit = None


OBSERVE_CODE = Observer.observe.__code__
DETOUR_CODE = _take_detour.__code__
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_forked_child)
