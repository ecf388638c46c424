"""Works out, in a run on the CPU, where each tensor would be in a run on a GPU.

The foreseen device goes into `Origin.place`, where the ordinary device rules read it. None stands for "either".
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import is_dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from sanity_callbacks.authors import Author, author_of, is_frameworks
from sanity_callbacks.introspect import torch_internals
from sanity_callbacks.introspect.names import HeldAs, Holder, Names
from sanity_callbacks.introspect.weak import WeakList
from sanity_callbacks.observe.calls import Call, tensors_in
from sanity_callbacks.observe.observer import DEVICE_READS, Observer
from sanity_callbacks.observe.ops import Op
from sanity_callbacks.observe.origins import MOVES, Origin, Origins
from sanity_callbacks.ops import placement
from sanity_callbacks.step.adapter import Adapter, Transfer
from sanity_callbacks.step.findings import HeldFindings
from sanity_callbacks.step.followers import Follower
from sanity_callbacks.step.registry import Codes, adding_check
from sanity_callbacks.step.reporter import Reporter
from sanity_callbacks.step.view import Step

Place = torch.device | None
HOST, GPU = torch.device("cpu"), torch.device("cuda")

_FACTORIES = frozenset({
    "zeros", "ones", "empty", "full", "eye", "arange", "linspace", "logspace", "rand", "randn", "randint", "randperm",
    "tensor", "as_tensor", "asarray",
})  # fmt: skip
_MIXED_RESULTS = frozenset({
    "broadcast_tensors", "atleast_1d", "atleast_2d", "atleast_3d", "_pack_padded_sequence", "_pad_packed_sequence",
})  # fmt: skip
_STAYS = object()
_REHEARSED = "rehearsed"  # the moment after a call
# A model that has run before may have had its plain tensors moved in that run.
_run_before: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _place_in_batch(holders: tuple[type, ...], transfer: Transfer) -> Place:
    """The device that a batch tensor would be on, inside containers of these types."""
    if transfer is not Transfer.DONE:
        return HOST if transfer is Transfer.TO_COME else None
    for holder in holders:
        if hasattr(holder, "to"):
            return None
        if not (issubclass(holder, Mapping | Sequence) or is_dataclass(holder)):
            return HOST
    return GPU


def on_rehearsal(*, codes: Codes) -> Callable[[Any], Any]:
    """Register `check(step, call, rehearsal)` for each call that has succeeded in a rehearsal."""
    return adding_check(_REHEARSED, codes)


class Rehearsal(Follower):
    """Follows each tensor's foreseen device through the steps of one run, and through the hooks before training."""

    def __init__(self, reporter: Reporter, adapter: Adapter) -> None:
        self._reporter, self._run_devices = reporter, adapter.run_devices
        self._placed_elsewhere = WeakList(adapter.other_models())
        self._roots: Mapping[str, Any] = {}
        self._step: Step | None = None
        self._hook_observer: Observer | None = None
        self._origins = Origins()
        self._known_places: dict[int, tuple[Callable[[], Tensor | None], Place]] = {}
        self._devices: dict[int, tuple[Any, Origin]] = {}
        self._tested: dict[Origin, set[int]] = {}
        self._storages: weakref.WeakKeyDictionary[Any, Place] = weakref.WeakKeyDictionary()
        self._is_first_attach = True
        self._saw_transform = False
        self._graphs_at_start = torch_internals.compiled_graph_count()
        self._saw_everything = True  # false once the run has gone on unobserved
        self.clash: list[placement.Placed] = []  # of the latest call, as things stood before it

    def observe_hooks(self, roots: Mapping[str, Any]) -> None:
        """Follow the moves that hooks make, until a step opens."""
        self._roots = roots
        if self._hook_observer is None:
            self._hook_observer = Observer(Names(roots), self._reporter.contain)
            self._hook_observer.attach([self])

    def stop_observing_hooks(self) -> None:
        observer, self._hook_observer = self._hook_observer, None
        if observer:
            observer.detach()
            observer.origins.forget_all()

    def step_opened(self, step: Step) -> None:
        self.stop_observing_hooks()
        self._step = step
        for field in step.origins.fields:
            field.origin.place = _place_in_batch(field.holders, step.info.transfer)

    def model_found(self, step: Step) -> None:
        self.attached(step.origins, step.names)

    def step_ended(self, step: Step, error: BaseException | None) -> None:
        if error is None and step.stage == "validation" and not step.has_trained:
            self.observe_hooks(self._roots)
        else:  # the run goes on unobserved, and may move anything
            self._saw_everything = False
            self._known_places.clear()

    def attached(self, origins: Origins, names: Names) -> None:
        self._origins, origins.on_entry = origins, self._enter
        if self._is_first_attach:
            models = [root for root in names.roots.values() if isinstance(root, nn.Module)]
            self._saw_everything = not any(model in _run_before for model in models[:1])
            _run_before.update(models[:1])
            self._is_first_attach = False
        if not self._saw_everything:
            self._known_places.clear()
            self._storages.clear()
        for holder in names.holders.values():
            if isinstance(holder.value, Tensor) and self._remembered(holder.value) is _STAYS:
                self._remember(holder.value, self._initial_place(holder))
        names.refresh()
        for model in self._placed_elsewhere:
            for tensor in (*model.parameters(), *model.buffers()):
                if self._remembered(tensor) in (_STAYS, HOST):
                    self._remember(tensor, None)

    def detached(self) -> None:
        for origin in self._origins:
            if (tensor := origin.tensor()) is not None:
                self._remember(tensor, self._place(origin))
        self._origins.on_entry = None
        self._devices.clear()
        self._step, self.clash = None, []

    def wants(self, op: Op) -> bool:
        return self._origins.is_complete

    def made_unobserved(self, kind: str, sources: tuple[Origin, ...], made: list[Origin]) -> None:
        for origin in made:
            origin.place = None

    def place_of(self, tensor: Tensor) -> Place:
        return self._place(self._origins.of(tensor))

    def metadata_read(self, op: Op, args: tuple[Any, ...], device: Any, caller: FrameType) -> None:
        """Record a read of a device. If it is never passed to torch, it was tested, and a move may depend on that."""
        if op.name not in DEVICE_READS or not args or not isinstance(args[0], Tensor):
            return
        origin = self._origins.of(args[0])
        self._devices[id(device)] = device, origin
        if author_of(caller) is not Author.PLUMBING:
            self._tested.setdefault(origin, set()).add(id(device))

    def ran(self, call: Call) -> None:
        """Note any clash, and give a moved tensor an identity of its own, as a real move would."""
        for value in (*call.args, *call.kwargs.values()):
            if isinstance(value, torch.device) and id(value) in self._devices:
                self._tested.get(self._devices[id(value)][1], set()).discard(id(value))
        self.clash = placement.clash(call, self._origins, self.place_of)
        source = call.args[0] if call.args else None
        if not isinstance(source, Tensor) or call.result is not source or call.op.in_place:
            return
        origin, destination = self._origins.of(source), self._destination(call)
        if destination is _STAYS or destination == origin.place:
            return
        if call.is_part_of_module_move:
            origin.place = destination  # `Module.to` keeps the result in place of the original
        elif type(source) is Tensor and not source.requires_grad and not vars(source):
            with torch_internals.Untracked():
                call.result = source.detach()
        else:  # an alias would add a node to the graph, or lose what the object carries
            origin.place = None

    def after(self, call: Call) -> None:
        made = call.made
        if call.name == "set_data":
            for value in tensors_in(call.args[1:]):
                self._origins.of(call.args[0]).place = self.place_of(value)
        if made:
            destination = self._destination(call)
            place = self._inherited_place(call, made) if destination is _STAYS else destination
            for origin in made:
                origin.place = place
                if (storage := _storage(origin.tensor())) is not None:
                    self._storages[storage] = place
        if step := self._step:
            if found := self._reporter.run_checks(self._reporter.due(_REHEARSED, step, call, self)):
                step.state(HeldFindings).hold(found, None)
                step.names.refresh()
            self.clash = []  # it holds the operands

    def _inherited_place(self, call: Call, made: Sequence[Origin]) -> Place:
        if isinstance(call.kwargs.get("out"), Tensor) and made[0].parents:
            return self._place(made[0].parents[-1])
        if call.name in _FACTORIES:
            copied = call.args[0] if call.args and call.name.endswith(("tensor", "array")) else None
            return self.place_of(copied) if isinstance(copied, Tensor) else HOST
        if call.name in _MIXED_RESULTS or self.clash:  # what follows from a fault is not another one
            return None

        def place_before(tensor: Tensor) -> Place:
            origin = self._origins.of(tensor)
            return self._place(origin.parents[0] if origin in made and origin.parents else origin)

        places = [place_before(operand.tensor) for operand in placement.bound_operands(call, place_before)]
        return GPU if GPU in places else None if None in places else HOST

    def _destination(self, call: Call) -> Any:
        """Where the call sends its result, or `_STAYS` if it names no device."""
        if call.name in ("cpu", "pin_memory"):
            return HOST
        named = [call.kwargs.get("device")]
        if call.name in MOVES:
            named += [*call.args[1:], *call.kwargs.values()]
        for value in named:
            if isinstance(value, Tensor):
                return self.place_of(value)
            if call.name == "type" and value is not None and not isinstance(value, torch.dtype | bool):
                return None if isinstance(value, str) else HOST  # a string may come from `other.type()`
            if isinstance(value, torch.device | str):
                if id(value) in self._devices:
                    return self._place(self._devices[id(value)][1])
                is_run_device = call.site.by_framework or any(value is device for device in self._run_devices())
                return GPU if is_run_device else None  # a bare "cpu" may be `"cuda" if available else "cpu"`
        return _STAYS

    def _place(self, origin: Origin) -> Place:
        return None if origin.place == HOST and self._tested.get(origin) else origin.place

    def _initial_place(self, holder: Holder) -> Place:
        if holder.held_as is HeldAs.REGISTERED:
            return GPU if self._saw_everything or isinstance(holder.value, nn.Parameter) else None
        owner = holder.module
        is_direct = owner is not None and holder.name.count(".") == 1
        return None if not self._saw_everything or (is_direct and owner is not None and _moves_itself(owner)) else HOST

    def _enter(self, tensor: Tensor, origin: Origin) -> None:
        """Place a tensor that no observed call made: `from_numpy` and the legacy constructors reach no mode."""
        place = self._remembered(tensor)
        if place is _STAYS:
            self._saw_transform |= torch_internals.is_transformed(tensor)  # its results are unwrapped unobserved
            unknowable = (
                tensor.grad_fn is not None
                or self._saw_transform
                or not self._origins.is_complete
                or not self._saw_everything
                or torch_internals.compiled_graph_count() != self._graphs_at_start
                or type(tensor) not in (Tensor, nn.Parameter)
            )
            # `nn.Parameter(t)` and `Variable(t)` are new objects over the memory of `t`.
            storage = _storage(tensor)
            place = None if unknowable else HOST if storage is None else self._storages.get(storage, HOST)
        origin.place = place

    def _remember(self, tensor: Tensor, place: Place) -> None:
        self._known_places[id(tensor)] = weakref.ref(tensor), place

    def release(self, tensor: Any) -> None:
        self._known_places.pop(id(tensor), None)

    def _remembered(self, tensor: Tensor) -> Any:
        reference, place = self._known_places.get(id(tensor), (lambda: None, None))
        return place if reference() is tensor else _STAYS


def _storage(tensor: Tensor | None) -> Any:
    try:
        return None if tensor is None else tensor.untyped_storage()
    except (RuntimeError, ValueError):  # sparse, lazy and wrapped tensors have none of their own
        return None


def _moves_itself(module: nn.Module) -> bool:
    to = type(module).to
    return torch_internals.moves_its_attributes(module) or not (to is nn.Module.to or is_frameworks(to))
