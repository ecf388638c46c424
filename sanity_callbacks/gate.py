"""A training process's side of `sanity-callbacks check`: it leaves its report in a folder that the command watches."""

import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn

from sanity_callbacks.report import Report
from sanity_callbacks.report_file import write_json

FOLDER_VARIABLE = "SANITY_CALLBACKS_CHECK_FOLDER"
RUNNING, FINISHED, FAILED = "running", "finished", "failed"

_LONGEST_WAIT_SECONDS = 1800


class Gate:
    def __init__(self, folder: Path, task: str) -> None:
        self.folder, self.task = folder, task
        self._path = folder / f"{os.getpid()}-{task}.json"

    @classmethod
    def open(cls, task: str) -> "Gate | None":
        """The gate of a fit or another task, if the script runs under `check`."""
        if not (folder := os.environ.get(FOLDER_VARIABLE)):
            return None
        gate = cls(Path(folder), task)
        gate.update(Report())
        return gate

    @property
    def is_fit(self) -> bool:
        return self.task == "fit"

    def update(self, report: Report, state: str = RUNNING) -> None:
        if not self.folder.is_dir():  # the command has its answer, and this process was out of its reach
            os._exit(0)
        content = {"task": self.task, "state": state, "report": report.to_dict()}
        write_json(self._path, content)

    def withdraw(self) -> None:
        """A fit that ran no audited batch, as the Tuner's do, must not be waited for."""
        self._path.unlink(missing_ok=True)

    def stop(self, report: Report, failed: bool = False, crash: BaseException | None = None) -> NoReturn:
        """Wait to be ended. An exception could be caught, and would run hooks that write checkpoints."""
        if crash:
            traceback.print_exception(crash)
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError, AttributeError):
                stream.flush()
        self.update(report, FAILED if failed else FINISHED)
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        while self.folder.is_dir() and time.monotonic() < deadline:
            time.sleep(0.05)
        os._exit(0)


class FirstBatches:
    """A loader that serves only the batches to be audited, and says when it is through. -1 serves them all."""

    def __init__(self, loader: Any, batches: int, when_through: Callable[[], None]) -> None:
        self._loader, self._batches, self._when_through = loader, batches, when_through

    def __iter__(self) -> Iterator[Any]:
        yield from islice(self._loader, self._batches if self._batches > 0 else None)
        self._when_through()

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
