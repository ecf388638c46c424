"""Translates one run of a Hugging Face Trainer for the engine."""

import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import TracebackType
from typing import Any, ClassVar, Self

import torch
from torch import nn

from sanity_callbacks.config.options import Options
from sanity_callbacks.introspect.patches import Patches
from sanity_callbacks.observe.blind_spots import runs_replicas
from sanity_callbacks.report import Report
from sanity_callbacks.session.callback import AuditingCallback
from sanity_callbacks.session.session import Session
from sanity_callbacks.step.adapter import Adapter, LoaderInfo, StepInfo
from sanity_callbacks.transformers import internals, loaders
from sanity_callbacks.transformers.advice import advice_for
from sanity_callbacks.transformers.internals import Evaluation
from sanity_callbacks.transformers.shortening import Shortener


class _Setup(Adapter):
    """What a Trainer does before its loop."""

    name = "the Trainer"
    packages = frozenset({
        "accelerate", "transformers.trainer", "transformers.trainer_seq2seq", "transformers.trainer_callback",
    })  # fmt: skip

    def __init__(self, trainer: Any) -> None:
        self._trainer_ref, self.advice = weakref.ref(trainer), advice_for(trainer)

    @property
    def _trainer(self) -> Any:
        return self._trainer_ref()

    def failed_step(self, error: BaseException) -> StepInfo:
        return StepInfo({"": self._trainer.model})


def explain_setup(options: Options, trainer: Any, error: BaseException) -> Report | None:
    return Session.explain(options, _Setup(trainer), "setup", error)


