"""Keeps the loss of each backward pass, unread, with one call at each step and in bounded memory."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from threading import RLock, get_ident
from typing import Any, NamedTuple

from sanity_callbacks.introspect import graph_internals
from sanity_callbacks.introspect.compiler_internals import never_compiled
from sanity_callbacks.introspect.graph_internals import MAKE_GRADS
from sanity_callbacks.introspect.loader_internals import BATCHES_SERVED
from sanity_callbacks.introspect.torch_internals import running_backward_id
from sanity_callbacks.observe.loader_watch import Pass

_MOST_KEPT, _RECENT = 1024, 16
# The one number that `mse_loss` and some others return still owns the memory of all their terms.
_MOST_BYTES, _LARGEST_KEPT = 2**21, 2**15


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

    @property
    def known_rate(self) -> float | None:
        """The rate, unless it is a tensor, which may lie on the device and has changed since."""
        return self.rate if isinstance(self.rate, float) else None


def _nothing() -> None:
    return None


class LossLog:
    """The latest losses, and before them those since `clear`, at a stride that doubles when they outgrow their room."""

    __slots__ = (
        *("_earlier", "cleared_at", "count", "epoch", "expects_other_passes", "has_seen_other_passes", "iterator"),
        *("keeps_losses", "kept", "optimizer", "room", "spaced", "stride"),
    )

    def __init__(self) -> None:
        self.count = self.cleared_at = 0
        self.epoch = Epoch(None, 0)
        self.iterator: Callable[[], Any] = _nothing
        self.optimizer: Callable[[], Any] = _nothing
        self.keeps_losses = True
        # Of one number, by `torch.autograd.grad`. To tell those apart takes time, which most runs can be spared.
        self.expects_other_passes, self.has_seen_other_passes = True, False
        self.kept: list[tuple[Any, ...]] = []
        self.room, self.spaced, self.stride = _MOST_KEPT, 0, 1  # the first `spaced` entries are at that stride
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
        self.clear()
        self._earlier = []

    def begin_epoch(self, index: int | None, loader_pass: Pass | None) -> None:
        self.epoch.end = self.count
        self.epoch = Epoch(index, self.count, loader_pass)
        self.iterator = loader_pass.iterator if loader_pass else _nothing

    def clear(self) -> None:
        """Make room after a look has found the run healthy."""
        self._earlier = [*(self._earlier or self.kept)[:1], *self._recent]
        self.kept, self.spaced, self.stride, self.cleared_at = [], 0, 1, self.count

    @property
    def _recent(self) -> list[tuple[Any, ...]]:
        return [*self._earlier[1:], *self.kept[-_RECENT:]][-_RECENT:]

    @property
    def is_started(self) -> bool:
        return self in _started

    def latest(self, count: int) -> list[Entry]:
        return [Entry(*kept) for kept in self._recent[-count:]]

    def entries(self) -> list[Entry]:
        """All that is kept, oldest first."""
        by_number = {kept[0]: kept for kept in (*self._earlier, *self.kept)}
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
    """Log the loss. This is all that a later step pays for it, so nothing here is moved into a function."""
    log = _by_thread.get(get_ident())
    if log is None or not grads:
        return MAKE_GRADS(outputs, grads, is_grads_batched)
    is_one_number = grads[0] is None  # or else torch is about to raise
    # `torch.autograd.grad` comes here too, and so does the inner pass of a reentrant checkpoint.
    may_be_another = log.expects_other_passes or not is_one_number
    if may_be_another and (sys._getframe(1).f_code.co_name != "backward" or running_backward_id() != -1):
        log.has_seen_other_passes |= is_one_number
        return MAKE_GRADS(outputs, grads, is_grads_batched)
    loss: Any = None
    try:
        if is_one_number and log.keeps_losses:
            given = outputs[0]
            if (held := given.untyped_storage().nbytes()) <= 8:
                loss = given.data
            elif given.is_cpu and not given.ndim:  # on the host, its value is to be had without waiting
                loss = given.tolist()
            elif held <= _LARGEST_KEPT and given.numel() == 1:
                loss, log.room = given.data, min(log.room, _MOST_BYTES // held)
        rate = log.optimizer().param_groups[0]["lr"]
    except Exception:  # the loss has no storage, or there is no optimizer
        rate = None
    kept = log.kept
    kept.append((log.count, loss, log.epoch, getattr(log.iterator(), BATCHES_SERVED, None), rate))
    log.count += 1
    while len(kept) > log.room:
        first = log.spaced + -kept[log.spaced][0] % log.stride
        kept[log.spaced : -_RECENT] = kept[first : -_RECENT : log.stride]
        if 4 * len(kept) > 3 * log.room:
            del kept[1:-_RECENT:2]
            log.stride *= 2
        log.spaced = len(kept) - _RECENT
    return MAKE_GRADS(outputs, grads, is_grads_batched)
