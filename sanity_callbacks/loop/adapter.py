"""Translates a loop that the user wrote for the engine."""

from collections.abc import Callable
from typing import Any

from sanity_callbacks import render
from sanity_callbacks.checking.adapter import Adapter, LoaderInfo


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
        self.feeding: list[Any] = []  # the loaders of the latest step's batch; None for one that is not known
        self._shorten = shorten

    def loaders(self, stage: str, dataloader: int) -> list[LoaderInfo]:
        paths = [(at,) if len(self.feeding) > 1 else () for at in range(len(self.feeding))]
        known = ((path, loader) for path, loader in zip(paths, self.feeding, strict=True) if loader is not None)
        return [LoaderInfo(stage, path, loader, path) for path, loader in known]

    def shorten_run(self, batches: int, stop: Callable[[], None]) -> None:
        self._shorten()

    def say(self, line: str) -> None:
        render.remark(line)
