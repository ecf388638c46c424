"""Bounds what the search for a step costs a script that runs its models for long without training."""

from sanity_callbacks.loop import stack

_FIRST_EVENTS, _EVENTS_AFTER_A_SIGN, _EVENTS_AFTER_A_BACKWARD = 400, 32, 20_000
_MOST_SIGNS = 10


class Patience:
    """How many more batches and model calls may pass before the watcher stops listening to them."""

    def __init__(self) -> None:
        self._events_left = _FIRST_EVENTS
        self._signs: set[stack.Place] = set()

    @property
    def has_run_out(self) -> bool:
        return self._events_left <= 0

    def spend(self) -> None:
        self._events_left -= 1

    def reset(self) -> None:
        self._events_left = _FIRST_EVENTS

    def note_sign(self) -> None:
        """The script has done something that may begin a training. Each of its lines counts once."""
        may_count = self._events_left < _EVENTS_AFTER_A_SIGN and len(self._signs) < _MOST_SIGNS
        if may_count and (place := stack.place()) not in self._signs:
            self._signs.add(place)
            self._events_left = _EVENTS_AFTER_A_SIGN

    def note_missed_update(self) -> None:
        """It does train, and its step may be very long."""
        self._events_left = _EVENTS_AFTER_A_BACKWARD
