"""Notices a loop that fetches ahead of its step, and by how many batches."""

from collections import deque
from typing import Any

from sanity_callbacks.loop.candidate import Batch, Candidate
from sanity_callbacks.loop.taps import Feed

_MOST_BATCHES_AHEAD = 3


class Prefetching:
    """Compares a model's inputs with the batches that no model has had yet."""

    def __init__(self) -> None:
        self._unused: deque[Batch] = deque(maxlen=_MOST_BATCHES_AHEAD)
        self._lags: dict[int, int] = {}  # by the id of the loader

    def lag_of(self, feed: Feed) -> int:
        return self._lags.get(id(feed.loader()), 0)

    def note_passed_over(self, step: Candidate) -> None:
        """The loop fetches again before this has become a step."""
        if _has_one_unused_batch(step):
            self._unused.append(step.batch_as_left())

    def earlier_source(self, step: Candidate | None, inputs: Any) -> Batch | None:
        """The batch that a model's inputs come from, if it was fetched before the step's own."""
        earlier = [*self._unused]
        self._unused.clear()
        if not (step and earlier and _has_one_unused_batch(step)):
            return None
        (latest,) = step.batches
        if source := step.source_of(inputs, [batch for batch in earlier if batch.feed is latest.feed]):
            self._lags[id(latest.feed.loader())] = latest.number - source.number
        return source


def _has_one_unused_batch(step: Candidate) -> bool:
    return len(step.batches) == 1 and not step.has_called_a_model
