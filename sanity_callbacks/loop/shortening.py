"""Ends a plain loop once it has been audited, and before it saves anything, for `sanity-callbacks check`."""

import os
import sys
import threading
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from sanity_callbacks.engine.session import distributed_rank
from sanity_callbacks.loop.taps import Feed, LoopEvents, Tap, Taps
from sanity_callbacks.observe.patches import Patches
from sanity_callbacks.observe.sites import module_of, outward

_MOST_STEPS = 200  # that are run for an update that may never come
_STEPS_AFTER_A_CUT = 2  # a loader's wrapper may hold a batch back


class Shortener(LoopEvents):
    """Lets two batches train, then ends the epoch early so that its evaluation comes, and then calls `stop`."""

    def __init__(
        self,
        thread: threading.Thread,
        has_trained: Callable[[], bool],
        wants: Callable[[str], bool],
        needs_more: Callable[[str], bool],
        stop: Callable[[], None],
    ) -> None:
        self._has_trained, self._wants, self._needs_more, self._stop = has_trained, wants, needs_more, stop
        self._runs_in = os.getpid(), thread.ident
        self._updates = self._updates_in_a_step = 0  # backward passes and optimizer steps alike
        self._updates_at_the_cut: int | None = None
        self._loaders: Collection[Any] = ()
        self._is_over = False
        self._taps, self._patches = Taps(self, thread), Patches()
        self._taps.listen_to(Tap.LOADERS | Tap.BATCHES | Tap.UPDATES)
        self._patches.add(torch, "save", self._stop_first)
        self._patches.add(nn.Module, "state_dict", self._stop_first)
        sys.addaudithook(self._stop_before_writing)

    def end(self) -> bool:
        """Whether it has cut an epoch short."""
        self._is_over = True
        self._taps.listen_to(Tap.NONE)
        self._patches.remove()
        return self._updates_at_the_cut is not None

    def step_ended(self, stage: str | None, training_loaders: Collection[Any]) -> None:
        self._loaders = training_loaders
        if stage == "train" and not self._updates_in_a_step:
            self._updates_in_a_step = self._updates
            if not self._updates:  # it trains by means that are not counted here
                self._stop()
        elif self._has_trained_enough() and not self._wants("validation"):
            self._stop()

    def loader_starts(self, loader: Any) -> None:
        is_next_epoch = any(loader is known for known in self._loaders) and torch.is_grad_enabled()
        if is_next_epoch and self._has_trained_enough():
            self._stop()

    def before_fetch(self, feed: Feed) -> None:
        if not self._has_trained_enough() or all(feed.loader() is not known for known in self._loaders):
            return
        if not self._may_cut():
            self._stop()
        elif self._updates_at_the_cut is None:
            self._updates_at_the_cut = self._updates
            raise StopIteration

    def before_backward(self) -> None:
        if self._updates_at_the_cut is not None:
            if self._updates - self._updates_at_the_cut >= _STEPS_AFTER_A_CUT * self._updates_in_a_step:
                self._stop()
        elif self._has_trained_enough() and (not self._loaders or self._steps() > _MOST_STEPS):
            self._stop()
        self._updates += 1

    def before_update(self, optimizer: Optimizer) -> None:
        self.before_backward()

    def _steps(self) -> int:
        return self._updates // self._updates_in_a_step if self._updates_in_a_step else 0

    def _has_trained_enough(self) -> bool:
        steps = self._steps()
        return steps >= 2 and not self._wants("train") and (steps > _MOST_STEPS or not self._needs_more("train"))

    def _may_cut(self) -> bool:
        """One rank may evaluate while the others wait for it, and they would then never stop."""
        return self._wants("validation") and distributed_rank() is None

    def _stop_first(self, save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._could_be_saving():
            self._stop()
        return save(*args, **kwargs)

    def _stop_before_writing(self, event: str, arguments: tuple[Any, ...]) -> None:
        """`open` would empty a checkpoint before anything is saved to it."""
        if event != "open" or not arguments[2] & os.O_TRUNC or not self._could_be_saving():
            return
        packages = (module_of(frame).partition(".")[0] for frame in outward(sys._getframe(1)))
        writer = next((package for package in packages if package not in sys.stdlib_module_names), None)
        if writer not in ("torch", "sanity_callbacks") and not isinstance(arguments[0], int):
            self._stop()

    def _could_be_saving(self) -> bool:
        return not self._is_over and self._runs_in == (os.getpid(), threading.get_ident()) and self._has_trained()
