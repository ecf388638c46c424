"""Translates the fits of one skorch net for the engine.

skorch's own hooks would cost two calls at every step, and none runs after an error. So `notify` is patched on the
class, and only while there is a batch to audit: on the net itself, a patch would reach its pickles and its clones.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from skorch import NeuralNet
from torch import nn

from sanity_callbacks.authors import is_frameworks
from sanity_callbacks.config.options import Options
from sanity_callbacks.introspect import torch_internals
from sanity_callbacks.introspect.guesses import touches_argument
from sanity_callbacks.introspect.patches import Patches
from sanity_callbacks.introspect.weak import instances_of
from sanity_callbacks.session.session import Session
from sanity_callbacks.skorch import internals
from sanity_callbacks.skorch.advice import advice_for
from sanity_callbacks.skorch.shortening import FirstBatches
from sanity_callbacks.step.adapter import LEAST_CHECKED_BATCHES, Adapter, FrameworkState, LoaderInfo, StepInfo, Transfer
from sanity_callbacks.step.audit import StepAudit

_BATCH_HOOKS = ("on_batch_begin", "on_grad_computed", "on_batch_end")
_STAGES = {True: "train", False: "validation"}
# With one of these overridden, validation may treat its batches differently from training.
_STEP_METHODS = ("get_loss", "validation_step", "train_step", "train_step_single")


class SkorchRun(Adapter):
    """The calls of `fit_loop` on one module and kind of criterion, up to the first that fails."""

    name = "skorch"
    packages = frozenset({"skorch"})

    def __init__(self, options: Options, net: Any) -> None:
        self._identity: object = _identity(net)
        self._stop: Callable[[], None] | None = None
        self._fit: _Fit | None = None
        self._session = Session.start(options, self, "fit")
        self.report = self._session.report if self._session else None

    def belongs_to(self, net: Any) -> bool:
        return self._identity == _identity(net)

    def fit_loop(self, net: Any, fit_loop: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._session is None:
            return fit_loop(*args, **kwargs)
        data = dict(zip("Xy", args, strict=False)) | kwargs
        self.advice = advice_for(data.get("X"), data.get("y"))
        self._fit = fit = _Fit(self._session, net, (data.get("X"), data.get("y")), self._stop)
        try:
            with self._session, fit.hooked():
                return fit_loop(*args, **kwargs)
        except Exception:  # early stopping raises KeyboardInterrupt
            self._identity = None  # the next call may bring fixed data, or the same fault
            raise
        finally:
            self._fit = None

    def failed_step(self, error: BaseException) -> StepInfo:
        assert self._fit is not None
        stage, batch, index = internals.failed_batch(self._fit.net, error)
        return replace(self._fit.info(stage, batch), batch_index=index)

    def loaders(self, stage: str, dataloader: int) -> list[LoaderInfo]:
        assert self._fit is not None
        net, loaders = self._fit.net, self._fit.loaders
        overridden = next((name for name in _STEP_METHODS if not is_frameworks(getattr(net, name))), None)
        info = LoaderInfo(stage, (), loaders.get(stage), objection=_rewriting_hook(net))
        info = info._replace(gradient_hook=_gradient_hook(net), is_frameworks_own=not overridden and _is_stock(net))
        if stage == "validation":
            return [info] if overridden else []
        if "validation" not in loaders:
            return [info]
        waits = overridden and f"`{overridden}` is overridden, so it waits for the first validation batch"
        return [info, info._replace(stage="validation", loader=loaders["validation"], obstacle=waits)]

    def all_loaders(self) -> list[LoaderInfo]:
        loaders = self._fit.loaders if self._fit else {}
        return [LoaderInfo(stage, (), loader) for stage, loader in loaders.items()]

    def epoch(self) -> int | None:
        return len(self._fit.net.history) if self._fit else None

    def losses_read(self) -> list[float]:
        for epoch in reversed(self._fit.net.history[-2:] if self._fit else ()):
            if losses := [batch["train_loss"] for batch in epoch["batches"] if "train_loss" in batch]:
                return losses
        return []

    def framework_state(self, error: BaseException) -> FrameworkState:
        return internals.framework_state(error)

    def other_models(self) -> Iterator[nn.Module]:
        """Yield the modules of all other nets, which move their own. A step may use any, so the heap is searched."""
        for other in instances_of(NeuralNet):
            if self._fit and other is not self._fit.net:
                yield from internals.modules(other).values()

    def shorten_run(self, batches: int, stop: Callable[[], None]) -> None:
        self._stop = stop

    def is_quiet(self) -> bool:
        return not (self._fit and self._fit.net.verbose)

    def say(self, text: str) -> None:
        sink = getattr(dict(self._fit.net.callbacks_).get("print_log"), "sink", print) if self._fit else print
        with suppress(Exception):  # a closed or narrow stream must not end a healthy fit
            sink(text.encode("ascii", "backslashreplace").decode())


class _Fit:
    """The patches and the state of one call of `fit_loop`."""

    def __init__(self, session: Session, net: Any, data: tuple[Any, Any], stop: Callable[[], None] | None) -> None:
        self.net, self.loaders = net, dict[str, Any]()
        self._session, self._data, self._stop = session, data, stop
        self._on_the_net, self._hooks, self._epochs = Patches(), Patches(), Patches()
        self._audit: StepAudit | None = None
        self._batch_index: dict[str, int] = {}
        self._sees_epochs = False

    @contextmanager
    def hooked(self) -> Iterator[None]:
        with self._on_the_net, self._hooks, self._epochs:
            self._on_the_net.add(self.net, "get_iterator", self._note_loader)
            self._hooks.add(NeuralNet, "notify", self._notify)
            self._epochs.add(NeuralNet, "run_single_epoch", self._run_epoch)
            self._session.begin(self.info())
            yield

    def _note_loader(self, get_iterator: Callable[..., Any], dataset: Any, training: bool = False) -> Any:
        stage = _STAGES[bool(training)]
        loader = self.loaders[stage] = get_iterator(dataset, training=training)

        def stop_before_the_epoch_ends() -> None:
            if self._stop and (stage == "validation" or "validation" not in self.loaders):
                self._stop()

        needs_more = partial(self._session.needs_more, stage)
        least = LEAST_CHECKED_BATCHES if training else 1
        return FirstBatches(loader, least, needs_more, stop_before_the_epoch_ends) if self._stop else loader

    def _run_epoch(self, run_epoch: Callable[..., Any], net: Any, /, *args: Any, **kwargs: Any) -> Any:
        if net is self.net:
            self._sees_epochs = True
            self._batch_index.clear()
            stage = _STAGES[bool(kwargs.get("training", args[1] if len(args) > 1 else True))]
            if self._session.follows(stage) and stage in self.loaders:
                self._hooks.restore()
        return run_epoch(net, *args, **kwargs)

    def _notify(self, notify: Callable[..., None], net: Any, /, method_name: str, **arguments: Any) -> None:
        """Run skorch's hooks. The audit opens after every `on_batch_begin`, and closes before the next batch hook."""
        if net is not self.net:
            return notify(net, method_name, **arguments)
        self._on_the_net.remove()  # the loaders exist by the first hook, and any callback may pickle or clone the net
        stage = _STAGES[bool(arguments.get("training"))]
        if method_name in _BATCH_HOOKS:
            self._end_step(arguments.get("loss"))
        if method_name == "on_batch_end":
            self._batch_ended(stage)
        elif method_name == "on_epoch_begin":
            self._batch_index.clear()
        elif method_name == "on_epoch_end":
            self._session.summarize()
            if self._stop:
                self._stop()
        notify(net, method_name, **arguments)
        if method_name == "on_batch_begin":
            self._batch_index[stage] = self._batch_index.get(stage, -1) + 1
            if self._session.batch_begins(stage, arguments.get("batch"), self._batch_index[stage]):
                self._audit = self._session.step(self.info(stage, arguments.get("batch"))).open()
        return None

    def _batch_ended(self, stage: str) -> None:
        if all(map(self._session.audited, self.loaders)):
            self._session.summarize()
        if self._sees_epochs and not self._session.follows(stage):
            self._hooks.lift()
        if not any(map(self._session.follows, self.loaders)) and not self._stop:
            self._hooks.remove()
            self._epochs.remove()

    def _end_step(self, loss: Any) -> None:
        audit, self._audit = self._audit, None
        if audit:
            audit.returned(loss, trained=False)
            audit.close()

    def info(self, stage: str | None = None, batch: Any = None) -> StepInfo:
        net, criterion = self.net, getattr(self.net, "criterion_", None)
        is_compiled = torch_internals.without_compilation(criterion) is not criterion
        return StepInfo(
            roots_of(net),
            stage,
            batch,
            self._batch_index.get(stage or ""),
            epoch=len(net.history) or None,
            device=device_of(net),
            optimizers=internals.optimizers(net),
            is_compiled=is_compiled and bool(getattr(net, "compile", False)) and not self._session.settings.eager_audit,
            transfer=Transfer.TO_COME if net.device is not None else Transfer.UNKNOWN,
            data=self._data,
            is_resumed=len(net.history) > 1,
        )


