"""Translates a loop that the user wrote for the engine."""

from collections.abc import Callable, Sequence

from sanity_callbacks.introspect.sites import users_frames
from sanity_callbacks.loop.batch_variables import epoch_in
from sanity_callbacks.loop.candidate import Batch
from sanity_callbacks.step.adapter import Adapter, LoaderInfo, StepInfo


class PlainLoop(Adapter):
    """A loop in plain torch, or one that leaves its devices to Fabric or accelerate."""

    name = "the loop"
    packages = frozenset({"lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities", "accelerate"})

    def __init__(self) -> None:
        self.advice = {}
        self.latest_step = StepInfo({})

    def failed_step(self, error: BaseException) -> StepInfo:
        return self.latest_step


class WatchedLoop(PlainLoop):
    """A plain loop whose steps and loaders the audit finds by itself."""

    def __init__(self, shorten: Callable[[], None], is_in_a_step: Callable[[], bool]) -> None:
        super().__init__()
        self.feeding: Sequence[Batch] = ()  # the latest step's
        self._shorten, self._is_in_a_step = shorten, is_in_a_step

    def loaders(self, stage: str, dataloader: int) -> list[LoaderInfo]:
        found = []
        for at, batch in enumerate(self.feeding):
            path = (at,) if len(self.feeding) > 1 else ()
            if (loader := batch.loader_pass.loader()) is not None:
                found.append(
                    LoaderInfo(stage, path, loader, path, may_be_left_unfinished=True, batch_number=batch.number)
                )
        return found

    def epoch(self) -> int | None:
        return epoch_in(users_frames())

    def is_in_a_step(self) -> bool:
        return self._is_in_a_step()

    def shorten_run(self, batches: int, stop: Callable[[], None]) -> None:
        self._shorten()
