"""Brings a training to its audited batches quickly, for `sanity-callbacks check`."""

from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback


class Shortener(TrainerCallback):
    """Calls `stop` once training and evaluation have had their batches. It comes last, to overrule any saving."""

    def __init__(self, trainer: Any, needs_more: Callable[[str], bool], stop: Callable[[], None]) -> None:
        self._needs_more, self._stop = needs_more, stop
        self._can_evaluate = trainer.eval_dataset is not None
        self._steps = 0
        self._has_trained = False
        trainer.args.save_strategy = type(trainer.args.save_strategy)("no")  # "best" saves past every hook
        trainer.add_callback(self)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._steps += 1
        self._has_trained = control.should_training_stop or (self._steps > 1 and not self._needs_more("train"))
        control.should_save, control.should_evaluate = False, self._has_trained
        if self._has_trained and not (self._can_evaluate and self._needs_more("validation")):
            self._stop()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_save = control.should_evaluate = False
        if control.should_training_stop:
            self._stop()

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._has_trained and not self._needs_more("validation"):
            self._stop()

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_save = False
        if self._has_trained:
            self._stop()
