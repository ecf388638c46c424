"""What a check may know of a run whose losses or weights have turned NaN: where in the kept losses that began."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from sanity_callbacks.observe.loader_watch import rows_in_order
from sanity_callbacks.observe.loss_log import Entry, LossLog
from sanity_callbacks.ops import values
from sanity_callbacks.step.registry import Codes, adding_check

LATE_NAN, NON_FINITE_BACKWARD = "late NaN", "non-finite backward"  # the moments
RUINED_WEIGHTS = "ruined weights"  # the cause of each finding about weights that training has made NaN
_NEAR_OVERFLOW = 1e20
_MOST_STRAY = 3  # finite losses among broken ones, under a scaler


class Sample(NamedTuple):
    """A kept loss, and where it came in the run."""

    number: int  # of its backward pass
    loss: float | None
    rate: float | None
    epoch: int | None = None
    batches: range | None = None  # the batch in its epoch, or the few that it may have been
    rows: list[int] | None = None
    dataset: Any = None  # that those are rows of, if it is still alive

    @property
    def is_broken(self) -> bool:
        return self.loss is not None and not math.isfinite(self.loss)


class Harm(Enum):
    """What has become of the run."""

    RUINED = auto()  # weights are NaN
    EXPLODED = auto()  # the run ends on infinite losses, before its huge weights have turned NaN
    STALLED = auto()  # a scaler skips every step
    UNKNOWN = auto()  # the losses are not finite, and the weights have been freed


@dataclass
class Onset:
    """A check's view of the kept losses, and of what has become of the weights."""

    samples: list[Sample]  # oldest first; none if the loop makes its gradients with `torch.autograd.grad`
    sound_until: int  # the number of the first backward pass since the last look that found nothing
    passes_per_update: int
    ruined: list[int]  # the ids of the weights that hold NaN
    weights: int  # how many of the run's own are alive
    optimizers: list[Optimizer]  # of the ruined weights
    rates_of: Optimizer | None  # whose first group's rate the samples have
    scale: float | None  # of the gradient scaler, if there is one
    harm: Harm = Harm.RUINED

    @cached_property
    def broken(self) -> list[Sample]:
        """The last losses that are not finite. Other losses of the same update, or a stray one, may lie between.

        Failing that, the last that are all the same, as they are where the step replaces NaN with a number.
        """
        found: list[Sample] = []
        most_between, between = max(self.passes_per_update - 1, 0 if self.scale is None else _MOST_STRAY), 0
        for sample in reversed(self.samples):
            between = 0 if sample.is_broken else between + 1
            if between > most_between:
                break
            found += [sample] * sample.is_broken
        last = self.samples[-1].loss if self.samples and self.ruined and self.scale is None else None
        same = [] if last is None else list(takewhile(lambda sample: sample.loss == last, reversed(self.samples)))
        return (found or same * (len(same) > _MOST_STRAY))[::-1]

    @cached_property
    def before(self) -> list[Sample]:
        """The finite losses before those. If only some of a step's have broken, a gap may hide more of that kind."""
        start, period = self.broken[0].number if self.broken else math.inf, self.passes_per_update
        finite = [one for one in self.samples if one.number < start and one.loss is not None and not one.is_broken]
        if not finite or finite[-1].number + 1 == start or not self.broken:
            return finite
        recent = self.samples[-period:]
        places = {sample.number % period for sample in recent if sample.is_broken} or set(range(period))
        return [sample for sample in finite if sample.number % period in places]

    @property
    def has_overflowed(self) -> bool:
        """Whether the loss has grown until it was no longer finite."""
        return bool(self.broken and self.before) and abs(self.before[-1].loss or 0) > _NEAR_OVERFLOW

    @property
    def is_exact(self) -> bool:
        """Whether the very first broken loss was kept."""
        return bool(self.broken) and self.broken[0].number == self._after_the_last_finite

    @property
    def _after_the_last_finite(self) -> int:
        return self.before[-1].number + 1 if self.before else self.sound_until

    @property
    def passes_broken(self) -> int:
        return self.broken[-1].number - self.broken[0].number + 1 if self.broken else 0

    @property
    def is_in_the_forward(self) -> bool:
        """Whether the first broken loss cannot have come from weights that were NaN already."""
        if not self.is_exact:
            return False
        first = self.broken[0]
        following = next((sample for sample in self.samples if sample.number == first.number + 1), first)
        is_alone = len(self.optimizers) == 1 and following.number not in {sample.number for sample in self.broken}
        is_alone = is_alone and following.batches != first.batches
        return self.harm is Harm.STALLED or math.isinf(first.loss or 0) or is_alone

    @cached_property
    def suspected(self) -> range:
        """The numbers of the backward passes in which it may have begun, from the start of a batch."""
        last = (self.broken or self.samples[-1:])[0].number
        if self.samples[-1].loss is None:
            first = self.sound_until
        elif self.is_in_the_forward or (self.harm is Harm.STALLED and not self.broken):
            first = last
        else:
            first = self._after_the_last_finite - self.passes_per_update
        first = max(min(first, last), 0)
        place = next(((one.epoch, one.batches) for one in self.samples if one.number == first and one.batches), None)
        return range(
            min((one.number for one in self.samples if (one.epoch, one.batches) == place), default=first), last + 1
        )


