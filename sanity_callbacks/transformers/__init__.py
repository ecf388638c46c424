"""The callback for Hugging Face's `Trainer` and its subclasses."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from sanity_callbacks.render import missing_framework
from sanity_callbacks.report import Report

try:
    from transformers import TrainerCallback
except ModuleNotFoundError as error:
    if str(error.name).partition(".")[0] != "transformers":
        raise
    raise missing_framework("transformers", "transformers", "transformers accelerate") from error

from sanity_callbacks.config.options import is_off, lists_options
from sanity_callbacks.introspect.patches import patch_for_life
from sanity_callbacks.outputs.console import warn
from sanity_callbacks.session.callback import AuditingCallback
from sanity_callbacks.transformers import internals

if TYPE_CHECKING:
    from sanity_callbacks.transformers.adapter import TrainerRun

__all__ = ["SanityCallback"]

_automatic_callbacks: "WeakKeyDictionary[Any, SanityCallback]" = WeakKeyDictionary()  # by Trainer


@lists_options
class SanityCallback(AuditingCallback, TrainerCallback):
    """Audits the first batch of training, and of each evaluation and prediction set, and scans the data."""

    # No hook comes before an evaluation or after an error, so the Trainer's two loops are wrapped.

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not is_off(self) and (trainer := internals.calling_trainer()):
            _wrap_loops(trainer)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Join a training that is not audited yet. After `add_callback`, this is the first hook that is called."""
        if (trainer := internals.calling_trainer()) and not _run_of(trainer):
            self.on_init_end(args, state, control)
            self.start(trainer, "fit").join_training()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if (run := _run_of(internals.calling_trainer())) and run.has_joined_late:
            run.end()

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer = internals.calling_trainer()
        if trainer and not is_off(self) and _wrap_loops(trainer) and not self.report_:
            warn("this evaluation was not audited: pass the callback in `Trainer(callbacks=[...])`")

    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any, **kwargs: Any) -> None:
        self.on_evaluate(args, state, control)

    def start(self, trainer: Any, task: str) -> "TrainerRun":
        from sanity_callbacks.transformers.adapter import TrainerRun  # the engine loads with the first run

        run = TrainerRun(self, trainer, task)
        self.report_ = run.report
        return run


def _run_of(trainer: Any) -> "TrainerRun | None":
    from sanity_callbacks.transformers.adapter import TrainerRun

    return TrainerRun.running.get(id(trainer))


def _wrap_loops(trainer: Any) -> bool:
    """Wrap the Trainer's training and evaluation loops. Returns False if they were wrapped already."""
    patch_for_life(trainer, internals.TRAINING_LOOP, train)
    patch_for_life(trainer, internals.LOAD_CHECKPOINT, resume)
    return patch_for_life(trainer, "evaluation_loop", evaluate)


def _active_callback(trainer: Any, is_automatic: bool) -> SanityCallback | None:
    given = (callback for callback in trainer.callback_handler.callbacks if isinstance(callback, SanityCallback))
    callback = next(given, None)
    return callback or (_automatic_callbacks.setdefault(trainer, SanityCallback()) if is_automatic else None)


def callback_of(trainer: Any) -> AuditingCallback | None:
    if run := _run_of(trainer):  # its callback is off the list meanwhile
        return run.callback
    return _active_callback(trainer, is_automatic=False) or _automatic_callbacks.get(trainer)


def train(loop: Callable[..., Any], trainer: Any, /, *args: Any, is_automatic: bool = False, **kwargs: Any) -> Any:
    """Run the Trainer's training loop under the audit."""
    if (run := _run_of(trainer)) and run.has_joined_late:  # it missed the error that ended it
        run.end()
    if _run_of(trainer) or not (callback := _active_callback(trainer, is_automatic)):
        return loop(trainer, *args, **kwargs)
    with callback.start(trainer, "fit"), _unregistered(callback, trainer.callback_handler):
        return loop(trainer, *args, **kwargs)


def resume(load: Callable[..., Any], trainer: Any, /, *args: Any, is_automatic: bool = False, **kwargs: Any) -> Any:
    """Load a checkpoint, which the Trainer does before its loop begins, and explain any error."""
    try:
        return load(trainer, *args, **kwargs)
    except Exception as error:
        if not _run_of(trainer) and (callback := _active_callback(trainer, is_automatic)):
            from sanity_callbacks.transformers.adapter import explain_setup

            callback.report_ = explain_setup(callback, trainer, error) or callback.report_
        raise


@contextmanager
def _unregistered(callback: SanityCallback, handler: Any) -> Iterator[None]:
    """Take the callback off the Trainer's list for the block, which saves several empty hook calls at every step."""
    if type(callback) is not SanityCallback or callback not in handler.callbacks:  # a subclass may have its own
        yield
        return
    place = handler.callbacks.index(callback)
    del handler.callbacks[place]
    try:
        yield
    finally:
        handler.callbacks.insert(place, callback)


def evaluate(loop: Callable[..., Any], trainer: Any, /, *args: Any, is_automatic: bool = False, **kwargs: Any) -> Any:
    """Run the Trainer's evaluation loop under the audit: that of the training around it, or else one of its own."""
    evaluation = internals.evaluation_asked_for(args, kwargs)
    if run := _run_of(trainer):
        with run.evaluating(evaluation):
            return loop(trainer, *args, **kwargs)
    if not (callback := _active_callback(trainer, is_automatic)):
        return loop(trainer, *args, **kwargs)
    earlier = callback.report_ if internals.has_evaluated_another_set(trainer) else None
    try:
        with callback.start(trainer, evaluation.task) as run, run.evaluating(evaluation):
            return loop(trainer, *args, **kwargs)
    finally:
        if earlier and callback.report_:
            callback.report_ = _joined(earlier, callback.report_)


def _joined(earlier: Report, later: Report) -> Report:
    """One report for the sets of one `evaluate`, each of which has been a run of its own."""
    lists = {name: getattr(earlier, name) + getattr(later, name) for name in ("findings", "remarks", "skipped")}
    counts = {name: getattr(earlier, name) + getattr(later, name) for name in ("checks", "scanned_rows")}
    return replace(later, **lists, **counts, batches=dict(Counter(earlier.batches) + Counter(later.batches)))
