"""A training process's side of `sanity-callbacks check`: it leaves its report in a folder that the command watches."""

import os
import signal
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NoReturn

from sanity_callbacks.introspect.device_errors import is_out_of_memory
from sanity_callbacks.outputs.base import Output
from sanity_callbacks.outputs.console import warn
from sanity_callbacks.outputs.report_file import write_json
from sanity_callbacks.report import Finding, Report, SanityError

FOLDER_VARIABLE = "SANITY_CALLBACKS_CHECK_FOLDER"
RUNNING, FINISHED, FAILED, INTERRUPTED = "running", "finished", "failed", "interrupted"

_LONGEST_WAIT_SECONDS = 1800
_numbers = count()
_refused: list[Path] = []  # the reports of runs that have ended for lack of memory


class CheckChannel(Output):
    """Stands in for the console: the command prints the report, and ends the script."""

    def __init__(self, folder: Path, task: str) -> None:
        self._folder, self._task = folder, task
        self._name = f"{next(_numbers):06}-{task}.json"
        self._interruption: dict[str, str | None] = {}  # it stays, since other threads may go on for a moment

    @property
    def _path(self) -> Path:
        return self._folder / f"{os.getpid()}-{self._name}"

    @classmethod
    def open(cls, task: str) -> "CheckChannel | None":
        """The channel of a fit or another task, if the script runs under `check`."""
        if not (folder := os.environ.get(FOLDER_VARIABLE)):
            return None
        while _refused:  # the script has caught that error, and tries again
            _refused.pop().unlink(missing_ok=True)
        channel = cls(Path(folder), task)
        channel.changed(Report())
        return channel

    def changed(self, report: Report, state: str = RUNNING) -> None:
        if self._task == "watch" and "train" in report.batches:  # a launcher, which never trains, is not waited for
            self._task = "fit"
        try:
            write_json(
                self._path, {"task": self._task, "state": state, "report": report.to_dict()} | self._interruption
            )
        except FileNotFoundError:  # the command has its answer, and this process was out of its reach
            os._exit(0)

    def found(self, report: Report, new: Sequence[Finding], is_fatal: bool) -> None:
        if is_fatal or any(finding.severity == "error" for finding in new):
            self.stop(report, FAILED)

    def explained(self, report: Report, new: Sequence[Finding], error: BaseException) -> None:
        if is_out_of_memory(error) and new:  # if nothing catches it, the script ends by itself
            _refused.append(self._path)
            return
        if not new and not isinstance(error, SanityError):
            traceback.print_exception(error)
        self.stop(report, FAILED)

    def complained(self, report: Report, text: str) -> None:
        warn(text)
        self.stop(report, FAILED)

    def closed(self, report: Report) -> None:
        if self._path in _refused:
            return
        if self._task == "fit" and "train" in report.batches:
            self.stop(report)
        elif self._task == "fit" and not report.batches and not report.findings:
            self._path.unlink(missing_ok=True)  # a fit that ran no audited batch, as a tuner's do, is not waited for

    def interrupt(self, report: Report, harm: str | None) -> NoReturn:
        """End every process of the script now. `harm` is what it was about to do, if the audit is not complete."""
        self._interruption = {"state": INTERRUPTED, "harm": harm}
        self.stop(report)

    def stop(self, report: Report, state: str = FINISHED) -> NoReturn:
        """Write the report and wait to be ended. An exception could be caught, or run hooks that write checkpoints."""
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError, AttributeError):
                stream.flush()
        with suppress(ValueError):  # off the main thread
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a framework's handler would go on to save the model
        self.changed(report, state)
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        while self._folder.is_dir() and time.monotonic() < deadline:
            time.sleep(0.05)
        os._exit(0)
