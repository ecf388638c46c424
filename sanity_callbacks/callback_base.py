"""What both frameworks' callbacks share."""

from typing import Any

from sanity_callbacks import config
from sanity_callbacks.gate import Gate
from sanity_callbacks.options import DEFINITIONS, Options
from sanity_callbacks.report import Report
from sanity_callbacks.run import Run


class AuditingCallback(Options):
    # skorch takes every attribute that does not end in an underscore for a parameter.
    report_: Report | None = None
    run_: Run | None = None

    @property
    def report(self) -> Report:
        """The report of the latest fit, validation, test or prediction."""
        return self.report_ or Report()

    def _start_run(self, task: str, rank: int | None) -> Run | None:
        settings = config.settle(self)
        gate = Gate.open(task)
        if gate and gate.is_fit and not settings.enabled:
            gate.stop(Report())
        self.run_ = Run(settings, rank, gate) if settings.enabled else None
        self.report_ = self.run_.report if self.run_ else None
        return self.run_

    def __getstate__(self) -> dict[str, Any]:
        """Only options and plain data are stored, so that a pickle opens in any later release."""
        transient = self._transient()
        state = {name: value for name, value in vars(self).items() if name not in transient}
        return state | {"report_": self.report_.to_dict() if self.report_ else None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(dict.fromkeys(DEFINITIONS) | state)
        self.report_ = Report.from_dict(state["report_"]) if state.get("report_") else None

    def _transient(self) -> set[str]:
        return {"run_"}
