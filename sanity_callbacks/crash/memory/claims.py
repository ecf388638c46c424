"""Goes through all that a failed run can reach, in the order that gives each block of memory its best name."""

import sys
from collections import defaultdict
from enum import Enum, auto
from itertools import takewhile
from traceback import walk_tb
from types import FrameType, FunctionType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from sanity_callbacks.authors import PACKAGE, comes_from, is_users
from sanity_callbacks.crash.lines.running import layer_calls
from sanity_callbacks.crash.memory.ledger import Block, Ledger, bytes_shown, is_a_slice, plain
from sanity_callbacks.crash.memory.search import Part, Search
from sanity_callbacks.crash.optimizer_state import failed_optimizer
from sanity_callbacks.crash.view import Crash
from sanity_callbacks.introspect import torch_internals
from sanity_callbacks.introspect.containers import attributes, has_type, leaves
from sanity_callbacks.introspect.sites import variables
from sanity_callbacks.ops.optimizers import optimized, parameters_of
from sanity_callbacks.step.view import Step

EARLIER_ERROR = "the traceback of an earlier error"


class Held(Enum):
    """What memory is for."""

    WEIGHTS = auto()
    GRADIENTS = auto()
    STATE = auto()  # of an optimizer
    STEP = auto()  # its batch and its activations
    KEPT = auto()  # by a variable or an attribute
    UNNAMED = auto()  # by something else that is alive
    GATHERED = auto()  # from outside Python: by a library, or by a call such as `list(results)` that is still running
    GARBAGE = auto()  # only by a reference cycle


def models_being_set_up(crash: Crash) -> list[nn.Module]:
    """The modules that were being built or moved, outermost first."""
    frames = (f for f in crash.frames if f.f_code.co_name == "__init__" or torch_internals.is_module_move(f))
    owners: Any = (variables(frame).get("self") for frame in frames)
    return [owner for owner in owners if has_type(owner, nn.Module) and "_modules" in attributes(owner)][::-1]


