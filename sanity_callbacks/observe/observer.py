"""The torch function mode. It records origins, hands calls to its listeners, and changes no result."""

import os
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice, takewhile
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from sanity_callbacks.authors import Author, author_of, module_of
from sanity_callbacks.introspect import torch_internals
from sanity_callbacks.introspect.compiler_internals import never_compiled
from sanity_callbacks.introspect.containers import leaves
from sanity_callbacks.introspect.names import Names
from sanity_callbacks.introspect.patches import Patches
from sanity_callbacks.introspect.sites import FrameKey, Site, locate, outward, running_frames
from sanity_callbacks.introspect.weak import WeakList
from sanity_callbacks.observe import blind_spots
from sanity_callbacks.observe.calls import Call, tensors_in
from sanity_callbacks.observe.ops import Op, op_of
from sanity_callbacks.observe.origins import OUTSIDE, PARAMETER, SAME_VALUES, Edit, Origin, Origins
from sanity_callbacks.report import is_a_finding

__tracebackhide__ = is_a_finding

MOST_CALLS = 16_000  # how many calls of one step are recorded in full

DEVICE_READS = frozenset({"device", "is_cuda", "is_cpu", "is_mps", "get_device"})
SIZE_READS = frozenset({"shape", "size", "len", "numel", "nelement"})
_METADATA = DEVICE_READS | SIZE_READS | {
    "dim", "ndim", "ndimension", "hash", "dtype", "layout", "stride", "requires_grad", "grad_fn", "is_leaf",
    "is_nested", "is_sparse", "is_meta", "is_floating_point", "is_complex", "is_contiguous", "data_ptr", "element_size",
    "storage_offset", "untyped_storage", "_version", "_set_grad_enabled", "_record_function_enter_new",
    "_record_function_exit",
}  # fmt: skip
EDITS_NO_VALUE = SAME_VALUES | {"requires_grad", "set_requires_grad", "set_grad"}
_DISPATCHERS, _MOST_DISPATCH_FRAMES = frozenset({"__torch_function__", "handle_torch_function"}), 24
_NUMBERS = (int, type(None), type(Ellipsis))
_SLICE = replace(op_of(Tensor.__getitem__), is_slice=True)


class Listener:
    """Receives an observer's events. Each method is optional."""

    def attached(self, origins: Origins, names: Names) -> None:
        pass

    def detached(self) -> None:
        pass

    def wants(self, op: Op) -> bool:
        """Whether to receive this op's calls. Asked once, and again when a step grows too long to record."""
        return False

    def before(self, call: Call) -> None:
        pass

    def ran(self, call: Call) -> None:
        """Called when the call has run, before its result is recorded."""

    def after(self, call: Call) -> None:
        pass

    def metadata_read(self, op: Op, args: tuple[Any, ...], result: Any, caller: FrameType, /) -> None:
        pass

    def made_unobserved(self, kind: str, sources: tuple[Origin, ...], made: list[Origin]) -> None:
        pass

    def release(self, tensor: Any) -> None:
        """Drop any weak reference to the tensor."""


