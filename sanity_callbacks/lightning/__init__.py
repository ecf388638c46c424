"""The callback for `lightning.pytorch` and `pytorch_lightning`."""

import threading
from copy import deepcopy
from importlib import import_module
from multiprocessing.context import get_spawning_popen
from typing import TYPE_CHECKING, Any

from sanity_callbacks.config.options import lists_options
from sanity_callbacks.lightning import internals
from sanity_callbacks.lightning.namespaces import Callback
from sanity_callbacks.lightning.spawning import CALLBACKS_BY_ID, ReportForParent
from sanity_callbacks.session.callback import AuditingCallback

if TYPE_CHECKING:
    from sanity_callbacks.lightning.adapter import LightningRun

__all__ = ["SanityCallback"]

_TRAINING_HOOKS = (
    *("on_train_batch_start", "on_train_batch_end", "on_before_backward", "on_after_backward"),
    *("on_before_zero_grad", "on_before_optimizer_step"),
)
_LOG_METHODS = ("log", "log_dict")  # the model's methods, which Lightning sets on each callback
_muting = threading.Lock()


@lists_options
class SanityCallback(AuditingCallback, Callback):
    """Audits the first batch of training, and of each validation, test and predict loader."""

    _is_automatic = False
    _namespace = "lightning.pytorch"
    _id_in_parent: int | None = None  # of the original, if this is a spawned process's copy

    def __post_init__(self) -> None:
        super().__post_init__()
        CALLBACKS_BY_ID[id(self)] = self

    @property
    def _runs(self) -> "dict[int, LightningRun]":
        """The active runs, by the id of their Trainer, since trials in threads may share one callback."""
        runs: dict[int, LightningRun] = vars(self).setdefault("_runs", {})
        return runs

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        from sanity_callbacks.lightning.adapter import LightningRun  # the engine loads with the first run

        self._end_run(trainer)
        if self._is_automatic and active_callback(trainer.callbacks) is not self:
            trainer.callbacks = [callback for callback in trainer.callbacks if callback is not self]
            return
        run = LightningRun.start(self, trainer, getattr(stage, "value", stage))
        self.report_ = run.session.report if run else None
        if run is None:
            self._mute_training_hooks(trainer)
            return
        with _muting:
            self._runs[id(trainer)] = run
            self._unmute_training_hooks()

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if run := self._runs.get(id(trainer)):
            run.session.epoch_begins()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if run := self._runs.get(id(trainer)):
            run.batch_starts("train", batch, batch_idx, 0)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if (run := self._runs.get(id(trainer))) and run.training_batch_ended():
            self._mute_training_hooks(trainer)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if (run := self._runs.get(id(trainer))) and ("validation", dataloader_idx) not in run.finished_loaders:
            run.batch_starts("validation", batch, batch_idx, dataloader_idx)

    def on_test_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if (run := self._runs.get(id(trainer))) and ("test", dataloader_idx) not in run.finished_loaders:
            run.batch_starts("test", batch, batch_idx, dataloader_idx)

    def on_predict_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if (run := self._runs.get(id(trainer))) and ("predict", dataloader_idx) not in run.finished_loaders:
            run.batch_starts("predict", batch, batch_idx, dataloader_idx)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._drop_log_methods(trainer)
        if id(trainer) in self._runs:
            self._end_run(trainer, exception)
        elif active_callback(trainer.callbacks) is self:  # it came before `setup`, as in a data module's own
            from sanity_callbacks.lightning.adapter import LightningRun

            self.report_ = LightningRun.explain_setup(self, trainer, exception) or self.report_

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._drop_log_methods(trainer)
        self._end_run(trainer)
        if self.report_ and internals.reports_to_a_parent(trainer):
            trainer.state.sanity_report = ReportForParent(self._id_in_parent or id(self), self.report_)

    def _drop_log_methods(self, trainer: Any) -> None:
        """Remove the model's bound `log` methods, which would keep it alive for as long as this callback."""
        for name in _LOG_METHODS:
            if getattr(vars(self).get(name), "__self__", None) is trainer.lightning_module:
                vars(self).pop(name, None)

    def _mute_training_hooks(self, trainer: Any) -> None:
        """Set the training hooks to None. Lightning skips those, which is cheaper than calling an empty one."""
        is_listed = any(callback is self for callback in trainer.callbacks)  # else another callback forwards the hooks
        with _muting:
            for hook in _TRAINING_HOOKS if is_listed and self._runs.keys() <= {id(trainer)} else ():
                if getattr(type(self), hook) is getattr(SanityCallback, hook):
                    vars(self).setdefault(hook, None)

    def _unmute_training_hooks(self) -> None:
        for hook in _TRAINING_HOOKS:
            if vars(self).get(hook, ...) is None:
                del vars(self)[hook]

    def _end_run(self, trainer: Any, error: BaseException | None = None) -> None:
        with _muting:
            self._unmute_training_hooks()
            run = self._runs.pop(id(trainer), None)
        if run:
            run.end(error)

    def _transient(self) -> set[str]:
        return {"_runs", "_id_in_parent", *_LOG_METHODS, *_TRAINING_HOOKS}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | ({"_id_in_parent": id(self)} if get_spawning_popen() else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        CALLBACKS_BY_ID[id(self)] = self

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle an automatic callback as Lightning's plain `Callback`, except to spawn: no code asked for ours."""
        if self._is_automatic and get_spawning_popen() is None:
            return import_module(self._namespace).Callback, ()
        return super().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> "SanityCallback":
        copy = memo[id(self)] = type(self).__new__(type(self))
        copy.__setstate__(deepcopy(self.__getstate__(), memo))
        return copy


def active_callback(callbacks: Any) -> SanityCallback | None:
    """The SanityCallback that audits the run. One that the user passed goes before an automatic one."""
    ours = [callback for callback in callbacks if isinstance(callback, SanityCallback)]
    return min(ours, key=lambda callback: callback._is_automatic, default=None)


def callback_of(trainer: Any) -> SanityCallback | None:
    return active_callback(trainer.callbacks)