def roots_of(net: Any) -> dict[str, Any]:
    modules = {"" if name == "module_" else name: module for name, module in internals.modules(net).items()}
    return modules | internals.criteria(net)


def _first_parameter(net: Any) -> Any:
    return next((parameter for module in internals.modules(net).values() for parameter in module.parameters()), None)


def _identity(net: Any) -> object:
    """A key for the net's module and criterion type. `set_params` changes it; accelerate's wrapping does not."""
    return id(_first_parameter(net)), type(getattr(net, "criterion_", None))


def device_of(net: Any) -> torch.device:
    device = net.device or getattr(getattr(net, "accelerator", None), "device", None)
    return torch.device(device or getattr(_first_parameter(net), "device", "cpu"))


def _rewriting_hook(net: Any) -> str | None:
    for owner in (net, *(callback for _, callback in net.callbacks_)):
        hook = owner.on_batch_begin
        if not is_frameworks(hook) and touches_argument(hook, 1, "batch"):
            return f"`{getattr(hook, '__qualname__', 'on_batch_begin')}` may rewrite the batch"
    return None


def _gradient_hook(net: Any) -> str | None:
    hooks = (owner.on_grad_computed for owner in (net, *(callback for _, callback in net.callbacks_)))
    hook = next((hook for hook in (*hooks, net.train_step) if not is_frameworks(hook)), None)
    return getattr(hook, "__qualname__", "on_grad_computed") if hook else None


def _is_stock(net: Any) -> bool:
    """Whether only skorch's code runs between the batches of an epoch."""
    callbacks = (callback for _, callback in net.callbacks_)
    hooks = (getattr(callback, hook) for callback in callbacks for hook in _BATCH_HOOKS)
    return is_frameworks(type(net)) and all(map(is_frameworks, hooks))