class Observer(TorchFunctionMode):
    """Sees each torch call of its thread while it is attached. `contain` gets any error of its own."""

    def __init__(self, names: Names, contain: Callable[[str, Exception], None], eager: bool = False) -> None:
        super().__init__()
        self.names, self.origins = names, Origins()
        self.modules = WeakList(module for _, module in names.registered_modules())
        # Keeps layers that no model holds, such as a loss that is built inline, alive until a finding can name them.
        self.loose_layers: dict[int, object] = {}
        self.seen: defaultdict[str, int] = defaultdict(int)
        self.unseen: dict[str, None] = {}  # the kinds of code that ran unobserved, in order
        self.outer_frames: set[FrameKey] = set()  # the frames that were running before the step
        self.patches = Patches()
        self._contain, self._eager = contain, eager
        self._listeners: Sequence[Listener] = ()
        self._listeners_by_op: dict[Op, list[Listener]] = {}
        self._skipped_ops: set[Op] = set()  # in a very long step, the ops that no listener wants
        self._calls = 0
        self.is_on_the_stack = False  # stays true while torch pops it to handle a call
        self._exit: ExitStack | None = None

    def attach(self, listeners: Sequence[Listener]) -> None:
        self._listeners, self.outer_frames = listeners, running_frames()
        self._exit = stack = ExitStack()
        for listener in listeners:
            stack.callback(listener.detached)
            listener.attached(self.origins, self.names)
        if self._eager:
            stack.enter_context(blind_spots.running_eagerly())
        stack.enter_context(self.patches)
        self.patches.add(weakref, "getweakrefs", self._release_first)
        self._avoid(blind_spots.in_torch())
        self.avoid_compiled([*self.modules])
        stack.callback(self._leave, torch_internals.compiled_graph_count())
        _attached.observers = [*_attached.observers, self]
        _restack()

    def detach(self) -> None:
        stack, self._exit = self._exit, None
        if stack:
            stack.close()
        self._listeners, self._listeners_by_op, self._skipped_ops = (), {}, set()

    def avoid_compiled(self, modules: list[nn.Module]) -> None:
        if not self._eager:
            self._avoid(blind_spots.compiled_in(modules))

    def _avoid(self, spots: list[blind_spots.BlindSpot]) -> None:
        for owner, name, kind in spots:
            self.patches.add(owner, name, partial(_run_unobserved, kind))

    def _release_first(self, getweakrefs: Callable[[Any], Any], value: Any) -> Any:
        """Drop our weak references before `getweakrefs` runs. `torch.utils.swap_tensors` refuses a tensor with any."""
        self.origins.forget(value)
        for listener in self._listeners:
            listener.release(value)
        return getweakrefs(value)

    def _leave(self, graphs_before: int) -> None:
        _attached.observers = [observer for observer in _attached.observers if observer is not self]
        _restack()
        if torch_internals.compiled_graph_count() != graphs_before:
            self.unseen[blind_spots.COMPILED] = None

    @never_compiled
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_compiling() or self._exit is None:
            return func(*args, **kwargs)
        op = op_of(func)
        # If the call fails and the error escapes the step, this is read back from this frame of the traceback.
        call: Call | None
        if op in self._skipped_ops:
            try:
                return func(*args, **kwargs)
            except Exception:
                call = _failed(Call(op, args, kwargs, locate(sys._getframe(1)), sys._getframe(1), func))
                raise
        caller = sys._getframe(1)
        if caller.f_code.co_name in _DISPATCHERS:
            caller = _past_other_modes(caller)
        is_metadata = op.name in _METADATA and not op.in_place
        is_update = not torch.is_grad_enabled() and _is_in_optimizer(caller)
        if op.label == ".grad" and not op.in_place and (is_update or author_of(caller) is Author.PLUMBING):
            gradient = func(*args)
            if gradient is None or is_update or _is_in_optimizer(caller):  # `zero_grad` and `step` read every `.grad`
                return gradient
        if op.name == "getitem" and _is_slice(args[1]):
            op = _SLICE
        listeners = None if is_metadata or is_update else self._listeners_for(op)
        call = None if listeners is None else Call(op, args, kwargs, locate(caller), caller, func)
        if call and listeners:
            for listener in listeners:
                listener.before(call)
        try:
            result = func(*args, **kwargs)
        except Exception:
            call = _failed(call or Call(op, args, kwargs, locate(caller), caller, func))
            raise
        if is_metadata and not is_update:
            for listener in self._listeners:
                listener.metadata_read(op, args, result, caller)
        elif is_update and op.in_place:
            self._note_update(op, args, caller)
        if call is None or listeners is None or op.name == "backward":  # which makes nothing
            return result
        call.result = result
        with torch_internals.unobserved():
            try:
                self._record(call, listeners)
            except Exception as error:
                self._contain(f"the origin of {op.label}", error)
        return call.result

    def _listeners_for(self, op: Op) -> list[Listener] | None:
        """The listeners that want this op, or None to skip it: a very long step records only edits and wanted ops."""
        self.seen[op.name] += 1
        self._calls += 1
        if self._calls == MOST_CALLS + 1:
            self.origins.is_complete = False
            self._listeners_by_op.clear()
        if (listeners := self._listeners_by_op.get(op)) is None:
            listeners = self._listeners_by_op[op] = [listener for listener in self._listeners if listener.wants(op)]
        if listeners or op.in_place or self._calls <= MOST_CALLS:
            return listeners
        self._skipped_ops.add(op)
        return None

    def _record(self, call: Call, listeners: list[Listener]) -> None:
        op, site, origins = call.op, call.site, self.origins
        if id(site.layer_ref) not in self.loose_layers:
            self.loose_layers[id(site.layer_ref)] = site.layer_ref, None if site.layer in self.modules else site.layer
        operands = tensors_in((*call.args, *call.kwargs.values()) if call.kwargs else call.args)
        call.sources = sources = tuple([origins.of(tensor, site) for tensor in operands])
        for listener in listeners:
            listener.ran(call)
        if (op.in_place or call.kwargs) and call.written:
            call.made = self._record_edits(call)
        else:
            call.made = made = []
            for at, tensor in enumerate(tensors_in(call.result)):
                known = origins.find(tensor)
                if known is None or not (known in sources or op.name == "grad"):
                    parents = sources[at : at + 1] if op.name == "broadcast_tensors" else sources
                    made.append(origins.add_result(tensor, op, parents, site))
            if op.is_slice and made:
                made[0].index = call.args[1]
        for listener in listeners:
            listener.after(call)

    def _record_edits(self, call: Call) -> list[Origin]:
        made = []
        for tensor in call.written:
            self._note_edit(call, tensor)
            if isinstance(tensor, nn.Parameter):  # it stays the same parameter
                continue
            made.append(self.origins.add_result(tensor, call.op, call.sources, call.site))
            base = None if call.name in EDITS_NO_VALUE else torch_internals.base_of(tensor)
            if base is not None and (before := self.origins.find(base)) and before.op is not PARAMETER:
                op = replace(call.op, name="setitem")
                whole = self.origins.add_result(base, op, (before, made[-1]), call.site)
                whole.place = before.place
        return made

    def _note_edit(self, call: Call, tensor: Tensor) -> None:
        before = self.origins.of(tensor)
        is_needed_later = before.grad or torch.is_grad_enabled() or before.op is OUTSIDE
        if is_needed_later and call.name not in EDITS_NO_VALUE:
            version = torch_internals.version_of(tensor)
            self.origins.edits.append(Edit(call.op, call.site, before, version, _is_in_optimizer(call.frame)))

    def _note_update(self, op: Op, args: tuple[Any, ...], caller: FrameType) -> None:
        """Record an optimizer's in-place edit of a parameter. Its many other calls concern only its own state."""
        edited = next(iter(tensors_in(args[:1])), None)
        if not isinstance(edited, nn.Parameter) or op.name in EDITS_NO_VALUE:
            return
        with torch_internals.unobserved():
            try:
                site, version = locate(caller), torch_internals.version_of(edited)
                self.origins.edits.append(Edit(op, site, self.origins.of(edited, site), version, is_optimizers=True))
            except Exception as error:
                self._contain("an optimizer's step", error)

    def note_unobserved(self, kind: str, arguments: Any, result: Any, site: Site) -> None:
        """Link the results of code that ran unobserved to its arguments."""
        if kind != blind_spots.ATTENTION:
            self.unseen[kind] = None
        try:
            with torch_internals.unobserved():
                given = [leaf.value for leaf in leaves(arguments, "") if isinstance(leaf.value, Tensor)]
                sources = tuple(self.origins.of(tensor, site) for tensor in given)
                made = []
                for leaf in leaves(result, "", kinds=(Tensor,)):
                    if self.origins.find(leaf.value) is None:
                        made.append(self.origins.add_result(leaf.value, Op(kind, f"{kind} code"), sources, site))
                        made[-1].from_model = True
                for listener in self._listeners:
                    listener.made_unobserved(kind, sources, made)
        except Exception as error:
            self._contain(f"the origin of {kind} code's results", error)


