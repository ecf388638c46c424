"""Ends a plain loop once it has been audited, for `sanity-callbacks check`. Until then it runs as it always does."""

import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import nn
from torch.optim import Optimizer

from sanity_callbacks.loop.hooks import LoaderPass, LoopEvents, LoopHook, LoopHooks
from sanity_callbacks.step.adapter import LEAST_CHECKED_BATCHES

_MOST_STEPS = 200  # that are run for an update that may never come


class Shortener(LoopEvents):
    """Calls `stop` at the first fetch or model call after the audit is done, or at a backward pass if neither comes."""

    def __init__(
        self,
        thread: threading.Thread,
        wants_more: Callable[[], bool],
        awaits_update: Callable[[], bool],
        stop: Callable[[], None],
    ) -> None:
        self._wants_more, self._awaits_update, self._stop = wants_more, awaits_update, stop
        self._updates = 0  # backward passes and optimizer steps alike
        self._updates_in_a_step: int | None = None
        self._hooks = LoopHooks(self, thread)
        self._hooks.listen_to(LoopHook.UPDATES)

    def end(self) -> None:
        self._hooks.listen_to(LoopHook.NONE)

    def training_step_ended(self) -> None:
        if self._updates_in_a_step is None:
            self._updates_in_a_step = self._updates
            self._hooks.listen_to(LoopHook.UPDATES | LoopHook.LOADERS | LoopHook.BATCHES | LoopHook.MODELS)
            if not self._updates:  # it trains by means that are not counted here
                self._stop()

    def loader_starts(self, loader: Any) -> None:
        self._stop_if_done()

    def before_fetch(self, loader_pass: LoaderPass) -> None:
        self._stop_if_done()

    def model_called(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._stop_if_done()

    def before_backward(self, losses: Any, caller: FrameType) -> None:
        self._stop_if_done()
        self._updates += 1

    def step_called(self, optimizer: Optimizer) -> None:
        self._updates += 1

    def _stop_if_done(self) -> None:
        steps = self._updates // self._updates_in_a_step if self._updates_in_a_step else 0
        has_updated = steps > _MOST_STEPS or not self._awaits_update()
        if steps >= LEAST_CHECKED_BATCHES and has_updated and not self._wants_more():
            self._stop()
