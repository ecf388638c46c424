"""Tells which passes of a run's loaders are its training epochs, and marks them in the log of losses."""

import torch

from sanity_callbacks.introspect.best_effort import best_effort
from sanity_callbacks.observe.loader_watch import LoaderWatch, Pass
from sanity_callbacks.observe.loss_log import LossLog
from sanity_callbacks.step.view import Step

_LEAST_STEPS_BETWEEN_LOOKS = 100  # where each step takes the first batch of a new pass


class Epochs:
    """Follows the loader that fed the first training step, or the first of several, and those that take its place."""

    def __init__(self, first: Step, loaders: LoaderWatch, log: LossLog) -> None:
        self._adapter = adapter = first.adapter
        self._log, self._models, self._is_plain_loop = log, first.info.roots, first.info.is_stage_guessed
        feeding = [known for known in adapter.all_loaders() or adapter.loaders("train", 0) if known.stage == "train"]
        self._first_dataset = id(getattr(feeding[0].loader, "dataset", None)) if feeding else None
        self._pass = next((one for one in loaders.passes() if one.dataset_id == self._first_dataset), None)
        self._first_line = self._pass.begun_at if self._pass else None
        self._numbers_batches = len(feeding) == 1
        self.ahead = 0  # batches that the loader has served beyond the step's own, at most
        if self._pass and self._pass.is_under_way:
            number = feeding[0].batch_number if first.info.is_stage_guessed else first.info.batch_index
            self.ahead = max(self._pass.served + self._pass.batches_skipped - 1 - (number or 0), 0)
        self._count, self._has_put_off_a_look = 0, False
        self._began_in_train_mode = self._is_in_train_mode()
        self._mark(self._pass)

    @best_effort(False)
    def begin(self, loader_pass: Pass | None, steps_since_look: int) -> bool:
        """Mark the start of an epoch, if this may be one. Returns whether a look is due."""
        if not (self._may_be_for_training(loader_pass) if loader_pass else self._pass is None):
            return False
        steps, earlier = self._log.count - self._log.epoch.start, self._pass
        self._count += bool(steps)
        self._pass = loader_pass
        self._mark(loader_pass)
        # An evaluation may come before a roll-back. If steps have followed a doubtful pass, the next is no such one.
        is_familiar = loader_pass is None or earlier is None or self._is_like(loader_pass, earlier)
        is_doubtful = self._is_plain_loop and (self._is_set_for_evaluation() or not is_familiar)
        self._has_put_off_a_look = is_doubtful and not (self._has_put_off_a_look and steps)
        is_one_draw = steps == 1 and earlier is not None and not earlier.is_used_up
        return not self._has_put_off_a_look and (not is_one_draw or steps_since_look >= _LEAST_STEPS_BETWEEN_LOOKS)

    def _is_in_train_mode(self) -> bool:
        return not self._models or any(model.training for model in self._models.values())

    def _is_set_for_evaluation(self) -> bool:
        return self._began_in_train_mode and not self._is_in_train_mode()

    def _may_be_for_training(self, begun: Pass) -> bool:
        if self._pass is None or not torch.is_grad_enabled():
            return False
        if not self._is_plain_loop:
            training = (known.loader for known in self._adapter.all_loaders() if known.stage == "train")
            return begun.dataset_id == id(getattr(next(training, None), "dataset", None))
        is_over = self._numbers_batches and (self._pass.is_used_up or not self._pass.is_under_way)
        is_same = begun.dataset_id in (self._pass.dataset_id, self._first_dataset)
        return is_same or (is_over and not self._is_set_for_evaluation())

    def _is_like(self, begun: Pass, earlier: Pass) -> bool:
        """Whether the pass has the data of an earlier training pass, or begins at the same line."""
        return begun.dataset_id in (earlier.dataset_id, self._first_dataset) or begun.begun_at == self._first_line

    def _mark(self, loader_pass: Pass | None) -> None:
        index = self._adapter.epoch()
        if self._is_plain_loop and (index is None or loader_pass is None):
            index = self._count if loader_pass else None
        self._log.begin_epoch(index, loader_pass if self._numbers_batches else None)
