"""The callback for every skorch net."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

# First, because without skorch there may be no NumPy either, which the modules below need.
try:
    from skorch.callbacks import Callback
except ModuleNotFoundError as error:
    if str(error.name).partition(".")[0] != "skorch":
        raise
    advice = "install this package with its `skorch` extra (sanity-callbacks[skorch]), or `pip install skorch`"
    raise ImportError(f"sanity_callbacks.skorch needs skorch: {advice}") from error

from sanity_callbacks.auditor import StepAudit
from sanity_callbacks.callback_base import AuditingCallback
from sanity_callbacks.gate import FirstBatches
from sanity_callbacks.observe.rehearsal import Transfer
from sanity_callbacks.observe.sites import is_frameworks
from sanity_callbacks.observe.source import touches_argument
from sanity_callbacks.options import checked_options
from sanity_callbacks.rules.step import SKORCH, Scene
from sanity_callbacks.run import Run, distributed_rank
from sanity_callbacks.scan import sources
from sanity_callbacks.scan.sources import LabelSource
from sanity_callbacks.shadow import Shadow

__all__ = ["SanityCallback"]

_STAGES = {True: "train", False: "validation"}
# With one of these overridden, validation may treat its labels otherwise than training does.
_STEP_METHODS = ("get_loss", "validation_step", "train_step", "train_step_single")


@dataclass
class _Fit:
    """What lives only while `fit_loop` runs."""

    run: Run
    data: tuple[Any, Any]
    loaders: dict[str, Any] = field(default_factory=dict)
    shadows: list[Shadow] = field(default_factory=list)
    audit: StepAudit | None = None
    is_in_step: bool = False
    batch_index: dict[str, int] = field(default_factory=dict)

    def remove_shadows(self) -> None:
        while self.shadows:
            self.shadows.pop().remove()


class SanityCallback(AuditingCallback, Callback):  # type: ignore[misc]
    """Audits the first training batch and the first validation batch, and scans the labels in `y`."""

    fit_: _Fit | None = None
    audited_: object = None  # stands for the module and criterion that `run_` is about
    is_done_ = False

    def initialize(self) -> "SanityCallback":
        self.audited_ = None
        return self

    def set_params(self, **params: Any) -> "SanityCallback":
        checked_options({name: value for name, value in params.items() if value is not None})
        super().set_params(**params)
        return self.initialize()

    def on_train_begin(self, net: Any, X: Any = None, y: Any = None, **kwargs: Any) -> None:
        # No hook runs after an error, so `fit_loop` gets a shadow that cleans up. That must be set after every other
        # callback's `on_train_begin`, or one that raises would leave it there. The list that skorch is going through
        # gets a last entry for this, and the net gets a copy without it.
        if not self.is_done_ or self.audited_ != _identity(net):
            running, net.callbacks_ = net.callbacks_, list(net.callbacks_)
            running.append(("", _LastInLine()))

    def guard_fit_loop(self, net: Any, X: Any, y: Any) -> None:
        if self.audited_ != (identity := _identity(net)):
            self._start_run("fit", distributed_rank())
            self.audited_, self.is_done_ = identity, self.run_ is None
        if self.run_ and not self.is_done_:
            Shadow(net, "fit_loop", partial(self._fit_loop, net, _Fit(self.run_, (X, y))))

    def _fit_loop(self, net: Any, fit: _Fit, fit_loop: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.fit_, run = fit, fit.run
        try:
            fit.shadows.append(Shadow(net, "get_iterator", partial(_note_loader, fit), once=False))
            fit.shadows.append(Shadow(net, "notify", partial(_remove_shadows_first, fit)))
            run.rehearse_if_asked(_device(net))
            if not run.audited("train"):
                run.start_watching(_roots(net))
            return fit_loop(*args, **kwargs)
        except BaseException as error:
            if isinstance(error, Exception):  # early stopping raises KeyboardInterrupt
                self.audited_ = None  # the next call may bring mended data, or the same fault
            run.stop_watching()
            if fit.audit:
                self._end_step(fit, error)
            elif not fit.is_in_step and any(map(run.wants, fit.loaders or ["train"])):  # the split or a loader failed
                StepAudit(run, _scene(net, fit)).explain(error)
            raise
        finally:
            self.fit_ = None
            fit.remove_shadows()
            run.stop_watching()
            if fit.audit:  # a custom loop that never announces a batch's end
                self._end_step(fit)
            self.is_done_ = bool(fit.loaders) and not any(map(run.wants, fit.loaders))
            run.save(final=True)

    def on_epoch_begin(self, net: Any, dataset_train: Any = None, dataset_valid: Any = None, **kwargs: Any) -> None:
        if fit := self.fit_:
            fit.batch_index.clear()
            fit.loaders.setdefault("train", None)
            if dataset_valid is not None:
                fit.loaders.setdefault("validation", None)

    def on_batch_begin(self, net: Any, batch: Any = None, training: bool | None = None, **kwargs: Any) -> None:
        fit = self.fit_
        if fit is None:
            return
        fit.is_in_step = True
        if not fit.run.wants(stage := _STAGES[bool(training)]):
            return
        if fit.audit:
            self._end_step(fit)
        fit.batch_index[stage] = fit.batch_index.get(stage, -1) + 1
        scan = partial(sources.scan, find_sources=partial(_label_sources, net, fit, stage))
        fit.audit = StepAudit(fit.run, _scene(net, fit, stage, batch), scan).open()
        # The audit ends before the optimizer's work, at a hook that later steps should not have to call.
        fit.shadows.append(Shadow(self, "on_grad_computed", partial(self._on_first_gradient, fit)))

    def _on_first_gradient(self, fit: _Fit, hook: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._end_step(fit)
        hook(*args, **kwargs)

    def on_batch_end(self, net: Any, batch: Any = None, training: bool | None = None, **kwargs: Any) -> None:
        fit = self.fit_
        if fit is None:
            return
        fit.is_in_step = False
        if fit.audit:
            self._end_step(fit, loss=kwargs.get("loss"))
        run = fit.run
        if all(map(run.audited, fit.loaders)):
            _print_summary(net, run)
            if not any(map(run.wants, fit.loaders)):
                run.finish_check()
                self.fit_ = None

    def on_epoch_end(self, net: Any, **kwargs: Any) -> None:
        if self.fit_:
            _print_summary(net, self.fit_.run)
            self.fit_.run.finish_check()

    def _end_step(self, fit: _Fit, error: BaseException | None = None, loss: Any = None) -> None:
        audit, fit.audit = fit.audit, None
        fit.remove_shadows()
        if audit is None:
            return
        audit.returned(loss, trained=False)
        audit.close(error)

    def _transient(self) -> set[str]:
        return {*super()._transient(), "fit_", "audited_", "is_done_", "on_grad_computed"}

    def _get_param_names(self) -> list[str]:
        return [name for name in super()._get_param_names() if name != "on_grad_computed"]


class _LastInLine:
    def on_train_begin(self, net: Any, X: Any = None, y: Any = None, **kwargs: Any) -> None:
        for _, callback in net.callbacks_:
            if isinstance(callback, SanityCallback):
                callback.guard_fit_loop(net, X, y)


def _roots(net: Any) -> dict[str, Any]:
    names = [f"{name}_" for name in (*net._modules, *net._criteria, "criterion")]
    return {"": net.module_} | {name: getattr(net, name) for name in names if name != "module_" and hasattr(net, name)}


def _identity(net: Any) -> object:
    """Changes when `set_params` builds a new module, but not when accelerate wraps the old one."""
    module = net.module_
    first = next(module.parameters(), module) if isinstance(module, nn.Module) else module
    return id(first), type(getattr(net, "criterion_", None))


def _device(net: Any) -> torch.device:
    device = net.device or getattr(getattr(net, "accelerator", None), "device", None)
    return torch.device(device or next((p.device for p in net.module_.parameters()), "cpu"))


def _scene(net: Any, fit: _Fit, stage: str | None = None, batch: Any = None) -> Scene:
    module = net.module_
    is_compiled = bool(getattr(net, "compile", False)) and not fit.run.settings.eager_audit
    return Scene(
        SKORCH,
        _roots(net),
        stage,
        batch,
        fit.batch_index.get(stage or ""),
        device=_device(net) if isinstance(module, nn.Module) else None,
        optimizers=[getattr(net, f"{name}_", None) for name in net._optimizers],
        step_is_compiled=is_compiled and hasattr(getattr(net, "criterion_", None), "_orig_mod"),
        transfer=Transfer.TO_COME if net.device is not None else Transfer.UNKNOWN,
        data=fit.data,
    )


def _note_loader(fit: _Fit, get_iterator: Callable[..., Any], dataset: Any, training: bool = False) -> Any:
    stage = _STAGES[bool(training)]
    loader = fit.loaders[stage] = get_iterator(dataset, training=training)

    def stop_before_the_epoch_ends() -> None:
        if stage == "validation" or "validation" not in fit.loaders:
            fit.run.finish_check()

    return FirstBatches(loader, fit.run.settings.batches, stop_before_the_epoch_ends) if fit.run.gate else loader


def _remove_shadows_first(fit: _Fit, notify: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """The loaders exist by the first hook, and any callback may pickle or clone the net."""
    fit.remove_shadows()
    notify(*args, **kwargs)


def _label_sources(net: Any, fit: _Fit, stage: str) -> list[LabelSource]:
    hooks = [owner.on_batch_begin for owner in (net, *(callback for _, callback in net.callbacks_))]
    rewriters = (
        f"`{hook.__qualname__}` may rewrite the labels"
        for hook in hooks
        if not is_frameworks(hook) and hook.__module__ != __name__ and touches_argument(hook, 1, "batch")
    )
    obstacle = next(rewriters, None)
    found = [LabelSource(stage, (), fit.loaders.get(stage), obstacle=obstacle)]
    overridden = next((name for name in _STEP_METHODS if not is_frameworks(getattr(net, name))), None)
    if stage == "validation":
        fit.run.unskip(sources.title(stage) if overridden else "")
        return found if overridden else []
    if "validation" in fit.loaders:
        waits = overridden and f"`{overridden}` is overridden, so it waits for the first validation batch"
        found.append(LabelSource("validation", (), fit.loaders["validation"], obstacle=obstacle or waits))
    return found


def _print_summary(net: Any, run: Run) -> None:
    if net.verbose and (line := run.summary()):
        getattr(dict(net.callbacks_).get("print_log"), "sink", print)(line)
