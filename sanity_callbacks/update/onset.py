"""What a check may know of a run whose losses or weights have turned NaN: where in the kept losses that began."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from sanity_callbacks.observe.loader_watch import rows_in_order
from sanity_callbacks.observe.loss_log import Entry, LossLog
from sanity_callbacks.observe.origins import Origin
from sanity_callbacks.ops import values
from sanity_callbacks.step.registry import Codes, adding_check

LATE_NAN, NON_FINITE_BACKWARD = "late NaN", "non-finite backward"  # the moments
RUINED_WEIGHTS = "ruined weights"  # the cause of each finding about weights that training has made NaN


class Sample(NamedTuple):
    """A kept loss, and where it came in the run."""

    number: int  # of its backward pass
    loss: float | None
    rate: float | None
    epoch: int | None = None
    batches: range | None = None  # the batch in its epoch, or the few that it may have been
    rows: list[int] | None = None

    @property
    def is_broken(self) -> bool:
        return self.loss is not None and not math.isfinite(self.loss)


class Unguarded(list[Origin]):
    """The state of a step: its calls that `ops.domains` takes for unguarded."""


@dataclass
class Onset:
    """A check's view of the kept losses, and of what has become of the weights."""

    samples: list[Sample]  # oldest first, and never none
    sound_until: int  # the number of the first backward pass since the last look that found nothing
    passes_per_update: int = 1
    ruined: list[int] = field(default_factory=list)  # the ids of the weights that hold NaN
    weights: int = 0  # how many were tested; none if they have been freed
    optimizers: list[Optimizer] = field(default_factory=list)  # the one whose rate the samples have comes first
    scale: float | None = None  # of the gradient scaler, if there is one

    @property
    def broken(self) -> list[Sample]:
        """The losses that are not finite, and that no finite one has followed."""
        return list(takewhile(lambda sample: sample.is_broken, reversed(self.samples)))[::-1]

    @property
    def before(self) -> list[Sample]:
        """The known losses before those."""
        earlier = self.samples[: len(self.samples) - len(self.broken)]
        return [sample for sample in earlier if sample.loss is not None]

    @property
    def passes_broken(self) -> int:
        return broken[-1].number - broken[0].number + 1 if (broken := self.broken) else 0

    def start_of_batch(self, number: int) -> int:
        """The first backward pass of the batch that this one belongs to."""
        place = next(((s.epoch, s.batches) for s in self.samples if s.number == number and s.batches), None)
        return min((s.number for s in self.samples if (s.epoch, s.batches) == place), default=number)


def samples_of(log: LossLog, read: Sequence[float], ahead: int, has_one_backward: bool) -> list[Sample]:
    """Read the log. `read` has the framework's own losses of its latest epoch, which may fill the gaps.

    `ahead` is how many batches the first step's loader had served beyond that step's own.
    """
    entries = log.entries()
    kept = [entry for entry in entries if isinstance(entry.loss, Tensor)]
    spans = values.read_together([entry.loss.reshape(1).expand(2).contiguous() for entry in kept])
    losses = {entry.number: span.low for entry, span in zip(kept, spans, strict=True)}
    by_number = {entry.number: entry._replace(loss=losses.get(entry.number, entry.loss)) for entry in entries}
    epoch = entries[-1].epoch
    for at, loss in enumerate(read if len(read) == log.count - epoch.start else ()):
        nearest = entries[max(bisect_right(entries, epoch.start + at, key=lambda entry: entry.number) - 1, 0)]
        by_number[epoch.start + at] = Entry(epoch.start + at, loss, epoch, at + 1, nearest.rate)
    return [_sample(by_number[number], log.count, ahead, has_one_backward) for number in sorted(by_number)]


def _sample(entry: Entry, count: int, ahead: int, has_one_backward: bool) -> Sample:
    sample, epoch, loader_pass = Sample(entry.number, entry.loss, entry.rate), entry.epoch, entry.epoch.loader_pass
    at = entry.number - epoch.start
    if loader_pass is None:
        return sample._replace(epoch=epoch.index, batches=range(at, at + 1)) if has_one_backward else sample
    if entry.served is None:  # the loop has let go of the iterator, so its passes are no epochs
        return sample._replace(batches=range(entry.number, entry.number + 1)) if has_one_backward else sample
    first, last = max(entry.served - 1 - ahead, 0), entry.served - 1
    if ahead and 0 <= loader_pass.served - ((count if epoch.end is None else epoch.end) - epoch.start) <= ahead:
        first = last = at  # each batch has had one backward pass
    rows = (loader_pass.rows(first) or rows_in_order(loader_pass.loader(), first)) if first == last else None
    skipped = loader_pass.batches_skipped
    return sample._replace(epoch=epoch.index, batches=range(first + skipped, last + skipped + 1), rows=rows)


def on_late_nan(*, codes: Codes) -> Callable[[Any], Any]:
    """Register `check(step, onset)` for ruined weights, a stalled scaler, or NaN losses whose weights are gone.

    The step is the run's first.
    """
    return adding_check(LATE_NAN, codes)


def on_non_finite_backward(*, codes: Codes) -> Callable[[Any], Any]:
    """Register `check(step, origin)` for a call whose backward has spoilt a gradient in a batch of `audit_batch`."""
    return adding_check(NON_FINITE_BACKWARD, codes)