def _past_other_modes(frame: FrameType) -> FrameType:
    """The frame that the observer would have had for its caller, had the modes above it not passed the call on."""
    caller = frame
    for outer in islice(outward(frame), _MOST_DISPATCH_FRAMES):
        if outer.f_code.co_name == "__torch_function__":
            caller = outer.f_back or outer
        elif author_of(outer) is not Author.PLUMBING:
            break
    return caller


def _failed(call: Call) -> Call:
    call.autocast = call.is_under_autocast()  # it will be off by the time that the error is explained
    return call


def _is_in_optimizer(frame: FrameType | None) -> bool:
    module = module_of(frame) if frame else ""
    return module.startswith("torch.optim.") and module != "torch.optim.swa_utils"  # which runs the model


def _is_slice(index: Any) -> bool:
    for part in index if isinstance(index, tuple) else (index,):
        for number in (part.start, part.stop, part.step) if isinstance(part, slice) else (part,):
            if not isinstance(number, _NUMBERS):
                return False
    return True


class _Attached(threading.local):
    """The observers of a thread, oldest first, and those among them that are switched off."""

    observers: Sequence[Observer] = ()
    switched_off: Sequence[Observer] = ()


_attached = _Attached()


def _restack() -> None:
    """Put this thread's observers beneath the user's modes, where no `with` block of the user's can pop one.

    A mode is off the stack while it handles a call, and torch then puts it back. So it is left to torch.
    """
    stack = torch_internals.mode_stack()
    active = [observer for observer in _attached.observers if observer not in _attached.switched_off]
    ours = [observer for observer in active if observer in stack or not observer.is_on_the_stack]
    theirs = [mode for mode in stack if not isinstance(mode, Observer)]
    at = len([*takewhile(torch_internals.is_default_device, theirs)])  # torch insists that this one comes first
    torch_internals.set_mode_stack([*theirs[:at], *ours, *theirs[at:]])
    for observer in _attached.observers:
        observer.is_on_the_stack = observer in active


