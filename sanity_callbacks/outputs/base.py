"""Where a run's findings go. Each output does one thing with them."""

from collections.abc import Sequence

from sanity_callbacks.report import Finding, Report


class Output:
    """Receives a run's outcome. Each method is optional."""

    def changed(self, report: Report) -> None:
        pass

    def found(self, report: Report, new: Sequence[Finding], is_fatal: bool) -> None:
        """Called with the new errors and warnings. `is_fatal` says that a SanityError follows."""

    def explained(self, report: Report, new: Sequence[Finding], error: BaseException) -> None:
        """Called when the run ends with this error. The findings, if any, say why."""

    def complained(self, report: Report, text: str) -> None:
        """Called when an option does not fit the run."""

    def summarized(self, report: Report) -> None:
        """Called when the summary is due."""

    def closed(self, report: Report) -> None:
        pass
