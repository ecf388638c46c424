"""Translates a loop that the user wrote for the engine."""

from collections.abc import Callable

from sanity_callbacks import render
from sanity_callbacks.checking.adapter import Adapter, LoaderInfo
from sanity_callbacks.loop.taps import Feed


class PlainLoop(Adapter):
    """A loop in plain torch, or one that leaves its devices to Fabric or accelerate."""

    name = "the loop"
    packages = frozenset({"lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities", "accelerate"})

    def __init__(self) -> None:
        self.advice = {}


class WatchedLoop(PlainLoop):
    """One whose steps and loaders the audit finds by itself."""

    def __init__(self, shorten: Callable[[], None]) -> None:
        super().__init__()
        self.feeding: list[Feed] = []  # of the latest step's batch
        self._shorten = shorten

    def loaders(self, stage: str, dataloader: int) -> list[LoaderInfo]:
        paths = [(at,) if len(self.feeding) > 1 else () for at in range(len(self.feeding))]
        found = (LoaderInfo(stage, path, feed.loader(), path) for path, feed in zip(paths, self.feeding, strict=True))
        return [info for info in found if info.loader is not None]

    def shorten_run(self, batches: int, stop: Callable[[], None]) -> None:
        self._shorten()

    def say(self, line: str) -> None:
        render.remark(line)
