"""What a check may know about the step that it judges, and how it words a finding."""

import sys
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, TypeVar

from torch import Tensor, nn

from sanity_callbacks.authors import PACKAGE, comes_from
from sanity_callbacks.config.settings import Settings
from sanity_callbacks.introspect import source
from sanity_callbacks.introspect.best_effort import best_effort
from sanity_callbacks.introspect.names import Names
from sanity_callbacks.introspect.sites import Site, locate, outward
from sanity_callbacks.observe.blind_spots import runs_replicas
from sanity_callbacks.observe.calls import Call
from sanity_callbacks.observe.origins import SAME_VALUES, Origin, Origins
from sanity_callbacks.ops.losses import Loss, loss_of
from sanity_callbacks.report import Finding, Severity
from sanity_callbacks.step import libraries
from sanity_callbacks.step.adapter import Adapter, StepInfo
from sanity_callbacks.step.record import Objective, StepRecord

_State = TypeVar("_State")


@dataclass
class Step:
    """A check's view of a step. A check reads it, and writes only to its own `state`, `skip` and `complaints`."""

    settings: Settings
    adapter: Adapter
    info: StepInfo
    record: StepRecord
    skip: Callable[[str, str], None]  # lists what could not be seen, and why
    has_trained: bool = False  # earlier in this run
    is_first: bool = False  # of its loader
    objective: Objective | None = None  # the latest, while the LOSS checks run
    complaints: list[str] = field(default_factory=list)  # of options that do not fit this run
    checks: int = 0  # of things other than calls
    states: dict[type, Any] = field(default_factory=dict)

    @property
    def stage(self) -> str | None:
        return self.info.stage

    @property
    def batch(self) -> Any:
        return self.info.batch

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The batch's tensors that are still alive, by their names."""
        return {field.name: tensor for field in self.origins.fields if (tensor := field.origin.tensor()) is not None}

    @property
    def origins(self) -> Origins:
        return self.record.origins

    @property
    def names(self) -> Names:
        return self.record.observer.names

    @property
    def modules(self) -> Collection[nn.Module]:
        return self.record.observer.modules

    @property
    def may_train(self) -> bool:
        return self.info.stage in (None, "train")

    @property
    def is_validation_of_a_fit(self) -> bool:
        return self.info.stage == "validation" and bool(self.info.optimizers)

    @property
    def has_replicas(self) -> bool:
        """Whether a DataParallel runs the model in other threads."""
        return self.info.has_replicas or any(map(runs_replicas, self.modules))

    def state(self, kind: type[_State]) -> _State:
        """The step's one instance of this class, in which a rule keeps state between its checks."""
        if kind not in self.states:
            self.states[kind] = kind()
        state: _State = self.states[kind]
        return state

    def loss(self, call: Call) -> Loss | None:
        return loss_of(self.origins, call)

    def advice(self, edit: str, default: str, site: Site | None = None, **values: object) -> str:
        """The words for a named edit: those of the library that made the call at `site`, or the framework's.

        Empty if the library's model has no such option.
        """
        wording = libraries.wording(edit, site, self.modules, values) if site else None
        wording = self.adapter.advice.get(edit) if wording is None else wording
        return default if wording is None else wording.format(**values)

    def data_advice(self, edit: str, default: str, **values: object) -> str:
        """The words for an edit of the data, called `{data}` in `default`. Data already trained on is left alone."""
        if self.info.stage == "validation" and self.has_trained:
            return default.replace("{data}", "the validation data")
        return self.advice(edit, default.replace("{data}", "the dataset"), None, **values)

    def rerun_advice(self, gain: str) -> str:
        """The advice to audit every batch. Empty where this run has done so."""
        return "" if self.settings.batches < 0 else f"rerun with `batches=-1`, which {gain}"

    def layer(self, module: nn.Module | None) -> str:
        name, kind = self.names.layer(module), type(module).__name__
        return "the model" if name is None else f"`{name}`" if name == kind else f"`{name}` ({kind})"

    @best_effort(None)
    def name_of(self, origin: Origin, frame: FrameType | None = None) -> str | None:
        """The batch entry, attribute or variable that holds these numbers."""
        if field := self.origins.field_behind(origin):
            return f"`{field.name}`"
        for candidate in (origin.maker(), *origin.lineage(SAME_VALUES)):
            tensor = candidate.tensor()
            if tensor is not None and (holder := self.names.holder(tensor, None if candidate.parents else frame)):
                return str(holder)
        return None

    def describe(self, tensor: Tensor | Origin, fallback: str, frame: FrameType | None = None) -> str:
        """The user's name for the tensor, in backticks, or else `fallback`."""
        return self.name_of(self.origins.of(tensor) if isinstance(tensor, Tensor) else tensor, frame) or fallback

    def made_by(self, origin: Origin) -> str:
        """Describe the call that made a tensor, as in "`F.softmax` in `net.head` at model.py:12"."""
        layer = origin.site.layer
        inside = f" in {self.layer(layer)}" if layer is not None and layer is not self.info.roots.get("") else ""
        return f"`{origin.op.label}`{inside} at {origin.site}"

    def finding(
        self,
        code: str,
        site: Site | None,
        message: str,
        help: str = "",
        notes: Iterable[str | None] = (),
        severity: Severity = "error",
        cause: object = None,
    ) -> Finding:
        """Build a finding at `site`, or without one at the line that started the run."""
        if site is None or site == Site():
            past_the_check = next((frame for frame in outward(sys._getframe(1)) if comes_from(frame, PACKAGE)), None)
            site = locate(past_the_check)._replace(layer_ref=None, library_frame=None)
        all_notes = [note for note in ([notes] if isinstance(notes, str) else notes) if note]
        if site.is_in_a_library:
            text = source.line_of_call(site)
            all_notes.append(f"the call is in {site}" + (f": `{text}`" if text else ""))
        layer = self.names.layer(site.layer)
        return Finding(
            code,
            severity,
            message,
            help,
            tuple(all_notes),
            site.file,
            site.line,
            source.line_text(site.file, site.line) or None,
            layer,
            cause=str((site.file, site.line, layer, site.library_frame) if cause is None else cause),
        )
