"""The data of a report, and its versioned form in JSON."""

from dataclasses import dataclass, field
from typing import Any, Self

from sanity_callbacks.report.evidence import Evidence
from sanity_callbacks.report.facts import (
    LossFacts,
    ModelFacts,
    Run,
    TensorFacts,
    from_json,
    number_from_json,
    number_to_json,
    to_json,
)
from sanity_callbacks.report.finding import BUG_IN, FIRST_UPDATE, Finding, Skipped

FORMAT_VERSION = 1


@dataclass
class FirstStep:
    """The first training step of a run, or its first step if it does not train."""

    stage: str | None = None
    tensors: list[TensorFacts] = field(default_factory=list)
    unlisted_tensors: int = 0  # of a batch that has very many
    model: ModelFacts | None = None
    losses: list[LossFacts] = field(default_factory=list)
    loss: float | None = None  # the one that the step backpropagated or returned
    architecture: int = field(default=0, compare=False, repr=False)  # a hash that tells models apart within a process

    @property
    def devices(self) -> tuple[str, ...]:
        """The model's devices, or else the batch's. A framework may move the batch after the audit has seen it."""
        if self.model and self.model.devices:
            return self.model.devices
        return tuple(dict.fromkeys(tensor.device for tensor in self.tensors))

    @property
    def main_loss(self) -> LossFacts | None:
        """The first loss that has classes, or else the first loss."""
        return min(self.losses, key=lambda loss: loss.classes is None, default=None)

    def to_dict(self) -> dict[str, Any]:
        return {
            "stage": self.stage,
            "tensors": [to_json(tensor) for tensor in self.tensors],
            "unlisted_tensors": self.unlisted_tensors,
            "model": to_json(self.model) if self.model else None,
            "losses": [to_json(loss) for loss in self.losses],
            "loss": None if self.loss is None else number_to_json(self.loss),
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        return cls(
            stored["stage"],
            [from_json(TensorFacts, tensor) for tensor in stored["tensors"]],
            stored["unlisted_tensors"],
            from_json(ModelFacts, stored["model"]) if stored["model"] else None,
            [from_json(LossFacts, loss) for loss in stored["losses"]],
            None if stored["loss"] is None else number_from_json(stored["loss"]),
        )


@dataclass
class Contents:
    """All that a `Report` holds."""

    findings: list[Finding] = field(default_factory=list)
    checks: int = 0
    skipped: list[Skipped] = field(default_factory=list)
    batches: dict[str, int] = field(default_factory=dict)
    scanned_rows: int = 0
    rank: int | None = None
    first_step: FirstStep | None = None
    class_counts: dict[str, dict[int, int]] = field(default_factory=dict)  # by split
    ignored_findings: dict[str, int] = field(default_factory=dict)  # by code
    ignored_rules: list[str] = field(default_factory=list)  # they do not run, so their findings cannot be counted
    run: Run | None = field(default=None, compare=False)
    remarks: list[Finding] = field(default_factory=list)
    evidence: Evidence | None = None  # of a crash that got no finding
    class_names: dict[int, str] = field(default_factory=dict)  # the model's own, for the classes that were counted

    @property
    def codes(self) -> list[str]:
        """The rule codes of the findings, each once."""
        return list(dict.fromkeys(finding.code for finding in self.findings))

    @property
    def lacks_an_update(self) -> bool:
        """Whether the run was meant to train, and no update of its weights was seen."""
        return any(entry.what == FIRST_UPDATE and not entry.why.startswith(BUG_IN) for entry in self.skipped)

    @property
    def main_loss_over_the_data(self) -> LossFacts | None:
        """The first step's main loss, with the span of all stored labels if those can only be its own."""
        step = self.first_step or FirstStep()
        loss, counts = step.main_loss, self.class_counts.get(step.stage or "", {})
        is_alone = sum(other.classes is not None for other in step.losses) == 1
        if loss is None or loss.low is None or loss.high is None or not is_alone:
            return loss
        labels = [loss.low, loss.high, *(label for label, count in counts.items() if count)]
        return loss._replace(low=min(labels), high=max(labels))

    def to_dict(self) -> dict[str, Any]:
        """The report in the versioned form that `report_path` writes."""
        always = {
            "version": FORMAT_VERSION,
            "rank": self.rank,
            "checks": self.checks,
            "batches": dict(self.batches),
            "scanned_rows": self.scanned_rows,
            "findings": [finding.to_dict() for finding in self.findings],
            "skipped": [skipped._asdict() for skipped in self.skipped],
        }
        unless_empty = {
            "remarks": [remark.to_dict() for remark in self.remarks],
            "evidence": self.evidence.to_dict() if self.evidence else None,
            "run": to_json(self.run) if self.run else None,
            "ignored_findings": dict(self.ignored_findings),
            "ignored_rules": list(self.ignored_rules),
            "first_step": self.first_step.to_dict() if self.first_step else None,
            "class_counts": _with_labels_as(str, self.class_counts),
            "class_names": {str(label): name for label, name in self.class_names.items()},
        }
        return always | {name: value for name, value in unless_empty.items() if value}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """Read back what `to_dict` gave."""
        if stored.get("version") != FORMAT_VERSION:
            raise ValueError(f"the report's format version is {stored.get('version')!r}; expected {FORMAT_VERSION}")
        return cls(
            findings=[Finding.from_dict(entry) for entry in stored["findings"]],
            checks=stored["checks"],
            skipped=[Skipped(entry["what"], entry["why"]) for entry in stored["skipped"]],
            batches=stored["batches"],
            scanned_rows=stored["scanned_rows"],
            rank=stored["rank"],
            first_step=FirstStep.from_dict(stored["first_step"]) if "first_step" in stored else None,
            class_counts=_with_labels_as(int, stored.get("class_counts", {})),
            class_names={int(label): name for label, name in stored.get("class_names", {}).items()},
            ignored_findings=stored.get("ignored_findings", {}),
            ignored_rules=stored.get("ignored_rules", []),
            run=from_json(Run, stored["run"]) if "run" in stored else None,
            remarks=[Finding.from_dict(entry) for entry in stored.get("remarks", ())],
            evidence=Evidence.from_dict(stored["evidence"]) if "evidence" in stored else None,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore from a pickle, with defaults for the fields that an earlier release lacked."""
        vars(self).update(vars(Contents()) | state)


def _with_labels_as(kind: type, class_counts: dict[str, dict[Any, int]]) -> dict[str, dict[Any, int]]:
    return {split: {kind(label): count for label, count in counts.items()} for split, counts in class_counts.items()}
