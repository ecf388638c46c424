"""Brings a fit to its audited batches quickly, for `sanity-callbacks check`."""

from collections.abc import Callable, Iterator
from typing import Any


class FirstBatches:
    """A loader that serves batches for as long as they are needed, and then calls `when_done`."""

    def __init__(self, loader: Any, least: int, needs_more: Callable[[], bool], when_done: Callable[[], None]) -> None:
        self._loader, self._least = loader, least
        self._needs_more, self._when_done = needs_more, when_done

    def __iter__(self) -> Iterator[Any]:
        served = 0
        for _ in range(self._least):  # an epoch of one batch is served twice: no callback may hear of its end
            for batch in self._loader if served < self._least else ():
                yield batch
                served += 1
                if served >= self._least and not self._needs_more():
                    break
        self._when_done()

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
