"""What the watcher listens to while no step is open, within bounds on what that costs a script."""

from collections import Counter
from collections.abc import Hashable

from sanity_callbacks.loop import stack
from sanity_callbacks.loop.hooks import LoopHook

_FIRST_EVENTS, _EVENTS_AFTER_A_SIGN, _EVENTS_AFTER_AN_UPDATE = 400, 32, 20_000
_MOST_SIGNS = 100  # of one kind that lead to no step
_MOST_PLACES, _MOST_MISSED_UPDATES = 10, 3  # the second limit is for each call site
_MOST_TRIES = 3  # for each trigger, which is then no longer taken for a sign of a step
_SIGNS = LoopHook.LOADERS | LoopHook.UPDATES | LoopHook.OPTIMIZERS
_SIGNS_OF_EVALUATION = LoopHook.LOADERS | LoopHook.EVAL | LoopHook.NO_GRAD


class _Budget:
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


class Search:
    """The triggers that have led to no step, and the signs that one is near."""

    def __init__(self) -> None:
        self.budget = _Budget()
        self.has_missed_a_backward = False
        self._tries: Counter[Hashable] = Counter()
        self._signs_of_evaluation = LoopHook.NONE  # since the training step

    def may_try(self, trigger: Hashable) -> bool:
        return self._tries[trigger] < _MOST_TRIES

    def note_failed_try(self, trigger: Hashable, is_final: bool) -> None:
        self._tries[trigger] += _MOST_TRIES if is_final else 1

    def step_found(self) -> None:
        self._tries.clear()

    def renew_budget(self) -> None:
        self.budget = _Budget()

    def note_missed_backward(self) -> bool:
        """Search afresh. Returns whether to open a step here, since the loop has no module or loader to show one."""
        has_no_other_trigger, self.has_missed_a_backward = not self._tries, True
        if looks_again := self.budget.note_missed_update(LoopHook.BACKWARD):
            self._tries.clear()
        return looks_again and has_no_other_trigger

    def expect_evaluation(self, sign: LoopHook) -> None:
        self._signs_of_evaluation |= sign if self.may_try(sign) else LoopHook.NONE

    def give_up_evaluation(self) -> None:
        """Count the current signs of evaluation as false alarms, since no evaluation has followed them."""
        self._tries.update(self._signs_of_evaluation)
        self._signs_of_evaluation = LoopHook.NONE

    def hooks(self, wants_training: bool, wants_evaluation: bool) -> LoopHook:
        """The hooks for the search. Between training and evaluation, none stays on what each step calls."""
        is_near = wants_training or (wants_evaluation and self._signs_of_evaluation)
        if is_near and not self.budget.has_run_out:
            return LoopHook.ALL
        if wants_training:
            return self.budget.signs
        return LoopHook(sum(sign.value for sign in _SIGNS_OF_EVALUATION if wants_evaluation and self.may_try(sign)))
