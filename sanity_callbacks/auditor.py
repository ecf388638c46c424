"""The audit of one step: runs each check at its moment, and decides when its findings are told."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from types import TracebackType
from typing import Any, NamedTuple, Self, TypeVar

from torch import Tensor, nn

from sanity_callbacks import render, torch_internals
from sanity_callbacks.containers import leaves
from sanity_callbacks.observe import detours, failures, placement
from sanity_callbacks.observe.calls import Call, Op, tensors_in
from sanity_callbacks.observe.names import Names
from sanity_callbacks.observe.observer import Observer
from sanity_callbacks.observe.origins import Origin, ancestry
from sanity_callbacks.observe.rehearsal import place_in_batch
from sanity_callbacks.report import Finding, SanityError
from sanity_callbacks.rules import registry
from sanity_callbacks.rules.losses import LOSSES
from sanity_callbacks.rules.registry import IfTrained, When
from sanity_callbacks.rules.step import Objective, Scene, Step
from sanity_callbacks.run import Run
from sanity_callbacks.values import dtype_name

_Found = TypeVar("_Found")
_UNSEEN = {
    detours.COMPILED: "set eager_audit=True to see inside it",
    detours.SCRIPTED: "TorchScript cannot be watched",
}


class _Held(NamedTuple):
    """A finding about a call that succeeded, kept until it is known whether the loss depends on that call."""

    finding: Finding
    result: Origin | None
    only_if_trained: bool


class StepAudit:
    def __init__(self, run: Run, scene: Scene, scan: Callable[[Step], Iterable[Finding]] | None = None) -> None:
        self.run, self.scene = run, scene
        self.observer = Observer(Names(scene.roots), run.contain, run.rehearsal, run.settings.eager_audit)
        self.step = Step(run.settings, scene, self.observer)
        is_first = not run.audited(scene.stage, scene.dataloader)
        self._scan = (
            scan if is_first and run.settings.scan_labels and "label-range" not in run.settings.ignore else None
        )
        self._held: list[_Held] = []
        self._raised: SanityError | None = None
        self._latest_loss: Objective | None = None
        self._was_watching = False

    def __enter__(self) -> Self:
        return self.open()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close(error)

    def open(self) -> Self:
        self.run.count_batch(self.scene)
        self._was_watching = self.run.stop_watching()
        self._run_checks([self._record_batch])
        self._tell(self._run_step_checks(When.START))
        self.observer.attach(self)
        return self

    def _record_batch(self) -> Iterable[Finding]:
        for leaf in leaves(self.scene.batch, "batch", kinds=(Tensor,)):
            self.observer.origins.add_field(leaf)
        for field in self.observer.origins.fields if self.run.rehearsal else ():
            field.origin.place = place_in_batch(field.holders, self.scene.transfer)
        return ()

    def close(self, error: BaseException | None) -> None:
        self.observer.detach()
        try:
            if error is None:
                self._conclude()
            else:
                self.explain(error)
        finally:
            self._flush()
            self.run.save()
            self._raised = None  # its traceback holds this object
        if self._was_watching and error is None and self.scene.stage == "validation":
            self.run.start_watching(self.scene.roots)
        elif self.run.rehearsal:
            self.run.rehearsal.saw_everything = False

    def returned(self, loss: Any, trained: bool) -> None:
        """The step has returned this. `trained` says that the framework will backpropagate it."""
        self.observer.detach()
        if isinstance(loss, Tensor) and loss.numel() == 1:
            origin = self.observer.origins.of(loss)
            terms = ancestry([origin], lambda term: term.op.name in LOSSES | {"add", "mul", "div", "sum", "mean"})
            results = {seen.result for seen in self.step.losses}
            if trained or (not self.step.may_train and not results.isdisjoint(terms)):
                self._latest_loss = Objective(loss, origin, origin.site, trained)

    def wants(self, op: Op) -> bool:
        return registry.is_watched(op.name) or op.name == "backward" or self.run.rehearsal is not None

    def before(self, call: Call) -> None:
        if call.name == "backward":
            for loss in tensors_in(call.args[:1]):
                if loss.requires_grad:  # otherwise torch raises, and the step may want to catch that
                    self._judge_loss(Objective(loss, self.observer.origins.of(loss), call.site, True))
            return
        findings = self._run_call_checks(When.BEFORE, call)
        if registry.call_checks(When.GUARD, call.name):
            findings += self._run_checks([self._guard_kernel], call)
        if findings:
            self._tell([*self._release_all(), *map(_unwrapped, findings)])

    def after(self, call: Call) -> None:
        flagged = self._run_call_checks(When.AFTER, call)
        result = self.observer.origins.find(call.result) if isinstance(call.result, Tensor) else None
        self._held += [_Held(_unwrapped(found), result, isinstance(found, IfTrained)) for found in flagged]
        if self.run.rehearsal:
            self._held += [
                _Held(_unwrapped(found), None, False) for found in self._run_call_checks(When.REHEARSED, call)
            ]
        if self.step.losses and self.step.losses[-1].result is result and result and not result.shape:
            with torch_internals.unobserved():
                self._latest_loss = Objective(call.result.detach(), result, call.site, False)

    def explain(self, error: BaseException) -> None:
        """Raise a SanityError in place of the error that ended the step, or add a note to it, or leave it alone."""
        if isinstance(error, SanityError) or self._raised or failures.passes_untouched(error):
            self._tell(self._release_all(), may_raise=False)
            return
        findings = self._run_checks([self._diagnose], error)
        self.step.checks += 1
        self._tell([*self._release_all(), *findings], may_raise=bool(findings), cause=error)
        if self.run.gate:
            self.run.gate.stop(self.run.report, failed=True, crash=error)

    def _diagnose(self, error: BaseException) -> list[Finding]:
        call = failures.failed_call(error)
        explained = self._run_call_checks(When.FAILED, call) + self._run_call_checks(When.GUARD, call)
        findings = [finding for finding in map(_unwrapped, explained) if self.run.is_wanted(finding)]
        if not findings and (call.operands or call.name != failures.PYTHON):
            error.add_note(self._note(call))
        return findings

    def _note(self, call: Call) -> str:
        inside = f" in {self.step.layer(call.site.layer)}" if call.site.layer is not None else ""
        lines = [f"sanity_callbacks: `{call.op.label}` failed{inside}, at {call.site}"]
        for role, tensor in call.operands[:8]:
            origin = self.observer.origins.of(tensor)
            name = self.step.name_of(origin)
            facts = f"shape {origin.shape}, {dtype_name(tensor.dtype)}, on {tensor.device}"
            lines.append(f"  {role}: {facts}" + (f", from {name}" if name else ""))
        return "\n".join(map(render.printable, lines))

    def _guard_kernel(self, call: Call) -> list[Finding | IfTrained]:
        """On the host, and with operands on two devices, torch raises an error that does no harm."""
        is_on_host = all(tensor.is_cpu or tensor.is_meta for _, tensor in call.operands)
        if is_on_host or placement.clash(call, self.observer.origins, lambda tensor: tensor.device):
            return []
        return self._run_call_checks(When.GUARD, call)

    def _judge_loss(self, objective: Objective) -> None:
        step, findings = self.step, []
        if objective.trained:
            step.trained_losses.append(objective.origin)
        if self._held:
            behind = set(ancestry([objective.origin], lambda origin: origin.grad or not objective.origin.grad))
            held, self._held = self._held, []
            for entry in held:
                if entry.result is None or (objective.trained and entry.result in behind):
                    findings.append(entry.finding)
                else:
                    self._held.append(entry)
        step.findings += findings if objective.trained else [*findings, *(entry.finding for entry in self._held)]
        step.objective = objective
        step.checks += 1
        findings += self._run_step_checks(When.LOSS)
        step.objective = None
        self._tell([*findings, *self._scanned(findings)])

    def _conclude(self) -> None:
        if self._raised:  # the step caught it, but on a GPU it would not have got this far
            raise self._raised
        loss, self._latest_loss = self._latest_loss, None
        if loss and (loss.trained or not (self.step.trained_losses or self.scene.stage == "train")):
            self._judge_loss(loss)
        findings = self._release_all() + self._run_step_checks(When.END)
        self._tell([*findings, *self._scanned(findings)])

    def _scanned(self, findings: list[Finding]) -> list[Finding]:
        has_failed = any(finding.severity == "error" and self.run.is_wanted(finding) for finding in findings)
        return self._run_checks([self._scan], self.step) if self._scan and not has_failed else []

    def _release_all(self) -> list[Finding]:
        """What is still held was not backpropagated, so in training it cannot be certain to do harm."""
        held, self._held = self._held, []
        trains = bool(self.step.trained_losses)
        return [
            replace(entry.finding, severity="warning") if trains else entry.finding
            for entry in held
            if not entry.only_if_trained
        ]

    def _tell(self, findings: list[Finding], may_raise: bool = True, cause: BaseException | None = None) -> None:
        if not findings and not self.step.complaints:
            return
        self.observer.names.refresh()
        self._flush()
        self.step.findings += findings
        if error := self.run.publish(findings, self.scene, may_raise):
            self._raised = error
            raise error from cause

    def _flush(self) -> None:
        step, observer, report = self.step, self.observer, self.run.report
        report.checks += step.checks + sum(count for name, count in observer.seen.items() if registry.is_named(name))
        report.scanned_rows += step.scanned_rows
        step.checks = step.scanned_rows = 0
        observer.seen.clear()
        for reason in observer.unseen:
            self.run.skip(f"{reason} code", _UNSEEN[reason])
        if any(isinstance(module, nn.DataParallel) and len(module.device_ids) > 1 for module in observer.modules):
            self.run.skip("the replicas of DataParallel", "they run in other threads")
        for what, why in step.skipped.items():
            self.run.skip(what, why)
        while step.complaints:
            self.run.complain(step.complaints.pop())
            if self.run.gate:  # `check` was asked for something that it cannot do
                self.run.gate.stop(report, failed=True)

    def _run_call_checks(self, when: When, call: Call) -> list[Finding | IfTrained]:
        return self._run_checks(registry.call_checks(when, call.name), self.step, call)

    def _run_step_checks(self, when: When) -> list[Finding]:
        return self._run_checks(registry.STEP_CHECKS[when], self.step)

    def _run_checks(self, checks: Sequence[Callable[..., Iterable[_Found]]], *arguments: Any) -> list[_Found]:
        found: list[_Found] = []
        if checks:
            with torch_internals.OffTheRecord():
                for check in checks:
                    try:
                        found += check(*arguments)
                    except Exception as error:
                        self.run.contain(getattr(check, "__name__", "the label scan"), error)
        return found


def _unwrapped(found: Finding | IfTrained) -> Finding:
    return found.finding if isinstance(found, IfTrained) else found
