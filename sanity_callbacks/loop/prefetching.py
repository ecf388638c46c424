"""Notices a loop that fetches ahead of its step, as a prefetcher or a window of accumulation does."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from sanity_callbacks.loop.candidate import Batch, Candidate

_MOST_BATCHES_AHEAD = 256


class Prefetching:
    """Compares a model's inputs with the batches that no model has had yet."""

    def __init__(self) -> None:
        self._unused: deque[Batch] = deque(maxlen=_MOST_BATCHES_AHEAD)
        self._fetched_early: list[Batch] = []  # before the step that could have shown them to be suspect
        self._ahead: dict[int, int] = {}  # by the id of the loader

    def fetches_before_use(self, batches: Sequence[Batch]) -> int:
        """How many more batches the loop may fetch before a model gets these."""
        return max((self._ahead.get(id(batch.loader_pass.loader()), 0) for batch in batches), default=0)

    def is_one_ahead(self, loader: Any) -> bool:
        """Whether the loop fetches one batch ahead, as a prefetcher does. A window's lead changes with each step."""
        return self._ahead.get(id(loader)) == 1

    def note_passed_over(self, step: Candidate) -> None:
        """Remember the batch of a candidate that no model got before the next fetch."""
        if _has_one_unused_batch(step):
            self._unused.append(step.batch_as_left())

    def take_fetched_early(self) -> list[Batch]:
        batches, self._fetched_early = self._fetched_early, []
        return batches

    def earlier_source(self, step: Candidate | None, inputs: Any) -> Batch | None:
        """The batch that a model's inputs come from, if it was fetched before the step's own."""
        earlier = [*self._unused]
        self._unused.clear()
        if not (step and earlier and _has_one_unused_batch(step)):
            return None
        (latest,) = step.batches
        earlier = [batch for batch in earlier if batch.loader_pass is latest.loader_pass]
        if source := step.source_of(inputs, earlier):
            self._ahead[id(latest.loader_pass.loader())] = latest.number - source.number
            self._fetched_early = [batch for batch in (*earlier, step.batch_as_left()) if batch.number > source.number]
        return source


def _has_one_unused_batch(step: Candidate) -> bool:
    return len(step.batches) == 1 and not step.has_called_a_model
