"""Watches a whole script's own training loops, under `sanity-callbacks run` and `check`."""

import atexit
import os
import sys
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Any

from torch.optim import Optimizer

from sanity_callbacks import render
from sanity_callbacks.authors import PACKAGE, comes_from
from sanity_callbacks.config.options import Options
from sanity_callbacks.introspect.patches import Patch
from sanity_callbacks.introspect.sites import Site
from sanity_callbacks.loop.watcher import Watcher
from sanity_callbacks.observe.update_hooks import Hook, UpdateHooks, UpdateListener
from sanity_callbacks.outputs import short_tracebacks
from sanity_callbacks.outputs.check_channel import FOLDER_VARIABLE
from sanity_callbacks.outputs.file_guard import FILE_GUARD
from sanity_callbacks.report import SanityError
from sanity_callbacks.session.precedence import waiting_watchers
from sanity_callbacks.step.adapter import Adapter

_MOST_TRAININGS = 10  # a step that builds an optimizer of its own must not be audited for ever


class Script(UpdateListener):
    """Stands in for the `with` block that the script does not have."""

    def __init__(self) -> None:
        self._thread = threading.main_thread()
        self._watcher = Watcher(Options(), self._thread)
        self._trainings = 1
        self._failed_in: int | None = None  # the process, since a forked child has no part in that
        self._is_audited_elsewhere = False
        self._hooks = UpdateHooks(self, lambda optimizer: threading.current_thread() is self._thread)

    def begin(self) -> None:
        if FOLDER_VARIABLE in os.environ:
            FILE_GUARD.listen()
        Patch(sys, "excepthook", self._show_error).install()
        Patch(sys, "exit", self._exit).install()
        atexit.register(self._at_exit)
        waiting_watchers(self._thread).append(self)
        self._hooks.listen_to(Hook.BUILD)
        self._watcher.listen()

    def other_audit_begins(self, adapter: Adapter | None, may_train: bool) -> None:
        self._is_audited_elsewhere |= adapter is not self._watcher.adapter

    def other_audit_ends(self) -> None:
        self._is_audited_elsewhere = False

    def optimizer_built(self, optimizer: Optimizer, site: Site) -> None:
        """Start a new watcher if the optimizer is for another model, as in the next fold, and release the old model."""
        watcher = self._watcher
        if self._is_audited_elsewhere or watcher.is_in_training_step:
            return
        if watcher.is_over or watcher.has_trained_other_than(optimizer):
            self._explain_afterwards(None)  # a finding of the earlier training must not fail this one
            self._trainings += 1
            is_last = self._trainings == _MOST_TRAININGS
            if is_last:
                self._hooks.listen_to(Hook.NONE)
            why = f"`run` audits the first {_MOST_TRAININGS}" if is_last else None
            self._watcher = Watcher(Options(), self._thread, why)
            self._watcher.listen()

    def _finish_watcher(self, error: BaseException | None) -> BaseException | None:
        """Finish the watcher, and return the error to show, which may now be a SanityError or have a note."""
        try:
            self._watcher.finish(error)
        except SanityError as named:
            return named
        return error

    def _show_error(self, show: Callable[..., None], kind: type, error: Any, traceback: TracebackType | None) -> None:
        shown = self._finish_watcher(error) or error
        if shown is not error:
            traceback = shown.__traceback__ = _script_traceback(shown.__traceback__, traceback)
        elif isinstance(error, SanityError):
            short_tracebacks.trim(error)
            traceback = error.__traceback__ or traceback
        show(type(shown), shown, traceback)

    def _exit(self, leave: Callable[..., Any], status: object = None, /) -> Any:
        """Explain the error being handled, then exit. Hydra, `torch.multiprocessing` and many a `main` exit so."""
        error = sys.exception()
        if status and isinstance(error, Exception) and threading.current_thread() is self._thread:
            self._explain_afterwards(error)
        return leave(status)

    def _at_exit(self) -> None:
        """Explain any uncaught error. Python sets `sys.last_value` even if the script has replaced our excepthook."""
        self._explain_afterwards(getattr(sys, "last_value", None))
        if self._failed_in == os.getpid():
            vars(sys)[f"_{PACKAGE}_exit"] = _FailingExit()

    def _explain_afterwards(self, error: BaseException | None) -> None:
        notes = len(getattr(error, "__notes__", ()))
        if isinstance(shown := self._finish_watcher(error), SanityError) and shown is not error:
            for finding in shown.report.findings:
                render.remark(str(finding))
            self._failed_in = os.getpid() if error is None else None  # with no line of the script to raise it at
        else:
            for note in getattr(error, "__notes__", ())[notes:]:
                render.remark(note)


class _FailingExit:
    """Makes the process exit with 1, which an exit handler cannot do in time for the script's files to be flushed.

    It is held by `sys`, the last module that Python clears.
    """

    def __init__(self) -> None:
        self._leave, self._streams = os._exit, (sys.stdout, sys.stderr)

    def __del__(self) -> None:
        try:
            for stream in self._streams:
                stream.flush()
        finally:
            self._leave(1)


def _script_traceback(named: TracebackType | None, original: TracebackType | None) -> TracebackType | None:
    """The new traceback without our hook's frames, or the original one if that leaves no frame of the script."""
    while named is not None and comes_from(named.tb_frame, PACKAGE):
        named = named.tb_next
    return named or original


def attach() -> None:
    Script().begin()
