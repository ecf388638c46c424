"""`audit()`, for any training loop and for unit tests."""

from dataclasses import dataclass
from types import TracebackType
from typing import Any

import torch
from torch import nn

from sanity_callbacks import config
from sanity_callbacks.auditor import StepAudit
from sanity_callbacks.gate import Gate
from sanity_callbacks.options import Options, spell_checked
from sanity_callbacks.report import Report
from sanity_callbacks.rules.step import TORCH, Scene
from sanity_callbacks.run import Run, distributed_rank


@spell_checked
@dataclass(eq=False, repr=False)
class audit(Options):
    """Audit the step that runs inside the `with` block, which gets the `Report`.

    `batch` is optional. With it, messages name tensors by their place in the batch, and `target` can be used.
    """

    model: nn.Module
    batch: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module):
            raise TypeError(f"audit() takes the model, an nn.Module, first; got a {type(self.model).__name__}")
        super().__post_init__()
        self._step: StepAudit | None = None

    def __enter__(self) -> Report:
        settings = config.settle(self)
        if not settings.enabled:
            return Report()
        run = Run(settings, distributed_rank(), Gate.open("audit"))
        if settings.rehearse_gpu:
            devices = (parameter.device for parameter in self.model.parameters() if not parameter.is_cpu)
            run.rehearse_if_asked(next(devices, torch.device("cpu")))
        self._step = StepAudit(run, Scene(TORCH, {"": self.model}, batch=self.batch)).open()
        return run.report

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        step, self._step = self._step, None
        if step:
            step.close(error)
