"""Detects a summary that repeats one already printed in this process, as those of folds and trials do."""

import os
from collections import deque
from typing import NamedTuple

from sanity_callbacks import render
from sanity_callbacks.report import Report
from sanity_callbacks.report.contents import FirstStep

_CHANCE_FACTOR = 2  # by which a figure may differ from one fold or trial to the next


class SummaryKey(NamedTuple):
    """What a summary line is about."""

    setting: tuple[object, ...]  # has to be the same
    figures: tuple[float, ...]  # have to be near

    @classmethod
    def of(cls, report: Report) -> "SummaryKey":
        step = report.first_step or FirstStep()
        setting = (
            _output_context(),
            report.run and (report.run.framework, report.run.model),
            sorted(report.batches),
            report.codes,
            [remark.code for remark in report.remarks],
            [entry.what for entry in report.skipped],
            sorted(report.ignored_findings),
            report.ignored_rules,
            step.architecture,
            step.devices,
            # A batch's length, and that of its sequences, differ by chance.
            [(tensor.name, len(tensor.shape), tensor.dtype) for tensor in step.tensors],
            [(loss.name, loss.place, loss.classes) for loss in step.losses],
        )
        loss = report.main_loss_over_the_data
        label_width = loss.high - loss.low + 1 if loss and loss.low is not None and loss.high is not None else 0
        value = loss.value if loss and loss.value is not None else step.loss
        return cls(setting, (value or 0, label_width, report.scanned_rows))

    def is_like(self, other: "SummaryKey") -> bool:
        return self.setting == other.setting and all(map(_is_near, self.figures, other.figures))


def _output_context() -> object:
    """The current test and notebook cell run, each of which has an output of its own."""
    return os.environ.get("PYTEST_CURRENT_TEST"), getattr(render.ipython_shell(), "execution_count", None)


def _is_near(first: float, second: float) -> bool:
    smaller, larger = sorted((abs(first), abs(second)))
    return larger <= _CHANCE_FACTOR * smaller or str(first) == str(second)  # NaN is like NaN


PRINTED_SUMMARIES: deque[SummaryKey] = deque(maxlen=100)  # the latest
