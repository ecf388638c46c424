"""`watch()` around a whole training, and `audit()` around one step or in a unit test."""

import threading
from dataclasses import dataclass
from types import TracebackType
from typing import Any

import torch
from torch import nn

from sanity_callbacks.config.options import is_off, lists_options, spell_checked
from sanity_callbacks.introspect.compiler_internals import never_compiled
from sanity_callbacks.loop.adapter import PlainLoop
from sanity_callbacks.loop.watcher import Watcher
from sanity_callbacks.report import Report, is_a_finding
from sanity_callbacks.session.callback import CheckedOptions
from sanity_callbacks.session.session import Session
from sanity_callbacks.step.adapter import StepInfo

__tracebackhide__ = is_a_finding


@lists_options
@spell_checked
@dataclass(eq=False, repr=False)
class watch(CheckedOptions):
    """Audit the training that runs inside the `with` block, which gets the `Report`.

    It finds the model, the loader and the optimizer, audits the first training step and the first evaluation step,
    and explains a crash that ends the block.
    """

    @never_compiled
    def __post_init__(self) -> None:
        super().__post_init__()
        self._watchers: dict[int, list[Watcher]] = {}  # by thread

    @never_compiled
    def __enter__(self) -> Report:
        watcher = Watcher(self, threading.current_thread(), "give each a `watch()` block of its own")
        try:
            session = watcher.started()
            if session:
                watcher.listen()
        except BaseException:
            watcher.end()
            raise
        self._watchers.setdefault(threading.get_ident(), []).append(watcher)
        return session.report if session else Report()

    @never_compiled
    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        watcher = self._watchers[threading.get_ident()].pop()
        watcher.finish(None if isinstance(error, SystemExit | GeneratorExit) else error)


@lists_options
@spell_checked
@dataclass(eq=False, repr=False)
class audit(CheckedOptions):
    """Audit the step that runs inside the `with` block, which gets the `Report`.

    `batch` is optional. With it, messages name tensors by their place in the batch, and `target` can be used.
    """

    model: nn.Module
    batch: Any = None

    @never_compiled
    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module) and not is_off(self):
            raise TypeError(f"audit() takes the model, an nn.Module, first; got a {type(self.model).__name__}")
        super().__post_init__()
        self._session: Session | None = None

    @never_compiled
    def __enter__(self) -> Report:
        adapter = PlainLoop()
        session = self._session = Session.start(self, adapter, "audit")
        if session is None:
            return Report()
        roots = {"": self.model}
        adapter.latest_step = StepInfo(roots)
        try:
            if session.settings.rehearse_gpu:
                devices = (parameter.device for parameter in self.model.parameters() if not parameter.is_cpu)
                session.begin(StepInfo(roots, device=next(devices, torch.device("cpu"))))
            session.step(StepInfo(roots, batch=self.batch)).open()
        except BaseException as error:
            session.end(error)
            raise
        return session.report

    @never_compiled
    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        session, self._session = self._session, None
        if session:
            session.end(error)
