"""The callback for `lightning.pytorch` and `pytorch_lightning`."""

import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib import import_module
from itertools import islice
from typing import Any

# First, because without Lightning there may be no NumPy either, which the modules below need.
from sanity_callbacks.lightning_namespaces import Callback, namespace_of

# isort: split
from sanity_callbacks import lightning_data, torch_internals
from sanity_callbacks.auditor import StepAudit
from sanity_callbacks.callback_base import AuditingCallback
from sanity_callbacks.lightning_data import overrides
from sanity_callbacks.observe.rehearsal import Transfer
from sanity_callbacks.observe.sites import outward
from sanity_callbacks.rules.step import LIGHTNING, Scene
from sanity_callbacks.run import Run
from sanity_callbacks.scan import sources
from sanity_callbacks.shadow import Shadow

__all__ = ["SanityCallback"]

_STEPS = {"train": "training_step", "validation": "validation_step", "test": "test_step", "predict": "predict_step"}
_TRAINING_HOOKS = (
    *("on_train_batch_start", "on_train_batch_end", "on_before_backward", "on_after_backward"),
    *("on_before_zero_grad", "on_before_optimizer_step"),
)


class SanityCallback(AuditingCallback, Callback):
    """Audits the first batch of training, and of each validation, test and predict loader."""

    _shadow: Shadow | None = None
    _is_automatic = False

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._leave()
        if self._is_automatic and _first_in_charge(trainer.callbacks) is not self:
            trainer.callbacks = [callback for callback in trainer.callbacks if callback is not self]
            return
        task = getattr(stage, "value", stage)
        run = self._start_run(task, trainer.global_rank if trainer.world_size > 1 else None)
        if run is None:
            self._mute_training_hooks(trainer)
            return
        if run.gate and run.gate.is_fit:
            trainer.num_sanity_val_steps = run.settings.batches if run.settings.batches > 0 else float("inf")
        run.rehearse_if_asked(trainer.strategy.root_device, lambda: (pl_module.device, trainer.strategy.root_device))
        run.start_watching({"": pl_module})

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._shadow_step(trainer, "train", batch_idx, 0)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._shadow_step(trainer, "validation", batch_idx, dataloader_idx)

    def on_test_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._shadow_step(trainer, "test", batch_idx, dataloader_idx)

    def on_predict_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._shadow_step(trainer, "predict", batch_idx, dataloader_idx)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._remove_shadow()  # unused, if the module's hook skipped the batch
        if self.run_ and self.run_.audited("train"):
            self.run_.finish_check()  # the validation that it waited for has no batches

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self.run_ and self.run_.gate and self.run_.audited("train") and _training_is_audited(trainer, self.run_):
            self.run_.finish_check()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._leave()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        run = self.run_
        self._leave()
        if run:
            run.save(final=True)
            _print_summary(trainer, run)
            if run.gate and not run.report.batches:
                run.gate.withdraw()
            elif run.audited("train"):
                run.finish_check()

    def _shadow_step(self, trainer: Any, stage: str, batch_index: int | None, dataloader: int) -> None:
        """The audit wraps the strategy's step alone: no hook is certain to run after a batch has started."""
        if self.run_ is not None and self.run_.wants(stage, dataloader):
            self._remove_shadow()
            audited_step = partial(self._audit_step, self.run_, trainer, stage, batch_index, dataloader)
            self._shadow = Shadow(trainer.strategy, _STEPS[stage], audited_step)

    def _audit_step(
        self,
        run: Run,
        trainer: Any,
        stage: str,
        index: int | None,
        dataloader: int,
        step: Callable[..., Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        self._shadow = None
        module = trainer.lightning_module
        scene = _scene(run, trainer, stage, args[0] if args else None, index, dataloader)
        scan = None
        if stage in ("train", "validation"):
            scan = partial(sources.scan, find_sources=partial(lightning_data.label_sources, trainer, stage, dataloader))
        if stage == "validation" and not run.audited(stage):
            run.unskip(sources.title(stage))
        with StepAudit(run, scene, scan) as audit:
            output = step(*args, **kwargs)
            if stage != "predict":
                trained = stage == "train" and module.automatic_optimization and not overrides(module, "backward")
                audit.returned(output.get("loss") if isinstance(output, Mapping) else output, trained)
        if stage == "train":
            self._after_training_step(trainer, run, scanned_labels=bool(audit.step.label_uses))
        return output

    def _after_training_step(self, trainer: Any, run: Run, scanned_labels: bool) -> None:
        awaits_validation = trainer.enable_validation and not run.audited("validation")
        if awaits_validation and scanned_labels and run.settings.scan_labels:
            run.skip(sources.title("validation"), "there was no sanity check, so it waits for the first validation")
        if run.gate and _training_is_audited(trainer, run) and not awaits_validation:
            run.finish_check()
        elif run.gate:  # `check` has to go on past an update, and must leave the user's checkpoints alone
            checkpoint = import_module(f"{namespace_of(trainer)}.callbacks").Checkpoint
            trainer.callbacks = [callback for callback in trainer.callbacks if not isinstance(callback, checkpoint)]
            if _training_is_audited(trainer, run):
                trainer.val_check_batch = trainer.check_val_every_n_epoch = 1
        _print_summary(trainer, run)
        if not run.wants("train"):
            self._mute_training_hooks(trainer)

    def _mute_training_hooks(self, trainer: Any) -> None:
        """Lightning passes over a hook that is None, which is cheaper than calling an empty one."""
        if any(callback is self for callback in trainer.callbacks):  # else another callback forwards the hooks
            for hook in _TRAINING_HOOKS:
                if getattr(type(self), hook) is getattr(SanityCallback, hook):
                    vars(self).setdefault(hook, None)

    def _remove_shadow(self) -> None:
        shadow, self._shadow = self._shadow, None
        if shadow:
            shadow.remove()

    def _leave(self) -> None:
        self._remove_shadow()
        run, self.run_ = self.run_, None
        if run:
            run.stop_watching()
        for hook in _TRAINING_HOOKS:
            if vars(self).get(hook, ...) is None:
                del vars(self)[hook]

    def _transient(self) -> set[str]:
        return {*super()._transient(), "_shadow", *_TRAINING_HOOKS}


def automatic_callbacks() -> list[SanityCallback]:
    """One callback for the Trainer that is being built, unless it has one."""
    for frame in islice(outward(sys._getframe()), 6):  # Lightning does not tell a factory which Trainer asks
        if frame.f_code.co_name == "on_trainer_init":
            trainer = getattr(frame.f_locals.get("self"), "trainer", None)
            if _first_in_charge(getattr(trainer, "callbacks", ())):
                return []
    callback = SanityCallback()
    callback._is_automatic = True
    return [callback]


def _first_in_charge(callbacks: Any) -> SanityCallback | None:
    ours = [callback for callback in callbacks if isinstance(callback, SanityCallback)]
    return min(ours, key=lambda callback: callback._is_automatic, default=None)


def _scene(run: Run, trainer: Any, stage: str, batch: Any, index: int | None, dataloader: int) -> Scene:
    module = trainer.lightning_module
    fetches_its_own = isinstance(batch, Iterator)  # the step takes `dataloader_iter`
    step = getattr(module, _STEPS[stage])
    is_compiled = torch_internals.is_compiled_function(getattr(step, "__func__", step))
    return Scene(
        LIGHTNING,
        {"": module},
        stage,
        None if fetches_its_own else batch,
        None if fetches_its_own else index,
        dataloader,
        device=trainer.strategy.root_device,
        optimizers=trainer.optimizers if trainer.state.fn == "fit" else (),
        scales_gradients=getattr(trainer.precision_plugin, "scaler", None) is not None,
        may_pass_gradients_on=overrides(module, "on_after_backward") or overrides(module, "on_before_optimizer_step"),
        step_is_compiled=is_compiled and not run.settings.eager_audit,
        transfer=Transfer.DONE if run.rehearsal and not lightning_data.batch_hook(trainer, stage) else Transfer.UNKNOWN,
    )


def _training_is_audited(trainer: Any, run: Run) -> bool:
    is_last = trainer.is_last_batch or 0 < trainer.max_steps <= trainer.global_step + 1
    return bool(not run.wants("train") or is_last)


def _print_summary(trainer: Any, run: Run) -> None:
    if line := run.summary():
        logging.getLogger(f"{namespace_of(trainer)}.sanity_callbacks").info("%s", line)