def read_losses(entries: Sequence[Entry]) -> list[float | None]:
    """The entries' losses, in one read if they are alike."""
    kept = [values.readable(entry.loss) for entry in entries if isinstance(entry.loss, Tensor)]
    are_alike = len({(loss.device, loss.dtype, loss.shape) for loss in kept}) == 1 < len(kept)
    read = iter(torch.stack(kept).flatten().tolist() if are_alike else (loss.item() for loss in kept))
    return [next(read) if isinstance(entry.loss, Tensor) else entry.loss for entry in entries]


def samples_of(log: LossLog, read: Sequence[float], ahead: int, has_one_backward: bool) -> list[Sample]:
    """Read the log. `read` has the framework's own losses of its latest epoch, which may fill the gaps.

    `ahead` is how many batches the first step's loader had served beyond that step's own.
    """
    if not (entries := log.entries()):
        return []
    by_number = {one.number: one._replace(loss=loss) for one, loss in zip(entries, read_losses(entries), strict=True)}
    epoch = entries[-1].epoch
    for at, loss in enumerate(read if len(read) == log.count - epoch.start else ()):
        nearest = entries[max(bisect_right(entries, epoch.start + at, key=lambda entry: entry.number) - 1, 0)]
        by_number[epoch.start + at] = Entry(epoch.start + at, loss, epoch, at + 1, nearest.rate)
    return [_sample(by_number[number], log.count, ahead, has_one_backward) for number in sorted(by_number)]


def _sample(entry: Entry, count: int, ahead: int, has_one_backward: bool) -> Sample:
    sample, epoch = Sample(entry.number, entry.loss, entry.known_rate), entry.epoch
    loader_pass = epoch.loader_pass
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
    batches, dataset = range(first + skipped, last + skipped + 1), getattr(loader_pass.loader(), "dataset", None)
    return sample._replace(epoch=epoch.index, batches=batches, rows=rows, dataset=dataset)


def on_late_nan(*, codes: Codes) -> Callable[[Any], Any]:
    """Register `check(step, onset)` for ruined weights, a stalled scaler, or NaN losses whose weights are gone.

    The step is the run's first.
    """
    return adding_check(LATE_NAN, codes)


def on_non_finite_backward(*, codes: Codes) -> Callable[[Any], Any]:
    """Register `check(step, origin)` for a call whose backward has spoilt a gradient in a batch of `audit_batch`."""
    return adding_check(NON_FINITE_BACKWARD, codes)