def is_inside_an_observed_call() -> bool:
    """Whether a torch call that an observer has passed on, such as a backward pass, is running the user's code."""
    return any(observer.is_on_the_stack for observer in _attached.observers) and not _observers()


@contextmanager
def switched_off() -> Iterator[list[Observer]]:
    """Run a block as if this thread had no observer. One that is detached meanwhile stays so."""
    earlier, observers = _attached.switched_off, _observers()
    try:
        _attached.switched_off = [*earlier, *observers]
        _restack()
        for observer in observers:
            observer.patches.lift()
        yield observers
    finally:
        for observer in observers:
            observer.patches.restore()
        _attached.switched_off = earlier
        _restack()


def _run_unobserved(kind: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not _observers() or (kind == blind_spots.ATTENTION and not blind_spots.takes_fused_path(args[0])):
        return function(*args, **kwargs)
    with switched_off() as observers:
        result = function(*args, **kwargs)
    for observer in (observer for observer in observers if observer in _attached.observers):
        observer.note_unobserved(kind, (args, kwargs), result, locate(sys._getframe()))
    return result


def _observers() -> list[Observer]:
    return [mode for mode in torch_internals.mode_stack() if isinstance(mode, Observer)]


def _leave_forked_child() -> None:
    """Stop observing in a forked child. A loader's workers would otherwise record for as long as they live."""
    for observer in _observers():
        observer._exit = None


OBSERVE_CODE = Observer.__torch_function__.__code__
BLIND_SPOT_CODE = _run_unobserved.__code__
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_forked_child)
