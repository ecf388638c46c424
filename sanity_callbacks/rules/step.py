"""What a rule may know about the step that it judges, and how it words a finding."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sanity_callbacks.config import Settings
from sanity_callbacks.observe import source
from sanity_callbacks.observe.calls import Call
from sanity_callbacks.observe.names import Names
from sanity_callbacks.observe.observer import Observer
from sanity_callbacks.observe.origins import BATCH, SAME_VALUES, Origin, Origins
from sanity_callbacks.observe.rehearsal import Transfer
from sanity_callbacks.observe.sites import Author, Site, author_of, locate, outward
from sanity_callbacks.report import Finding, Severity
from sanity_callbacks.rules.registry import Rule

LIGHTNING, SKORCH, TORCH = "lightning", "skorch", "torch"


@dataclass
class Scene:
    """What an adapter tells the audit about one step."""

    framework: str
    roots: dict[str, Any]  # what the framework moves and trains, by name; the main model's is empty
    stage: str | None = None
    batch: Any = None
    batch_index: int | None = None
    dataloader: int = 0
    device: torch.device | None = None  # where the framework means the step to run
    optimizers: Sequence[Any] = ()
    scales_gradients: bool = False
    may_pass_gradients_on: bool = False  # by hand, in a hook that runs after the step
    step_is_compiled: bool = False
    transfer: Transfer = Transfer.UNKNOWN
    data: tuple[Any, Any] = (None, None)  # skorch's X and y, as they were given


class SeenLoss(NamedTuple):
    name: str
    site: Site
    classes: int | None
    ignore_index: int | None
    reduction: str
    prediction: Origin
    result: Origin
    labels: Tensor | None  # class indices


class LabelUse(NamedTuple):
    """A call that needed each entry of a tensor to be a class in [low, classes)."""

    labels: Origin
    classes: int
    ignore_index: int | None
    label: str
    site: Site
    user_lines: tuple[tuple[str, int], ...]
    unsettled_fields: int
    low: int = 0
    takes_ignore_index: bool = False
    scores: Origin | None = None  # the tensor that has one entry for each class


class Objective(NamedTuple):
    """The loss that a step backpropagates or returns."""

    value: Tensor
    origin: Origin
    site: Site
    trained: bool


@dataclass
class Step:
    settings: Settings
    scene: Scene
    observer: Observer
    losses: list[SeenLoss] = field(default_factory=list)
    label_uses: list[LabelUse] = field(default_factory=list)
    objective: Objective | None = None  # the latest, while the LOSS checks run
    trained_losses: list[Origin] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    complaints: list[str] = field(default_factory=list)  # options that do not fit this run
    memory: dict[object, Any] = field(default_factory=dict)  # what a rule keeps between its own checks
    checks: int = 0
    scanned_rows: int = 0

    @property
    def origins(self) -> Origins:
        return self.observer.origins

    @property
    def names(self) -> Names:
        return self.observer.names

    @property
    def may_train(self) -> bool:
        return self.scene.stage in (None, "train")

    @property
    def is_validation_of_a_fit(self) -> bool:
        return self.scene.stage == "validation" and bool(self.scene.optimizers)

    def advice(self, default: str, **by_framework: str) -> str:
        return by_framework.get(self.scene.framework, default)

    def note_label_use(self, call: Call, labels: Tensor, classes: int, ignore_index: int | None, **more: Any) -> None:
        lines = []
        for frame in outward(call.frame):
            if author_of(frame) is Author.USER:
                lines.append((frame.f_code.co_filename, frame.f_lineno))
            elif author_of(frame) is Author.FRAMEWORK:
                break
        origin, unsettled = self.origins.of(labels), self.observer.unsettled_fields
        self.label_uses.append(
            LabelUse(origin, classes, ignore_index, call.op.label, call.site, tuple(lines), unsettled, **more)
        )

    def layer(self, module: nn.Module | None) -> str:
        name, kind = self.names.layer(module), type(module).__name__
        return "the model" if name is None else f"`{name}`" if name == kind else f"`{name}` ({kind})"

    def name_of(self, origin: Origin, frame: FrameType | None = None) -> str | None:
        """The batch entry, attribute or variable that holds these numbers."""
        maker = origin.maker()
        if maker.op is BATCH:
            return f"`{self.origins.fields[maker.fields.bit_length() - 1].name}`"
        for candidate in (maker, *origin.lineage(SAME_VALUES)):
            tensor = candidate.tensor()
            if tensor is not None and (holder := self.names.holder(tensor, None if candidate.parents else frame)):
                return str(holder)
        return None

    def describe(self, origin: Origin, fallback: str, frame: FrameType | None = None) -> str:
        return self.name_of(origin, frame) or fallback

    def made_by(self, origin: Origin) -> str:
        """As in "`F.softmax` in `net.head` at model.py:12"."""
        layer = origin.site.layer
        inside = f" in {self.layer(layer)}" if layer is not None and layer is not self.scene.roots.get("") else ""
        return f"`{origin.op.label}`{inside} at {origin.site}"

    def finding(
        self,
        rule: Rule,
        site: Site | None,
        message: str,
        help: str,
        notes: Iterable[str | None] = (),
        severity: Severity = "error",
        cause: object = None,
    ) -> Finding:
        """Without a site, the finding points at the line that started the run."""
        if site is None or site == Site():
            site = locate(outward(sys._getframe()))._replace(layer=None, issuer=None)
        all_notes = [note for note in notes if note]
        if site.issuer and site.issuer.author is Author.LIBRARY:
            all_notes.append(f"the call is in {site}: `{source.line_text(site.issuer.file, site.issuer.line)}`")
        layer = self.names.layer(site.layer)
        return Finding(
            rule.code,
            severity,
            message,
            help,
            tuple(all_notes),
            site.file,
            site.line,
            source.line_text(site.file, site.line) or None,
            layer,
            cause=str((site.file, site.line, layer, site.issuer) if cause is None else cause),
        )
