"""Translates one run of a Lightning Trainer for the engine."""

import logging
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from sanity_callbacks.config.options import Options
from sanity_callbacks.introspect import device_errors, torch_internals
from sanity_callbacks.introspect.patches import Patches
from sanity_callbacks.lightning import internals, loaders
from sanity_callbacks.lightning.loaders import overrides
from sanity_callbacks.lightning.namespaces import namespace_of
from sanity_callbacks.lightning.shortening import Shortener
from sanity_callbacks.render import counted
from sanity_callbacks.report import Report
from sanity_callbacks.session.session import Session
from sanity_callbacks.step.adapter import Adapter, FrameworkState, LoaderInfo, StepInfo, Transfer

_STEPS = {"train": "training_step", "validation": "validation_step", "test": "test_step", "predict": "predict_step"}
_STAGES = {"sanity_check": "validation", "validate": "validation"}
_ADVICE = {
    "return-loss": 'return the loss, or a dict that holds it under "loss"',
    "use-run-device": "use `self.device`, or leave the move to Lightning",
    "allow-unused": 'use `Trainer(strategy="ddp_find_unused_parameters_true")`',
    "move-model": 'let Lightning move the model and the batch: `Trainer(accelerator="{accelerator}")`',
    "move-batch": "return tensors, dicts or dataclasses from the loader, or give the batch a `to(device)` method",
    "tame-updates": "lower the learning rate or warm it up for longer, and clip: `Trainer(gradient_clip_val=1.0)`",
    "smaller-batch": "use a smaller batch, and `Trainer(accumulate_grad_batches=...)` to make up for it",
    "checkpoint-activations": 'use activation checkpointing or `Trainer(precision="bf16-mixed")`',
    "evaluate-without-gradients": "turn gradients on only around what needs them, and leave the rest to `no_grad`",
    "release-_predictions": "pass `return_predictions=False`, and save each batch with a `BasePredictionWriter`",
    "use-model-output": "compute it from the model; to skip a batch, return None",
}


