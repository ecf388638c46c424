"""The one place where backward and the optimizers are hooked. It notifies listeners, and changes neither."""

import os
import sys
import threading
from collections.abc import Callable
from enum import Flag, auto
from types import CodeType, FrameType
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from sanity_callbacks.introspect import hook_internals, torch_internals
from sanity_callbacks.introspect.compiler_internals import never_compiled, not_compiled_itself
from sanity_callbacks.introspect.patches import Patch
from sanity_callbacks.introspect.sites import Site, locate, outward

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Hook(Flag):
    """The events that a listener can subscribe to."""

    NONE = 0
    BUILD = auto()  # an optimizer is constructed
    BACKWARD = auto()
    ZERO_GRAD = auto()
    STEP = auto()  # an optimizer's `step` is called
    UPDATE = auto()  # its gradients are ready, and then its weights are written


class OptimizerCall(NamedTuple):
    """One call of an optimizer's `step`."""

    optimizer: Optimizer
    site: Site
    is_inner: bool  # a wrapping optimizer, a layer or a backward pass makes it
    gradients_are_final: bool  # no hook is left to run before the optimizer reads them


class UpdateListener:
    """Receives the events that change gradients and weights. Each method is optional."""

    def trains(self, parameter: Tensor) -> bool:
        return False

    def optimizer_built(self, optimizer: Optimizer, site: Site) -> None:
        pass

    def before_backward(self, losses: Any, caller: FrameType) -> None:
        pass

    def after_backward(self) -> None:
        pass

    def gradients_cleared(self, owner: Optimizer | nn.Module, site: Site) -> None:
        """Called after the owner's `zero_grad`."""

    def step_called(self, optimizer: Optimizer) -> None:
        """Called when the optimizer's `step` begins, before any closure runs."""

    def before_update(self, call: OptimizerCall) -> object:
        """Called when the gradients are ready, after any closure's first run. The result goes to `after_update`."""

    def after_update(self, optimizer: Optimizer, token: Any) -> None:
        pass