class TrainerRun(_Setup):
    """One `train`, `evaluate` or `predict`. As a context manager, it ends with its block."""

    running: ClassVar[dict[int, "TrainerRun"]] = {}  # by the Trainer's id

    def __init__(self, callback: AuditingCallback, trainer: Any, task: str) -> None:
        super().__init__(trainer)
        self.callback, self._is_fit = callback, task == "fit"
        self._patches, self._training_step, self._foreign_loop = Patches(), Patches(), Patches()
        self._evaluation: Evaluation | None = None
        self._evaluation_sets: dict[str, int] = {}
        self.has_joined_late = False
        self._session = Session.start(callback, self, task)
        self.report = self._session.report if self._session else None

    def __enter__(self) -> Self:
        with self._ending_on_error():
            self.running[id(self._trainer)] = self
            if session := self._session:
                session.begin(self._info(None))
                if self._is_fit:
                    self._audit_next(session, self._training_step, "training_step", "train", 0)
                    self._patches.add(self._trainer, "log", partial(_log, session))
                    if internals.has_a_foreign_loop(self._trainer):
                        self._foreign_loop.add(nn.Module, "__call__", partial(self._audit_forward, session))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.end(error)

    def join_training(self) -> None:
        """Start auditing a training loop that is running already, by wrapping a method that it has yet to call."""
        self.has_joined_late = True
        self.__enter__()  # first, so that the audited step lies inside the part
        self._patches.add(self._trainer, internals.part_of_the_loop(self._trainer), self._run_part)

    def end(self, error: BaseException | None = None) -> None:
        self._foreign_loop.remove()
        self._training_step.remove()
        self._patches.remove()
        self.running.pop(id(self._trainer), None)
        try:
            if self._session:
                self._session.end(error)
        finally:
            self._session = None

    @contextmanager
    def evaluating(self, evaluation: Evaluation) -> Iterator[None]:
        if self._session is None or self._evaluation is not None:  # the Trainer and its class may both be wrapped
            yield
            return
        number = self._evaluation_sets.setdefault(evaluation.name, len(self._evaluation_sets))
        self._evaluation = evaluation
        try:
            with self._ending_on_error(), Patches() as patches:
                self._audit_next(self._session, patches, "prediction_step", evaluation.stage, number)
                yield
        finally:
            self._evaluation = None

    @contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.end(error)
            raise

    def _run_part(self, part: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._ending_on_error():
            return part(*args, **kwargs)

    def _audit_next(self, session: Session, patches: Patches, method: str, stage: str, number: int) -> None:
        """Wrap the Trainer's step for as long as the session follows its loader."""

        def audited_step(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if stage == "train":
                self._foreign_loop.remove()
            index = internals.running_batch_index()
            batch = kwargs.get("inputs", args[1] if len(args) > 1 else None)
            try:
                if not session.batch_begins(stage, batch, index, number):
                    return step(*args, **kwargs)
                info = self._info(stage, batch, index, number)
                info.has_replicas = runs_replicas(kwargs.get("model", args[0] if args else None))
                with session.step(info) as audit:
                    output = step(*args, **kwargs)
                    if stage != "train" and isinstance(output, tuple) and output:
                        audit.returned(output[0], trained=False)
            finally:
                if not session.follows(stage, number):
                    patches.remove()
            if stage == "train":
                session.summarize()
            return output

        if session.follows(stage, number):
            patches.add(self._trainer, method, audited_step)

    def _audit_forward(
        self, session: Session, call: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Audit the model's first training call, in a loop that another library has put in the Trainer's place."""
        is_the_model = model is self._trainer.model or model is self._trainer.model_wrapped
        if not is_the_model or self._evaluation or not torch.is_grad_enabled():
            return call(model, *args, **kwargs)
        self._foreign_loop.remove()
        self._training_step.remove()
        batch, index = kwargs or (args[0] if len(args) == 1 else args), internals.running_batch_index()
        session.batch_begins("train", batch, index)
        why = "the Trainer's loop has been replaced; `target` and `num_classes` check labels that the model gets"
        session.skip("the step outside the model's `forward`", why)
        with session.step(self._info("train", batch, index)):
            output = model(*args, **kwargs)
        session.summarize()
        return output

    def failed_step(self, error: BaseException) -> StepInfo:
        stage = self._evaluation.stage if self._evaluation else "train"
        number = self._evaluation_sets[self._evaluation.name] if self._evaluation else 0
        batch, index = internals.failed_batch(error)
        info = self._info(stage, batch, index, number)
        if self._is_fit and internals.has_failed_after_a_step(error):
            info.epoch = _epoch(self._trainer.state.epoch or 0, is_counted=True)
        return info

    def _info(self, stage: str | None, batch: Any = None, index: int | None = None, number: int = 0) -> StepInfo:
        trainer, settings = self._trainer, self._trainer.args
        optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)  # from inside accelerate's wrapper
        is_eager = self._session is not None and self._session.settings.eager_audit
        return StepInfo(
            {"": trainer.model},
            stage,
            batch,
            index,
            number,
            epoch=_epoch(trainer.state.epoch or 0, stage not in (None, "train")) if self._is_fit else None,
            device=settings.device,
            optimizers=[optimizer] if self._is_fit and optimizer is not None else (),
            scales_gradients=trainer.accelerator.scaler is not None or (settings.fp16 and trainer.is_deepspeed_enabled),
            is_resumed=trainer.state.global_step > 0,
            is_compiled=bool(settings.torch_compile) and not is_eager,
        )

    def loaders(self, stage: str, dataloader: int) -> list[LoaderInfo]:
        if stage == "train":
            return loaders.of_training(self._trainer)
        return [loaders.of_evaluation(self._trainer, self._evaluation)] if self._evaluation else []

    def all_loaders(self) -> list[LoaderInfo]:
        training = self._trainer.callback_handler.train_dataloader if self._is_fit else None
        found = [LoaderInfo("train", (), training)] if training is not None else []
        return found + ([loaders.of_evaluation(self._trainer, self._evaluation)] if self._evaluation else [])

    def epoch(self) -> int:
        return _epoch(self._trainer.state.epoch or 0, is_counted=False)

    def run_devices(self) -> Iterable[Any]:
        return self._trainer.args.device, self._trainer.accelerator.device

    def shorten_run(self, batches: int, stop: Callable[[], None]) -> None:
        def needs_more(stage: str) -> bool:
            return self._session is not None and self._session.needs_more(stage)

        Shortener(self._trainer, needs_more, stop)


def _log(session: Session, log: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Let the Trainer log, and pass on the gradient norm that it has read for that."""
    logs = args[0] if args else kwargs.get("logs")
    norm = logs.get("grad_norm") if isinstance(logs, dict) else None
    result = log(*args, **kwargs)
    if isinstance(norm, float):
        session.gradient_norm_read(norm)
    return result


def _epoch(progress: float, is_counted: bool) -> int:
    """The epoch's index. The Trainer counts finished epochs, so what follows the first one's last step comes at 1.0."""
    return max(math.ceil(progress) - 1, 0) if is_counted else int(progress)