class Claims:
    """The models and optimizers come first, then the variables from the error outward, and the running calls last."""

    def __init__(self, step: Step, crash: Crash, counts_arrays: bool) -> None:
        self._step, self._crash = step, crash
        self._kinds = Tensor | Optimizer | np.ndarray if counts_arrays else Tensor | Optimizer
        self.search = search = Search()
        self.ledger = Ledger(lambda stored: (part.value for part in search.leaves("", stored, Tensor)))
        self.longest_graph: tuple[int, Part | None] = 0, None  # in nodes, with the variable that leads to it
        self._slices: list[Part] = []
        self.fixed: dict[tuple[Held, str], list[Block]] = defaultdict(list)
        self.running: list[Block] = []
        self.named: list[tuple[Part, list[Block]]] = []  # each tensor, array or optimizer that a name leads to
        self.trainable: dict[int, tuple[str, list[Block]]] = {}  # by the weight's id, with its layer
        self.optimized: set[int] = set()
        self._weights: set[int] = set()
        self._hooks: list[Any] = []
        self._claim_models()
        self._claim_variables()

    def _claim_models(self) -> None:
        modules = dict(self._step.names.registered_modules())
        known = set(map(id, modules.values()))
        running = [call.layer for call in reversed(layer_calls(self._crash.lines))]
        for model in (model for model in (*running, *models_being_set_up(self._crash)) if id(model) not in known):
            modules |= dict(nn.Module.named_modules(model, prefix=type(model).__name__))
            known |= set(map(id, modules.values()))
        self.search.pass_over(modules.values())
        layers = [(torch_internals.without_wrappers(name), module) for name, module in modules.items()]
        for name, module in layers:
            for key, tensor in torch_internals.registered_tensors(module):
                self._claim_weight(tensor, name or key, f"{name or 'self'}.{key}")
        for optimizer in filter(None, [*self._step.info.optimizers, failed_optimizer(self._crash.error)]):
            self._claim_optimizer(optimizer)
        for leaf in leaves(self._step.batch, "", kinds=(Tensor,)):
            if not is_a_slice(leaf.value):  # a slice of the whole data is left to the data's holder
                self.running += self.ledger.claim(leaf.value)
        for name, module in layers:
            for key, value in torch_internals.plain_attributes(module):
                if not comes_from(type(value), *self._step.adapter.packages):  # its Trainer leads everywhere
                    self._claim_inside(f"{name or 'self'}.{key}", value, owner=module)
        self._hooks += [hook for module in modules.values() for hook in torch_internals.forward_hooks(module)]

    def _claim_weight(self, weight: Tensor, layer: str = "", name: str = "a buffer") -> None:
        if id(weight) in self._weights or is_lazy(weight):
            return
        self._weights.add(id(weight))
        if plain(weight).grad_fn is not None:
            self._claim_inside(name, weight)
            return
        self.fixed[Held.WEIGHTS, "the weights"] += (blocks := self.ledger.claim(weight, layer=layer))
        if plain(weight).requires_grad:
            self.trainable[id(weight)] = layer, blocks
        if (gradient := plain(weight).grad) is not None:
            self.fixed[Held.GRADIENTS, "the gradients"] += self.ledger.claim(gradient)

    def _claim_optimizer(self, optimizer: Any, more: Any = None) -> None:
        optimizer = attributes(optimizer).get("optimizer", optimizer)  # from inside a framework's wrapper
        self.optimized |= optimized([optimizer])
        for weight in parameters_of([optimizer]):
            self._claim_weight(weight)
        for part in self.search.leaves("", [attributes(optimizer).get("state"), more], Tensor):
            self.fixed[Held.STATE, f"the state of {type(optimizer).__name__}"] += _scaled(
                self.ledger.claim(part.value), part
            )

    def _claim_inside(self, name: str, value: Any, owner: Any = None) -> None:
        """Claim what a value leads to. With no name, it is the running step's."""
        nodes, part = self.ledger.nodes_counted, None
        for part in self.search.leaves(name, value, self._kinds):
            part.path()[0].owner = owner
            if has_type(part.value, Optimizer):
                self._claim_other_optimizer(part)
            elif name and part.whole is None and is_a_slice(part.value):  # another variable may have all of it
                self._slices.append(part)
            else:
                self._claim(part)
        if part and name and (more := self.ledger.nodes_counted - nodes) > self.longest_graph[0]:
            self.longest_graph = more, part.path()[0]

    def _claim(self, part: Part) -> None:
        blocks, path = _scaled(list(self.ledger.claim_with_graph(part.value)), part), part.path()
        shown = bytes_shown(part.value) * part.stands_for
        for around in path:
            around.shown, around.tensors = around.shown + shown, around.tensors + part.stands_for
        if not path[0].access:
            self.running += blocks
        elif blocks:
            self.named.append((part, blocks))

    def _claim_other_optimizer(self, part: Part) -> None:
        if not optimized([part.value]).isdisjoint(self._weights):
            self._claim_optimizer(part.value)
        elif part.path()[0].access:
            inside = self.search.leaves("", [part.value.param_groups, part.value.state], Tensor)
            self.named.append((part, [block for one in inside for block in self.ledger.claim_with_graph(one.value)]))

    def _claim_variables(self) -> None:
        frames, unwound = self._crash.frames, {line.frame for line in self._crash.lines}
        calls = [depth for depth, frame in enumerate(frames) if frame.f_code is torch_internals.MODULE_CALL_CODE]
        in_torch = len([*takewhile(lambda frame: comes_from(frame, "torch", PACKAGE), frames)])
        depth = max(in_torch, calls[-1] + 1 if calls else 0)
        outer = [frame for frame in frames[depth:] if not comes_from(frame, PACKAGE)]
        in_the_kernel = {frame for frame, _ in walk_tb(self._crash.error.__traceback__)}.difference(frames)  # of a mode
        running = [_values_in(frame) for frame in (*frames[:depth], *in_the_kernel)]
        for known in (variables(frame) for frame in frames if comes_from(frame, "torch.optim")):
            if has_type(known.get("self"), Optimizer):  # its step may hold new state in lists, as LBFGS's does
                self._claim_optimizer(known["self"], [value for value in known.values() if type(value) is list])
        known_to_users = [variables(frame) for frame in outer if is_users(frame)]
        for known in known_to_users:  # a value's own variable is a better name than a path to it
            self._claim_all({name: value for name, value in known.items() if has_type(value, Tensor | list | dict)})
        for known in known_to_users:
            self._claim_all(known)
        for frame in reversed([frame for frame in outer if not is_users(frame)]):
            if comes_from(frame, *self._step.adapter.packages) or frame in unwound:
                known = variables(frame)
                running.append([*known.values()])  # a library's bare tensors are on their way through the step
                self._claim_all({name: value for name, value in known.items() if not has_type(value, Tensor)})
        for namespace in {id(frame.f_globals): frame.f_globals for frame in frames if is_users(frame)}.values():
            self._claim_all(dict(namespace))
        self._claim_all({hook.__name__: hook for hook in self._hooks if type(hook) is FunctionType})
        for part in self._slices:
            self._claim(part)
        self.ledger.make_room_for_the_step()
        self._claim_inside("", running)
        earlier = (self._crash.raised.__context__, getattr(sys, "last_value", None))
        tracebacks = (error.__traceback__ for error in earlier if error is not None and has_type(error, BaseException))
        left = {frame for traceback in tracebacks for frame, _ in walk_tb(traceback)}.difference(frames)
        self._claim_inside(EARLIER_ERROR, {id(frame): _values_in(frame) for frame in left})

    def _claim_all(self, named: dict[str, Any]) -> None:
        for name, value in named.items():
            if type(name) is str and name.isidentifier() and not name.startswith("__"):
                self._claim_inside(name, value)


def _values_in(frame: FrameType) -> list[Any]:
    return list(variables(frame).values())


def _scaled(blocks: list[Block], part: Part) -> list[Block]:
    """Let a sample's blocks count for the items beside it, except as far as those are slices of the same memory."""
    if part.stands_for == 1 or not blocks:
        return blocks
    factor = max(part.stands_for * min(bytes_shown(part.value) / blocks[0].size, 1), 1)
    return [block._replace(size=round(block.size * factor)) for block in blocks]
