"""The callback for `lightning.pytorch` and `pytorch_lightning`."""

from copy import deepcopy
from importlib import import_module
from multiprocessing.context import get_spawning_popen
from typing import TYPE_CHECKING, Any

from sanity_callbacks.config.options import lists_options
from sanity_callbacks.engine.callback import AuditingCallback
from sanity_callbacks.lightning.namespaces import Callback

if TYPE_CHECKING:
    from sanity_callbacks.lightning.adapter import LightningRun

__all__ = ["SanityCallback"]

_TRAINING_HOOKS = (
    *("on_train_batch_start", "on_train_batch_end", "on_before_backward", "on_after_backward"),
    *("on_before_zero_grad", "on_before_optimizer_step"),
)


@lists_options
class SanityCallback(AuditingCallback, Callback):
    """Audits the first batch of training, and of each validation, test and predict loader."""

    _run: "LightningRun | None" = None
    _is_automatic = False
    _namespace = "lightning.pytorch"

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        from sanity_callbacks.lightning.adapter import LightningRun  # the engine loads with the first run

        self._leave()
        if self._is_automatic and first_in_charge(trainer.callbacks) is not self:
            trainer.callbacks = [callback for callback in trainer.callbacks if callback is not self]
            return
        self._run = LightningRun.start(self, trainer, getattr(stage, "value", stage))
        self.report_ = self._run.session.report if self._run else None
        if self._run is None:
            self._mute_training_hooks(trainer)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._run:
            self._run.batch_starts("train", batch_idx, 0)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._run and self._run.training_batch_ended():
            self._mute_training_hooks(trainer)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._run and ("validation", dataloader_idx) not in self._run.finished_loaders:
            self._run.batch_starts("validation", batch_idx, dataloader_idx)

    def on_test_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._run and ("test", dataloader_idx) not in self._run.finished_loaders:
            self._run.batch_starts("test", batch_idx, dataloader_idx)

    def on_predict_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._run and ("predict", dataloader_idx) not in self._run.finished_loaders:
            self._run.batch_starts("predict", batch_idx, dataloader_idx)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._leave(exception)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._leave()

    def _mute_training_hooks(self, trainer: Any) -> None:
        """Lightning passes over a hook that is None, which is cheaper than calling an empty one."""
        if any(callback is self for callback in trainer.callbacks):  # else another callback forwards the hooks
            for hook in _TRAINING_HOOKS:
                if getattr(type(self), hook) is getattr(SanityCallback, hook):
                    vars(self).setdefault(hook, None)

    def _leave(self, error: BaseException | None = None) -> None:
        for hook in _TRAINING_HOOKS:
            if vars(self).get(hook, ...) is None:
                del vars(self)[hook]
        run, self._run = self._run, None
        if run:
            run.end(error)

    def _transient(self) -> set[str]:
        return {"_run", "log", "log_dict", *_TRAINING_HOOKS}  # Lightning lends each callback the model's `log`

    def __reduce_ex__(self, protocol: Any) -> Any:
        """No code asked for an automatic callback, so a saved file gets an idle one of Lightning's in its place."""
        if self._is_automatic and get_spawning_popen() is None:
            return import_module(self._namespace).Callback, ()
        return super().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> "SanityCallback":
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(deepcopy(self.__getstate__(), memo))
        return twin


def first_in_charge(callbacks: Any) -> SanityCallback | None:
    """One that the code gave goes before an automatic one."""
    ours = [callback for callback in callbacks if isinstance(callback, SanityCallback)]
    return min(ours, key=lambda callback: callback._is_automatic, default=None)
