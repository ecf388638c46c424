"""One mistake, and one thing that the audit could not see."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal, NamedTuple

from sanity_callbacks import render

Severity = Literal["error", "warning", "remark"]

BUG_IN = "a bug in"  # opens the reason of a check that crashed
FIRST_UPDATE = "the first update"  # is listed as skipped if none was seen


@dataclass(frozen=True)
class Finding:
    """One mistake: what it is, where it is, and the edit that fixes it."""

    code: str
    severity: Severity
    message: str
    help: str  # empty where the evidence fits several causes, or the edit would lie in a library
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
    epoch: int | None = None  # of a crash outside the audited step, counted as the framework does

    def to_dict(self) -> dict[str, Any]:
        omitted = ("cause", "epoch") if self.epoch is None else ("cause",)
        return {name: value for name, value in asdict(self).items() if name not in omitted} | {"notes": [*self.notes]}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Finding":
        known = {part.name: stored[part.name] for part in fields(cls) if part.name in stored}
        known["notes"] = tuple(stored["notes"])
        return cls(**known)

    @property
    def where(self) -> str:
        """The location, with as much as is known, as in "train.py:42 (epoch 1, train batch 5)"."""
        moment = moment_of(self)
        place = render.place(self.file, self.line) if self.file else ""
        return f"{place} ({moment})".lstrip() if moment else place

    def __str__(self) -> str:
        lines = [f"{self.severity}[{self.code}]: {self.message}"]
        if self.where:
            lines.append(f"  --> {self.where}")
        if self.source:
            lines.append(f"   | {self.source}")
        lines += [f"   = note: {note}" for note in self.notes]
        if self.help:
            lines.append(f"   = help: {self.help}")
        return "\n".join(map(render.printable, lines))


def moment_of(event: Any) -> str:
    """When a finding or a crash came, with as much as is known, as in "epoch 1, train batch 5"."""
    parts = [
        event.epoch is not None and f"epoch {event.epoch}",
        event.stage if event.batch is None else f"{event.stage or ''} batch {event.batch}".lstrip(),
        event.dataloader and f"dataloader {event.dataloader}",
        event.rank is not None and f"rank {event.rank}",
    ]
    return ", ".join(part for part in parts if isinstance(part, str))


class Skipped(NamedTuple):
    """Something that the audit could not see."""

    what: str
    why: str

    def __str__(self) -> str:
        return f"{self.what} ({self.why})"