class LightningRun(Adapter):
    """One `fit`, `validate`, `test` or `predict`."""

    name = "Lightning"
    packages = frozenset({"lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities"})
    advice = _ADVICE
    session: Session

    def __init__(self, trainer: Any) -> None:
        self._trainer_ref = weakref.ref(trainer)
        self._next_step, self._loops = Patches(), Patches()
        self._has_ended = False
        self.finished_loaders: set[tuple[str, int]] = set()

    @property
    def _trainer(self) -> Any:
        return self._trainer_ref()

    @classmethod
    def start(cls, options: Options, trainer: Any, task: str) -> "LightningRun | None":
        run = cls(trainer)
        session = Session.start(options, run, task, trainer.global_rank if trainer.world_size > 1 else None)
        if session is None:
            return None
        run.session = session
        run._loops.add_for_one_call(trainer, internals.RUN_STAGE, run._run_loops)
        if not any(callback is options for callback in trainer.callbacks):  # another one forwards some of its hooks
            run._loops.add_for_one_call(trainer, internals.TEAR_DOWN, run._end_after)
        session.begin(StepInfo({"": trainer.lightning_module}, device=trainer.strategy.root_device))
        return run

    @classmethod
    def explain_setup(cls, options: Options, trainer: Any, error: BaseException) -> Report | None:
        return Session.explain(options, cls(trainer), "setup", error)

    def batch_starts(self, stage: str, batch: Any, index: int, dataloader: int) -> None:
        """Wrap the strategy's step if this batch is to be audited. No hook is certain to run after a batch starts."""
        self._next_step.remove()  # unused, if the module's hook skipped the batch before
        if self.session.batch_begins(stage, batch, index, dataloader):
            audited_step = partial(self._audit_step, stage, index, dataloader)
            self._next_step.add_for_one_call(self._trainer.strategy, _STEPS[stage], audited_step)
        elif not self.session.follows(stage, dataloader):
            self.finished_loaders.add((stage, dataloader))

    def training_batch_ended(self) -> bool:
        """Tell the session that a training batch has ended. Returns whether later ones need no hook."""
        self.finished_loaders.clear()  # its scan may have found a suspect row in one of them
        self.session.training_batch_ended()
        self.session.summarize()
        return not (self.session.needs_more("train") or self.session.follows("train"))

    def end(self, error: BaseException | None) -> None:
        """End the session. Several hooks may report the same end."""
        if self._has_ended:
            return
        self._has_ended, known = True, len(getattr(error, "__notes__", ()))
        self._next_step.remove()
        self._loops.remove()
        self.session.end(error)
        if error and device_errors.is_device_error(error) and (notes := getattr(error, "__notes__", [])[known:]):
            Patches().add_for_one_call(self._trainer, internals.TEAR_DOWN, partial(_tear_down_with_notes, notes))

    def _run_loops(self, run_loops: Callable[[], Any]) -> Any:
        """Run the loops, and end on an error. A spawned process gets no `on_exception`, nor do we if another raises."""
        try:
            return run_loops()
        except BaseException as error:
            self.end(error)
            raise

    def _end_after(self, tear_down: Callable[[], None]) -> None:
        tear_down()
        self.end(None)

    def failed_step(self, error: BaseException) -> StepInfo:
        trainer = self._trainer
        running = getattr(trainer.state.stage, "value", None)
        stage = _STAGES.get(running or "", running)
        if stage not in _STEPS or not hasattr(self, "session"):
            return StepInfo({"": trainer.lightning_module}, device=trainer.strategy.root_device)
        return self._info(stage, *internals.failed_batch(trainer, error))

    def _audit_step(
        self, stage: str, index: int, dataloader: int, step: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        module = self._trainer.lightning_module
        with self.session.step(self._info(stage, args[0] if args else None, index, dataloader)) as audit:
            output = step(*args, **kwargs)
            if stage != "predict":
                trained = stage == "train" and module.automatic_optimization and not overrides(module, "backward")
                audit.returned(output.get("loss") if isinstance(output, Mapping) else output, trained)
        return output

    def _info(self, stage: str, batch: Any, index: int | None, dataloader: int) -> StepInfo:
        trainer, settings = self._trainer, self.session.settings
        module = trainer.lightning_module
        if isinstance(batch, Iterator):  # the step takes `dataloader_iter`
            batch = index = None
        step = getattr(module, _STEPS[stage])
        is_compiled = torch_internals.is_compiled_function(getattr(step, "__func__", step))
        is_moved_whole = settings.rehearse_gpu and not loaders.batch_hook(trainer, stage)
        gradient_hooks = ("on_after_backward", "on_before_optimizer_step")
        return StepInfo(
            {"": module},
            stage,
            batch,
            index,
            dataloader,
            trainer.current_epoch if trainer.state.fn == "fit" and not trainer.sanity_checking else None,
            device=trainer.strategy.root_device,
            optimizers=trainer.optimizers if trainer.state.fn == "fit" else (),
            scales_gradients=_scales_gradients(trainer.precision_plugin),
            may_pass_gradients_on=any(overrides(module, hook) for hook in gradient_hooks),
            is_compiled=is_compiled and not settings.eager_audit,
            is_resumed=trainer.global_step > 0,
            transfer=Transfer.DONE if is_moved_whole else Transfer.UNKNOWN,
        )

    def loaders(self, stage: str, dataloader: int) -> list[LoaderInfo]:
        found = loaders.of_step(self._trainer, stage, dataloader)
        if stage == "train" and self._trainer.enable_validation and not self.session.audited("validation"):
            waits = "there was no sanity check, so it waits for the first validation"
            found.append(LoaderInfo("validation", (), None, obstacle=waits))
        return found

    def all_loaders(self) -> list[LoaderInfo]:
        return loaders.of_run(self._trainer) if hasattr(self, "session") else []

    def epoch(self) -> int:
        return int(self._trainer.current_epoch)

    def framework_state(self, error: BaseException) -> FrameworkState:
        if not self._trainer.sanity_checking:
            return FrameworkState()
        batches = self._trainer.num_sanity_val_steps
        extent = f", on at most {counted(batches, 'batch', 'batches')}" if batches < math.inf else ""
        return FrameworkState(occasion=f"this validation is Lightning's sanity check, before any training{extent}")

    def batch_mover(self) -> tuple[Any, str]:
        return self._trainer.strategy, "batch_to_device"

    def run_devices(self) -> Iterable[Any]:
        return self._trainer.lightning_module.device, self._trainer.strategy.root_device

    def shorten_run(self, batches: int, stop: Callable[[], None]) -> None:
        Shortener(self._trainer, batches, stop, lambda: self.session.needs_more("train"))

    def is_quiet(self) -> bool:
        logger = logging.getLogger(namespace_of(self._trainer))  # `isEnabledFor` is false after any `dictConfig` too
        return logger.getEffectiveLevel() > logging.INFO or logger.manager.disable >= logging.INFO


def _tear_down_with_notes(notes: list[str], tear_down: Callable[[], None]) -> None:
    """Tear down, and copy the notes to any error that raises. On a dead device that is the last one the user reads."""
    try:
        tear_down()
    except Exception as second:
        for note in notes:
            second.add_note(note)
        raise


def _scales_gradients(precision: Any) -> bool:
    """Whether the precision plugin scales the loss. DeepSpeed does so for float16 in its engine, with no `scaler`."""
    is_deepspeed = any(cls.__name__ == "DeepSpeedPrecision" for cls in type(precision).__mro__)
    return getattr(precision, "scaler", None) is not None or (is_deepspeed and precision.precision.startswith("16"))
