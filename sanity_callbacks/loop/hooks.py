"""Turns the torch calls that every training loop makes into events, since a plain loop has no hooks."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from enum import Flag, auto
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

from torch import Tensor, nn
from torch.utils.data import DataLoader, get_worker_info

from sanity_callbacks.introspect import loader_internals, torch_internals
from sanity_callbacks.introspect.containers import leaves
from sanity_callbacks.introspect.patches import Patch
from sanity_callbacks.loop import internals
from sanity_callbacks.observe.observer import is_inside_an_observed_call, switched_off
from sanity_callbacks.observe.update_hooks import Hook, UpdateHooks, UpdateListener

_MODULE_CALL = nn.Module.__call__


class LoopHook(Flag):
    """The events of a loop that can be hooked."""

    NONE = 0
    LOADERS = auto()  # a pass over a loader starts
    EVAL = auto()  # `model.eval()`
    NO_GRAD = auto()  # `torch.no_grad()` or `inference_mode()`
    BATCHES = auto()
    MODELS = auto()
    BACKWARD = auto()
    STEPS = auto()  # of optimizers
    OPTIMIZERS = auto()  # one is built
    UPDATES = BACKWARD | STEPS
    ALL = LOADERS | EVAL | BATCHES | MODELS | UPDATES | OPTIMIZERS  # but NO_GRAD, which only wakes the watcher


_HOOKS = {LoopHook.BACKWARD: Hook.BACKWARD, LoopHook.STEPS: Hook.STEP, LoopHook.OPTIMIZERS: Hook.BUILD}


class LoaderPass(NamedTuple):
    """One pass over a loader, held weakly."""

    iterator: Callable[[], Any]
    loader: Callable[[], Any]  # gives None if the pass began before we listened


class LoopEvents(UpdateListener):
    """Receives a loop's events, in the thread that runs it. Each method is optional."""

    def loader_starts(self, loader: Any) -> None:
        pass

    def evaluation_may_follow(self, sign: LoopHook) -> None:
        """Called for `EVAL` and `NO_GRAD`."""

    def before_fetch(self, loader_pass: LoaderPass) -> None:
        pass

    def batch_given(self, loader_pass: LoaderPass, batch: Any, number: int) -> None:
        """Called when the loop gets a batch. `number` counts the batches of the pass from 0."""

    def pass_ended(self, loader_pass: LoaderPass) -> None:
        pass

    def model_called(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Called before a module with parameters runs, unless another such module has called it."""

    def function_called(self) -> None:
        """Called in place of `model_called` for a module without parameters."""

    def dry_run_begins(self) -> None:
        """Called in place of `model_called` when the model and its inputs are on the meta device."""


class LoopHooks:
    """Patches what it is asked to listen to, and nothing else."""

    def __init__(self, events: LoopEvents, thread: threading.Thread) -> None:
        self._events, self._thread = events, thread
        self._wanted = self._installed = LoopHook.NONE
        self._is_busy = self._is_in_model = False
        self.batches_ahead = 0  # that a wrapper has fetched, and not yet yielded
        self._passes: WeakKeyDictionary[Any, LoaderPass] = WeakKeyDictionary()  # by iterator
        # `for batch in DataLoader(...)` lets go of the loader at once. All that it holds, its iterator holds too.
        self._loaders: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
        self._patches = [
            (LoopHook.LOADERS, Patch(DataLoader, "__iter__", self._iterate)),
            (LoopHook.EVAL, Patch(nn.Module, "eval", partial(self._note_sign, LoopHook.EVAL))),
            (LoopHook.BATCHES, Patch(loader_internals.BASE_ITERATOR, "__next__", self._fetch)),
            (LoopHook.MODELS, Patch(nn.Module, "__call__", self._call)),
            *(
                (LoopHook.NO_GRAD, Patch(owner, "__new__", partial(self._note_sign, LoopHook.NO_GRAD)))
                for owner in internals.GRADIENT_SWITCHES
            ),
        ]
        self._updates = UpdateHooks(events, lambda given: self._is_the_loops_call() and not _is_on_meta(given), Tensor)

    def listen_to(self, wanted: LoopHook) -> None:
        self._wanted = wanted
        self._install(wanted)

    def close(self) -> None:
        self.listen_to(LoopHook.NONE)
        self._loaders.clear()

    def _install(self, hooks: LoopHook) -> None:
        for hook, patch in self._patches:
            patch.set_installed(hook in hooks)
        if LoopHook.MODELS in self._installed:
            internals.unpatch_compiler(_MODULE_CALL)
        self._installed = hooks
        self._updates.listen_to(Hook(sum(shared.value for hook, shared in _HOOKS.items() if hook in hooks)))

    def _is_the_loops_call(self) -> bool:
        """Whether the loop itself makes this call, and not a dataset, a backward pass, a tracer or the audit."""
        if self._is_busy or self._updates.is_in_backward or threading.get_ident() != self._thread.ident:
            return False
        return get_worker_info() is None and not torch_internals.is_tracing() and not is_inside_an_observed_call()

    @contextmanager
    def _busy(self) -> Iterator[None]:
        self._is_busy = True
        try:
            yield
        finally:
            self._is_busy = False

    def _iterate(self, iterate: Callable[..., Any], loader: Any) -> Any:
        if not self._is_the_loops_call():
            return iterate(loader)
        with self._busy():
            self._events.loader_starts(loader)
            iterator = iterate(loader)
        if isinstance(iterator, loader_internals.BASE_ITERATOR):
            self._passes[iterator] = LoaderPass(ref(iterator), ref(loader))
            if not loader.persistent_workers:  # such a loader holds its iterator, so that neither would be freed
                self._loaders[iterator] = loader
        return iterator

    def _note_sign(self, sign: LoopHook, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_the_loops_call():
            self._events.evaluation_may_follow(sign)
        return original(*args, **kwargs)

    def _fetch(self, fetch: Callable[..., Any], iterator: Any) -> Any:
        if not self._is_the_loops_call():
            return fetch(iterator)
        loader_pass = self._passes.get(iterator) or self._passes.setdefault(
            iterator, LoaderPass(ref(iterator), lambda: None)
        )
        with self._busy():
            self._events.before_fetch(loader_pass)
            try:
                # A step may fetch from a second loader, whose dataset is no part of it.
                with switched_off() if LoopHook.MODELS in self._wanted else nullcontext():
                    batch = fetch(iterator)
            except StopIteration:
                self._report_batch(loader_pass, internals.NO_BATCH, loader_internals.batches_served(iterator))
                self._events.pass_ended(loader_pass)
                raise
            self._report_batch(loader_pass, batch, loader_internals.batches_served(iterator) - 1)
        return batch

    def _report_batch(self, loader_pass: LoaderPass, fetched: Any, number: int) -> None:
        batch = internals.yielded_batch(fetched, sys._getframe())
        self.batches_ahead |= batch is not fetched
        if batch is not internals.NO_BATCH:
            self._events.batch_given(loader_pass, batch, number - (batch is not fetched))

    def _call(self, call: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_in_model or not self._is_the_loops_call():
            return call(model, *args, **kwargs)
        with self._busy():
            if (weight := next(nn.Module.parameters(model), None)) is None:
                self._events.function_called()
            elif _is_on_meta(weight) and _is_on_meta((args, kwargs)):
                self._events.dry_run_begins()
            else:
                self._events.model_called(model, args, kwargs)
        if weight is None:
            return call(model, *args, **kwargs)
        self._is_in_model = True
        try:
            if next(model.children(), None) is not None:  # its layers cost nothing, and no compiler traces the patch
                self._install(self._wanted & ~LoopHook.MODELS)
            if torch_internals.without_compilation(model) is not model:
                return model(*args, **kwargs)  # from the top, where a step that has just opened waits for it
            return call(model, *args, **kwargs)
        finally:
            self._is_in_model = False
            if self._installed != self._wanted:
                self._install(self._wanted)


def _is_on_meta(value: Any) -> bool:
    """Whether the first tensor in this value is on the meta device."""
    with torch_internals.unobserved():
        return next((leaf.value.is_meta for leaf in leaves(value, "", kinds=(Tensor,))), False)
