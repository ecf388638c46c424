"""Keeps the loss of each backward pass, unread, with one call at each step and in bounded memory."""

import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from threading import RLock, get_ident
from typing import Any, NamedTuple

from sanity_callbacks.introspect import graph_internals
from sanity_callbacks.introspect.compiler_internals import never_compiled
from sanity_callbacks.introspect.graph_internals import MAKE_GRADS, running_backward_id
from sanity_callbacks.introspect.loader_internals import batches_served
from sanity_callbacks.observe.loader_watch import Pass

_RECENT = 16
# The one number that `mse_loss` and some others return still owns the memory of all their terms.
_MOST_BYTES, _LEAST_CHARGED, _LARGEST_KEPT = 2**20, 2**10, 2**15


@dataclass(eq=False)
class Epoch:
    """One pass over the training data, or the whole run if it shows none."""

    index: int | None
    start: int  # the number of its first backward pass
    loader_pass: Pass | None = None
    end: int | None = None


class Entry(NamedTuple):
    """One backward pass."""

    number: int  # in the run
    loss: Any  # a detached tensor or a float; None if it is no single number, or too large to keep
    epoch: Epoch
    served: int | None  # batches that had left the loader
    rate: Any  # of the optimizer's first group


def _nothing() -> None:
    return None


class LossLog:
    """The latest losses, and those since `clear` at a stride that doubles whenever they outgrow their room."""

    def __init__(self) -> None:
        self.count = self.cleared_at = self.next_spaced = 0
        self.epoch = Epoch(None, 0)
        self.iterator: Callable[[], Any] = _nothing
        self.optimizer: Callable[[], Any] = _nothing
        self.keeps_losses = True
        # Of one number, by `torch.autograd.grad`. To tell those apart takes time, which most runs can be spared.
        self.expects_other_passes, self.has_seen_other_passes = True, False
        self.recent: deque[tuple[Any, ...]] = deque(maxlen=_RECENT)
        self.spaced: list[tuple[Any, ...]] = []
        self.stride = 1
        self._earlier: list[tuple[Any, ...]] = []  # the run's first, and the last before `clear`

    def start(self) -> None:
        """Log this thread's backward passes, unless a run that starts inside this one does."""
        with _lock:
            _started.setdefault(self, get_ident())
            _install()

    def stop(self) -> None:
        with _lock:
            _started.pop(self, None)
            _install()
        self.recent.clear()
        self.clear()
        self._earlier = []

    def begin_epoch(self, index: int | None, loader_pass: Pass | None) -> None:
        self.epoch.end = self.count
        self.epoch = Epoch(index, self.count, loader_pass)
        self.iterator = loader_pass.iterator if loader_pass else _nothing

    def clear(self) -> None:
        """Make room after a look has found the run healthy."""
        self._earlier = [*(self._earlier or self.spaced)[:1], *self.recent]
        self.spaced, self.stride, self.cleared_at = [], 1, self.count
        self.next_spaced = self.count

    @property
    def is_started(self) -> bool:
        return self in _started

    def latest(self, count: int) -> list[Entry]:
        return [Entry(*kept) for kept in [*self.recent][-count:]]

    def entries(self) -> list[Entry]:
        """All that is kept, oldest first."""
        by_number = {kept[0]: kept for kept in (*self._earlier, *self.spaced, *self.recent)}
        return [Entry(*by_number[number]) for number in sorted(by_number)]


_started: dict[LossLog, int] = {}  # with the thread of each
_by_thread: dict[int, LossLog] = {}
_lock = RLock()


def _install() -> None:
    """Hook backward while any log is started. A `Patch` would take two calls at each step."""
    global _by_thread
    _by_thread = {thread: log for log, thread in _started.items()}
    graph_internals.route_make_grads(
        _log_and_make_grads if _started and graph_internals.IS_MAKE_GRADS_KNOWN else MAKE_GRADS
    )


@never_compiled
def _log_and_make_grads(outputs: Any, grads: Any, is_grads_batched: bool) -> Any:
    """It runs at every step, where each call of a built-in function costs a thousandth of a small one."""
    log = _by_thread.get(get_ident())
    if log is None or not grads:
        return MAKE_GRADS(outputs, grads, is_grads_batched)
    is_one_number = grads[0] is None  # or else torch is about to raise
    if not is_one_number or log.expects_other_passes:
        # `torch.autograd.grad` comes here too, and so does the inner pass of a reentrant checkpoint.
        if sys._getframe(1).f_code.co_name != "backward" or running_backward_id() != -1:
            log.has_seen_other_passes |= is_one_number
            return MAKE_GRADS(outputs, grads, is_grads_batched)
    loss: Any = None
    size = _LEAST_CHARGED
    try:
        if is_one_number and log.keeps_losses:
            given = outputs[0]
            if (held := given.untyped_storage().nbytes()) <= 8:
                loss = given.data
            elif given.is_cpu and not given.ndim:  # on the host, its value is to be had without waiting
                loss = given.tolist()
            elif held <= _LARGEST_KEPT and given.numel() == 1:
                loss, size = given.data, max(held, size)
        rate = log.optimizer().param_groups[0]["lr"]
    except Exception:  # the loss has no storage, or there is no optimizer
        rate = None
    iterator, number = log.iterator(), log.count
    served = None if iterator is None else batches_served(iterator)
    entry = number, loss, log.epoch, served, rate if type(rate) is float else None
    log.count = number + 1
    log.recent.append(entry)
    if number >= log.next_spaced:
        log.spaced.append(entry)
        while len(log.spaced) * size > _MOST_BYTES:
            del log.spaced[-2::-2]
            log.stride *= 2
        log.next_spaced = number + log.stride
    return MAKE_GRADS(outputs, grads, is_grads_batched)
