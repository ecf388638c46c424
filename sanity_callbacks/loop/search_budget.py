"""Bounds what the search for a step costs a script that runs its models for long without training."""

from collections import Counter

from sanity_callbacks.loop import stack
from sanity_callbacks.loop.hooks import LoopHook

_FIRST_EVENTS, _EVENTS_AFTER_A_SIGN, _EVENTS_AFTER_AN_UPDATE = 400, 32, 20_000
_MOST_SIGNS = 100  # of one kind that lead to no step
_MOST_PLACES, _MOST_MISSED_UPDATES = 10, 3  # the second limit is for each call site
_SIGNS = LoopHook.LOADERS | LoopHook.UPDATES | LoopHook.OPTIMIZERS


class SearchBudget:
    """How many more batches and model calls may pass before the watcher listens only for signs of a training."""

    def __init__(self) -> None:
        self.signs = _SIGNS  # the hooks that are still worth listening to
        self._events_left = _FIRST_EVENTS
        self._sign_counts: Counter[LoopHook] = Counter()
        self._places: set[stack.Place] = set()
        self._missed: Counter[stack.Place] = Counter()

    @property
    def has_run_out(self) -> bool:
        return self._events_left <= 0

    def spend(self) -> None:
        self._events_left -= 1

    def note_sign(self, sign: LoopHook, may_train: bool) -> None:
        """Top up the budget after an event that may begin a training. Each call site does that once."""
        self._count(sign)
        may_count = may_train and self._events_left < _EVENTS_AFTER_A_SIGN and len(self._places) < _MOST_PLACES
        if may_count and (place := stack.place()) not in self._places:
            self._places.add(place)
            self._events_left = _EVENTS_AFTER_A_SIGN

    def note_missed_update(self, sign: LoopHook) -> bool:
        """Whether to search again, with a budget for a very long step. A line that is missed often trains no model."""
        self._count(sign)
        self._missed[place := stack.place()] += 1
        is_worth_it = self._missed[place] <= _MOST_MISSED_UPDATES
        self._events_left = _EVENTS_AFTER_AN_UPDATE if is_worth_it else 0
        return is_worth_it

    def _count(self, sign: LoopHook) -> None:
        self._sign_counts[sign] += self.has_run_out
        if self._sign_counts[sign] >= _MOST_SIGNS:
            self.signs &= ~sign
