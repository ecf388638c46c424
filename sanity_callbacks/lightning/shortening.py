"""Brings a fit to its audited batches quickly, for `sanity-callbacks check`."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from sanity_callbacks.lightning.namespaces import Callback, namespace_of
from sanity_callbacks.step.adapter import LEAST_CHECKED_BATCHES


class Shortener(Callback):
    """Calls `stop` once training and validation have had their batches."""

    def __init__(self, trainer: Any, batches: int, stop: Callable[[], None], needs_more: Callable[[], bool]) -> None:
        self._stop, self._needs_more = stop, needs_more
        self._has_validated = self._has_trained = False
        self._batches = 0
        trainer.num_sanity_val_steps = batches if batches > 0 else float("inf")
        trainer.callbacks = [self, *trainer.callbacks]

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        """Remove the checkpoint callbacks: the run goes on past an update, and must not overwrite the user's files."""
        checkpoint = import_module(f"{namespace_of(trainer)}.callbacks").Checkpoint
        trainer.callbacks = [callback for callback in trainer.callbacks if not isinstance(callback, checkpoint)]

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self._batches += 1
        if 0 < trainer.max_steps <= trainer.global_step:
            self._has_trained = True
        elif self._batches >= LEAST_CHECKED_BATCHES:
            self._has_trained = trainer.is_last_batch or not self._needs_more()
        has_validated = self._has_validated or not trainer.enable_validation
        if self._has_trained and has_validated:
            self._stop()
        elif self._has_trained:  # a resumed run has no sanity check
            trainer.val_check_batch = trainer.check_val_every_n_epoch = 1
        elif has_validated:
            trainer.limit_val_batches = 0

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._has_validated = True
        if self._has_trained:
            self._stop()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        """Stop the run, unless the epoch had a single batch and training needs another."""
        if self._has_trained or self._batches != 1:
            self._stop()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._stop()
