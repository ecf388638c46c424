"""The audit of one step: runs each check at its moment, and decides when its findings are told."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from types import TracebackType
from typing import Any, Self

from torch import Tensor, nn

from sanity_callbacks.crash import failures
from sanity_callbacks.crash.diagnosis import diagnose
from sanity_callbacks.introspect import torch_internals
from sanity_callbacks.introspect.containers import leaves
from sanity_callbacks.introspect.names import Names
from sanity_callbacks.observe import blind_spots
from sanity_callbacks.observe.calls import Call, tensors_in
from sanity_callbacks.observe.observer import MOST_CALLS, Listener, Observer
from sanity_callbacks.observe.ops import Op
from sanity_callbacks.observe.origins import ancestry
from sanity_callbacks.ops import placement
from sanity_callbacks.ops.losses import LOSSES
from sanity_callbacks.rehearsal import Rehearsal, place_in_batch
from sanity_callbacks.report import Finding, SanityError
from sanity_callbacks.step import registry
from sanity_callbacks.step.adapter import Adapter, StepInfo
from sanity_callbacks.step.findings import Found, HeldFindings, any_error
from sanity_callbacks.step.followers import StepFollower
from sanity_callbacks.step.record import Objective, StepRecord
from sanity_callbacks.step.registry import When
from sanity_callbacks.step.reporter import Reporter
from sanity_callbacks.step.view import Step
from sanity_callbacks.stored.audit import StoredData
from sanity_callbacks.update.nan_watch import NanWatch

_MOST_FIELDS = 10_000
_SUMS_OF_LOSSES = LOSSES | {"add", "mul", "div", "sum", "mean"}
_UNSEEN = {
    blind_spots.COMPILED: "set eager_audit=True to see inside it",
    blind_spots.SCRIPTED: "TorchScript cannot be watched",
}


class StepAudit(Listener):
    """Watches one step from `open` to `close`, or for a `with` block."""

    def __init__(
        self,
        reporter: Reporter,
        adapter: Adapter,
        info: StepInfo,
        nan_watch: NanWatch,
        rehearsal: Rehearsal | None = None,
        has_trained: bool = False,
    ) -> None:
        self._reporter, self._ignored, self._nan_watch = reporter, reporter.settings.ignore, nan_watch
        self.observer = Observer(Names(info.roots), reporter.contain, reporter.settings.eager_audit)
        record = StepRecord(self.observer)
        self.step = Step(reporter.settings, adapter, info, record, reporter.skip, rehearsal, has_trained)
        self.stored_data: StoredData | None = None
        self.followers: Sequence[StepFollower] = ()
        self.when_closed: Callable[[StepAudit, bool], None] | None = None
        self._held = HeldFindings()
        self._has_error = False
        self.has_raised = False
        self._latest_loss: Objective | None = None

    def __enter__(self) -> Self:
        return self.open()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close(error)

    def open(self) -> Self:
        step = self.step
        try:
            self._record_batch()
            self._tell_followers(lambda follower: follower.step_opened(step))
            self._tell(self._findings(When.START))
            self.observer.attach(
                [*filter(None, [step.rehearsal]), step.record.uses, step.record, *self.followers, self]
            )
        except BaseException:
            self.observer.detach()
            self._release(is_clean=False)
            raise
        return self

    def _record_batch(self) -> None:
        origins, info = self.step.origins, self.step.info
        try:
            with torch_internals.unobserved():
                for leaf in islice(leaves(info.batch, "batch", kinds=(Tensor,)), _MOST_FIELDS):
                    origins.add_field(leaf)
                for name, value in (info.inputs or {}).items():
                    for leaf in islice(leaves(value, name, kinds=(Tensor,)), _MOST_FIELDS):
                        origins.add_field(leaf._replace(path=(name, *leaf.path), parents=(info.inputs, *leaf.parents)))
        except Exception as error:
            self._reporter.contain("the batch's names", error)
        for field in origins.fields if self.step.rehearsal else ():
            field.origin.place = place_in_batch(field.holders, info.transfer)

    def add_model(self, name: str, model: nn.Module) -> None:
        """For a loop whose models come to light as they are called."""
        self.step.info.roots[name] = model
        modules = list(nn.Module.modules(model))
        self.observer.modules.extend(modules)
        self.observer.avoid_compiled(modules)
        self.observer.names.refresh()
        if self.step.rehearsal:
            with torch_internals.OffTheRecord():
                self.step.rehearsal.attached(self.step.origins, self.observer.names)
        self._tell_followers(lambda follower: follower.model_found(self.step))

    def drop(self) -> None:
        """End what has turned out to be no step. Findings that were waiting for a loss go untold."""
        self.observer.detach()
        self._tell_followers(lambda follower: follower.step_dropped(self.step))
        self.step.record.release_tensors()
        self.step.info = replace(self.step.info, batch=None, inputs=None, data=(None, None))
        self._latest_loss = self.when_closed = None

    def returned(self, loss: Any, trained: bool) -> None:
        """The step has returned this. `trained` says that the framework will backpropagate it."""
        self.observer.detach()
        if isinstance(loss, Tensor) and trained:
            self.step.record.returned = self.step.origins.of(loss)
        if isinstance(loss, Tensor) and loss.numel() == 1:
            origin = self.step.origins.of(loss)
            terms = ancestry([origin], lambda term: term.op.name in _SUMS_OF_LOSSES)
            results = {seen.result for seen in self.step.record.losses}
            if trained or (not self.step.may_train and not results.isdisjoint(terms)):
                self._latest_loss = Objective(loss, origin, origin.site, trained)

    def close(self, error: BaseException | None = None) -> None:
        self.observer.detach()
        try:
            if error is None:
                self._conclude()
            else:
                self.explain(error)
        except BaseException as raised:
            self._end(raised if isinstance(raised, SanityError) else error or raised)
            raise
        self._end(error)

    def _end(self, error: BaseException | None) -> None:
        try:
            self._tell_followers(lambda follower: follower.step_ended(self.step, error))
        finally:
            self._release(is_clean=error is None)

    def _tell_followers(self, tell: Callable[[StepFollower], None]) -> None:
        for follower in self.followers:
            with self._reporter.containing(type(follower).__name__):
                tell(follower)

    def _release(self, is_clean: bool) -> None:
        self._flush()
        self._reporter.save()
        self.step.record.release_tensors()
        self.step.info = replace(self.step.info, batch=None, inputs=None, data=(None, None))
        self._latest_loss = None  # a traceback holds this object
        when_closed, self.when_closed = self.when_closed, None
        if when_closed:
            when_closed(self, is_clean)

    def wants(self, op: Op) -> bool:
        if op.name == "backward" or op.name in LOSSES:
            return True
        if not self.step.origins.is_complete:  # what is left to do is to keep a kernel from asserting
            return not op.is_slice and bool(self._checks(When.GUARD, op.name))
        moments = () if op.is_slice else (When.BEFORE, When.GUARD, When.AFTER)
        return self.step.rehearsal is not None or any(self._checks(when, op.name) for when in moments)

    def before(self, call: Call) -> None:
        if call.name == "backward":
            for loss in tensors_in(call.args[:1]):
                if loss.requires_grad:  # otherwise torch raises, and the step may want to catch that
                    self._judge_loss(Objective(loss, self.step.origins.of(loss), call.site, True))
            return
        checks = self._checks(When.BEFORE, call.name)
        if (guards := self._checks(When.GUARD, call.name)) and self._may_assert(call):
            checks += guards
        if found := self._run(checks, call):
            self._tell([*self._release_rest(), *(entry.finding for entry in found)])

    def after(self, call: Call) -> None:
        step = self.step
        if found := self._run(self._checks(When.AFTER, call.name), call):
            self._held.hold(found, step.origins.find(call.result) if isinstance(call.result, Tensor) else None)
        if step.rehearsal:
            self._held.hold(self._run(self._checks(When.REHEARSED, call.name), call), None)
            step.rehearsal.clash = []  # it holds the operands
        if call.name in LOSSES and step.record.losses:
            loss = step.record.losses[-1]
            if loss.value is not None and loss.result in call.made:
                self._latest_loss = Objective(loss.value, loss.result, call.site, False)

    def _may_assert(self, call: Call) -> bool:
        """On the host, and with operands on two devices, torch raises an error that does no harm."""
        with torch_internals.unobserved():
            if call.op.is_slice or all(tensor.is_cpu or tensor.is_meta for _, tensor in call.operands):
                return False
            return not placement.clash(call, self.step.origins, lambda tensor: tensor.device)

    def explain(self, error: BaseException) -> None:
        """Raise a SanityError in place of the error that ended the step, or add a note to it, or leave it alone."""
        if isinstance(error, SanityError) or self.has_raised or failures.passes_untouched(error):
            self._tell(self._release_rest(), may_raise=False)
            return
        findings = []
        with suppress(RuntimeError):  # the device has died since, and the error at hand came first
            findings = diagnose(self.step, error, self._reporter)
        self.step.count_check()
        self._tell([*self._release_rest(), *findings], may_raise=bool(findings), cause=error)
        self._reporter.crashed(error, [], self.step.info)

    def _judge_loss(self, objective: Objective) -> None:
        step = self.step
        if objective.trained:
            step.record.trained_losses.append(objective.origin)
        self._tell_followers(lambda follower: follower.loss_known(step, objective))
        findings = self._held.release_behind(objective.origin, objective.trained)
        self._has_error |= any_error(findings if objective.trained else [*findings, *self._held.findings])
        step.objective = objective
        step.count_check()
        found = self._reporter.run_checks(self._checks(When.LOSS), (step,), self._has_error)
        step.objective = None
        findings += [entry.finding for entry in found if not entry.awaits_update]
        waiting = [entry.finding for entry in found if entry.awaits_update]
        for finding in waiting:
            self._nan_watch.hold(step, finding)
        self._tell([*findings, *self._scanned([*findings, *waiting])])
        self.observer.names.refresh()  # a plain loop's step stays open until its next batch

    def _conclude(self) -> None:
        if self.has_raised:  # the step caught it, but on a GPU it would not have got this far
            raise SanityError(self._reporter.report)
        loss, self._latest_loss = self._latest_loss, None
        if loss and (loss.trained or not (self.step.record.trained_losses or self.step.info.stage == "train")):
            self._judge_loss(loss)
        findings = self._release_rest() + self._findings(When.END)
        self._tell([*findings, *self._scanned(findings)])

    def _scanned(self, findings: list[Finding]) -> list[Finding]:
        """Called whenever weights may be about to change."""
        if self.stored_data is None or self._has_error or any_error(findings):
            return []
        try:
            with torch_internals.OffTheRecord():
                stored = self.stored_data.check(self.step)
            told = {(finding.code, finding.severity) for finding in findings}
            return [finding for finding in stored if (finding.code, finding.severity) not in told]
        except Exception as error:
            self._reporter.contain("the scan", error)
            return []

    def _release_rest(self) -> list[Finding]:
        return self._held.release_rest(has_trained=bool(self.step.record.trained_losses))

    def _tell(self, findings: list[Finding], may_raise: bool = True, cause: BaseException | None = None) -> None:
        if not findings and not self.step.complaints:
            return
        self.observer.names.refresh()
        self._flush()
        self._has_error |= any_error(findings)
        if self._reporter.publish(findings, self.step.info, may_raise):
            self.has_raised = True
            raise SanityError(self._reporter.report) from cause

    def _flush(self) -> None:
        step, observer, reporter = self.step, self.observer, self._reporter
        named_calls = sum(count for name, count in observer.seen.items() if registry.is_named(name))
        reporter.report.checks += step.checks + named_calls
        step.checks = 0
        observer.seen.clear()
        for kind in observer.unseen:
            reporter.skip(f"{kind} code", _UNSEEN[kind])
        if any(isinstance(module, nn.DataParallel) and len(module.device_ids) > 1 for module in observer.modules):
            reporter.skip("the replicas of DataParallel", "they run in other threads")
        if not step.origins.is_complete:
            reporter.skip("where tensors came from", f"the step made more than {MOST_CALLS:,} calls")
        while step.complaints:
            reporter.complain(step.complaints.pop())

    def _checks(self, when: When, name: str | None = None) -> tuple[registry.Check, ...]:
        return registry.checks_for(when, name, self._ignored)

    def _run(self, checks: tuple[registry.Check, ...], call: Call) -> list[Found]:
        due = [check for check in checks if check.only_if is None or check.only_if(call)]
        if found := self._reporter.run_checks(due, (self.step, call)):
            self.observer.names.refresh()
        return found

    def _findings(self, when: When) -> list[Finding]:
        found = self._reporter.run_checks(self._checks(when), (self.step,), self._has_error)
        return [entry.finding for entry in found]
