"""What an audit found, as plain data."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal, NamedTuple

from sanity_callbacks import render

Severity = Literal["error", "warning"]
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Finding:
    """One mistake: what it is, where it is, and the edit that mends it."""

    code: str
    severity: Severity
    message: str
    help: str
    notes: tuple[str, ...] = ()
    file: str | None = None
    line: int | None = None
    source: str | None = None
    layer: str | None = None
    stage: str | None = None
    dataloader: int | None = None
    batch: int | None = None
    rank: int | None = None
    # Findings with the same code and cause are repeats of each other.
    cause: str = field(default="", compare=False, repr=False)

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "cause"} | {"notes": list(self.notes)}

    def __str__(self) -> str:
        return render.finding(self)


class Skipped(NamedTuple):
    """Something that the audit could not see."""

    what: str
    why: str

    def __str__(self) -> str:
        return f"{self.what} ({self.why})"


@dataclass
class Report:
    """The outcome of one fit, validate, test or predict call, or of one `audit()` block."""

    findings: list[Finding] = field(default_factory=list)
    checks: int = 0
    skipped: list[Skipped] = field(default_factory=list)
    batches: dict[str, int] = field(default_factory=dict)
    scanned_rows: int = 0
    rank: int | None = None

    def to_dict(self) -> dict[str, Any]:
        """The report in the versioned form that `report_path` writes."""
        return {
            "version": FORMAT_VERSION,
            "rank": self.rank,
            "checks": self.checks,
            "batches": dict(self.batches),
            "scanned_rows": self.scanned_rows,
            "findings": [finding.to_dict() for finding in self.findings],
            "skipped": [skipped._asdict() for skipped in self.skipped],
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Report":
        """Read back what `to_dict` gave."""
        if stored.get("version") != FORMAT_VERSION:
            raise ValueError(f"the report's format version is {stored.get('version')!r}; expected {FORMAT_VERSION}")
        values = {known.name: stored[known.name] for known in fields(cls)}
        values["findings"] = [Finding(**entry | {"notes": tuple(entry["notes"])}) for entry in stored["findings"]]
        values["skipped"] = [Skipped(**entry) for entry in stored["skipped"]]
        return cls(**values)

    def __str__(self) -> str:
        return render.report(self)


class SanityError(RuntimeError):
    """The audit found a mistake. The text is the whole report, since only text gets out of some worker processes."""

    def __init__(self, report: Report | str) -> None:
        # torch rebuilds a worker's exception from its text alone.
        super().__init__(str(report))
        self.report = report if isinstance(report, Report) else Report()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self),), vars(self)


class SanityWarning(UserWarning):
    """A finding that is below `fail_on`, or a part of the audit that could not be done as configured."""