class UpdateHooks:
    """The hooks of one listener. `listen_to` may be called from any event."""

    def __init__(
        self, listener: UpdateListener, hears: Callable[[Any], bool] | None = None, backward_of: Any = torch.autograd
    ) -> None:
        """`hears` filters by optimizer, module or loss. By default, only the thread that called `listen_to` counts.

        With `backward_of=Tensor`, the hook runs before any observer does, which a listener that attaches one needs.
        """
        self._listener, self._hears = listener, hears
        self._patches = [
            (Hook.BUILD, Patch(Optimizer, "__init__", self._build)),
            (Hook.BACKWARD, Patch(backward_of, "backward", self._backward)),
            (Hook.ZERO_GRAD, Patch(Optimizer, "zero_grad", self._zero_grad)),
            (Hook.ZERO_GRAD, Patch(nn.Module, "zero_grad", self._zero_grad)),
        ]
        self._hooks = Hook.NONE
        self._steps: dict[int, _RunningStep] = {}  # by their id
        self._thread: tuple[int, int] | None = None
        self.is_in_backward = False

    def listen_to(self, hooks: Hook) -> None:
        earlier, self._hooks, self._thread = self._hooks, hooks, _this_thread() if hooks else None
        if hooks and hooks == earlier:
            return
        try:
            for hook, patch in self._patches:
                patch.set_installed(hook in hooks)
        finally:
            _STEP_HOOK.set_user(self, Hook.STEP in hooks or Hook.UPDATE in hooks)
            for step in () if hooks else [*self._steps.values()]:
                step.unhook()

    def hears(self, subject: Any = None) -> bool:
        return self._hears(subject) if self._hears else self._thread == _this_thread()

    def _build(self, build: Callable[..., None], optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        build(optimizer, *args, **kwargs)
        if self.hears(optimizer):
            self._listener.optimizer_built(optimizer, locate(sys._getframe()).in_layer(None))

    def _backward(self, backward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        losses = args[0] if args else kwargs.get("tensors")
        if self.is_in_backward or not self.hears(losses):  # a reentrant checkpoint runs one pass inside another
            return backward(*args, **kwargs)
        try:
            self.is_in_backward = True
            self._listener.before_backward(losses, sys._getframe(1))
            result = backward(*args, **kwargs)
            self._listener.after_backward()
        finally:
            self.is_in_backward = False
        return result

    def _zero_grad(self, zero_grad: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = zero_grad(owner, *args, **kwargs)
        if self.hears(owner) and not self.is_in_backward:
            self._listener.gradients_cleared(owner, locate(sys._getframe()))
        return result

    def _is_in_its_backward(self, optimizer: Optimizer) -> bool:
        """Whether a hook in our backward pass steps this optimizer. An accelerator's backward thread is shared."""
        if not (self.is_in_backward and torch_internals.is_in_backward()):
            return False
        return any(self._listener.trains(weight) for group in optimizer.param_groups for weight in group["params"])

    def step_begins(self, optimizer: Optimizer, arguments: Arguments, frame: FrameType) -> Arguments:
        """Notify the listener of a step, and return its arguments with any closure wrapped. `frame` calls the hooks."""
        if not (self.hears(optimizer) or self._is_in_its_backward(optimizer)):
            return arguments
        self._listener.step_called(optimizer)
        if Hook.UPDATE not in self._hooks:
            return arguments
        for earlier in [*self._steps.values()]:
            if earlier.is_over or earlier.key == id(frame):  # or has failed
                earlier.unhook()
        site = locate(frame)
        is_inner = self.is_in_backward or site.layer is not None or _is_inside_a_step(frame)
        args, kwargs = arguments
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        has_closure = callable(closure) and not isinstance(closure, nn.Module)
        are_final = has_closure or not hook_internals.has_later_pre_hooks(optimizer, _before_step)
        call = OptimizerCall(optimizer, site, is_inner, are_final)
        step = _RunningStep(self._listener, optimizer, frame, self._steps)
        if not has_closure:
            step.gradients_are_ready(call)
            return arguments
        if "closure" in kwargs:
            return args, kwargs | {"closure": _Closure(closure, step, call)}
        return (args[0], _Closure(closure, step, call), *args[2:]), kwargs


class _RunningStep:
    """Hooks the end of one optimizer step. The hook is on the optimizer, since a global list may be in use."""

    _midway: ClassVar[set[int]] = set()  # the optimizers whose hooks torch is going through, with more to come

    def __init__(
        self, listener: UpdateListener, optimizer: Optimizer, frame: FrameType, steps: dict[int, "_RunningStep"]
    ) -> None:
        self.key, self.is_over = id(frame), False
        self._listener, self._steps, self._optimizer = listener, steps, id(optimizer)
        self._has_gradients = False
        self._token: object = None
        self._handle = optimizer.register_step_post_hook(self._ended)
        steps[id(self)] = self

    @never_compiled
    def gradients_are_ready(self, call: OptimizerCall) -> None:
        if not (self._has_gradients or self.is_over):
            self._has_gradients = True
            self._token = self._listener.before_update(call)

    def unhook(self) -> None:
        """Remove the hook, unless that would break torch's loop over hooks. It is then left for a later call."""
        if self._optimizer not in self._midway:
            self._handle.remove()
            self._steps.pop(id(self), None)

    @never_compiled
    def _ended(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if is_compiling() or self.is_over or id(sys._getframe(1)) != self.key:
            return
        token, self._token, self.is_over = self._token, None, True
        try:
            if not hook_internals.is_last(self._handle):
                self._midway.add(self._optimizer)
            self.unhook()
            if token is not None:
                self._listener.after_update(optimizer, token)
        finally:
            self._midway.discard(self._optimizer)


class _Closure:
    """Wraps the closure of one step, to report when the gradients are ready."""

    def __init__(self, closure: Any, step: _RunningStep, call: OptimizerCall) -> None:
        self.__wrapped__, self._running_step, self._step_call = closure, step, call

    @not_compiled_itself
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self.__wrapped__(*args, **kwargs)
        if not is_compiling():
            self._running_step.gradients_are_ready(self._step_call)
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)


_CLOSURE_CODE: CodeType = _Closure.__call__.__code__


def _is_inside_a_step(wrapper: FrameType) -> bool:
    """Whether another optimizer's `step` makes this call, other than through the user's closure."""
    for frame in outward(wrapper.f_back):
        if frame.f_code is wrapper.f_code or frame.f_code is _CLOSURE_CODE:
            return frame.f_code is wrapper.f_code
    return False


def _this_thread() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()


class _SharedHook:
    """One global hook for all audits: a change of torch's list breaks any thread that is halfway through it."""

    def __init__(self) -> None:
        self.users: tuple[UpdateHooks, ...] = ()
        self._handle: RemovableHandle | None = None
        self._lock = threading.RLock()

    def set_user(self, user: UpdateHooks, is_listening: bool) -> None:
        with self._lock:
            if is_listening != (user in self.users):
                self.users = (*self.users, user) if is_listening else tuple(u for u in self.users if u is not user)
            if self.users:
                self._handle = self._handle or register_optimizer_step_pre_hook(_before_step)
            elif self._handle:
                self._handle.remove()
                self._handle = None


_STEP_HOOK = _SharedHook()


@never_compiled
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
    if is_compiling():
        return None
    arguments = args, kwargs
    for user in _STEP_HOOK.users:
        arguments = user.step_begins(optimizer, arguments, sys._getframe(1))
    return arguments
