"""The audit of one step: runs each check at its moment, and decides when its findings are reported."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice, product
from types import TracebackType
from typing import Any, Self

from torch import Tensor, nn

from sanity_callbacks.introspect import reserve, torch_internals
from sanity_callbacks.introspect.containers import leaves
from sanity_callbacks.observe import blind_spots
from sanity_callbacks.observe.calls import Call, tensors_in
from sanity_callbacks.observe.observer import MOST_CALLS, Listener
from sanity_callbacks.observe.ops import Op
from sanity_callbacks.observe.origins import Field, ancestry
from sanity_callbacks.ops import placement
from sanity_callbacks.ops.losses import LOSSES
from sanity_callbacks.report import Finding, SanityError, is_a_finding
from sanity_callbacks.step import registry
from sanity_callbacks.step.adapter import StepInfo
from sanity_callbacks.step.findings import ErrorIfApplied, Found, HeldFindings, any_error
from sanity_callbacks.step.followers import Follower
from sanity_callbacks.step.record import Objective
from sanity_callbacks.step.registry import When
from sanity_callbacks.step.reporter import Due, Reporter
from sanity_callbacks.step.side_passes import SIDE_PASS
from sanity_callbacks.step.view import Step

__tracebackhide__ = is_a_finding

_MOST_FIELDS = 10_000
_SUMS_OF_LOSSES = LOSSES | {"add", "mul", "div", "sum", "mean"}
_UNSEEN = {
    blind_spots.COMPILED: "set eager_audit=True to see inside it",
    blind_spots.SCRIPTED: "TorchScript cannot be watched",
}


class StepAudit(Listener):
    """Watches one step from `open` to `close`, or for a `with` block."""

    def __init__(self, reporter: Reporter, step: Step, followers: Sequence[Follower]) -> None:
        self.step, self._observer = step, step.record.observer
        self._reporter, self._followers = reporter, followers
        self._held = step.state(HeldFindings)
        self._is_open = self._has_error = self._has_raised = False
        self._skipped_before = list(reporter.report.skipped)
        self._latest_loss: Objective | None = None

    def __enter__(self) -> Self:
        return self.open()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close(error)

    def open(self) -> Self:
        step, self._is_open = self.step, True
        try:
            self._record_batch()
            self._notify(lambda follower: follower.step_opened(step))
            self._publish(self._findings(When.START))
            self._observer.attach([step.record.uses, step.record, *self._followers, self])
        except BaseException as error:
            self._observer.detach()
            self._end(error)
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

    def add_model(self, name: str, model: nn.Module) -> None:
        """Add a model to the open step, for a loop whose models are found only as they are called."""
        self.step.info.roots[name] = model
        modules = list(nn.Module.modules(model))
        self._observer.modules.extend(modules)
        self._observer.avoid_compiled(modules)
        self._observer.names.refresh()
        self._notify(lambda follower: follower.model_found(self.step))

    def set_inputs(self, fields: Sequence[Field]) -> None:
        self._notify(lambda follower: follower.inputs_found(self.step, fields))

    def drop(self, is_a_side_pass: bool) -> None:
        """End what has turned out to be no step, and discard the findings that were waiting for a loss."""
        self._observer.detach()
        self._notify(lambda follower: follower.step_dropped(self.step))
        self._reporter.restore_skipped(self._skipped_before)
        remarks = self._reporter.findings(self._reporter.due(SIDE_PASS, self.step)) if is_a_side_pass else []
        self._release()
        self._reporter.publish(remarks, StepInfo({}))

    def returned(self, loss: Any, trained: bool) -> None:
        """Record what the step has returned. `trained` says that the framework will backpropagate it."""
        self._observer.detach()
        self.step.record.returned_none = trained and loss is None
        if isinstance(loss, Tensor) and trained:
            self.step.record.returned = self.step.origins.of(loss)
        if isinstance(loss, Tensor) and loss.numel() == 1:
            origin = self.step.origins.of(loss)
            terms = ancestry([origin], lambda term: term.op.name in _SUMS_OF_LOSSES)
            results = {seen.result for seen in self.step.record.losses}
            if trained or (not self.step.may_train and not results.isdisjoint(terms)):
                self._latest_loss = Objective(loss, origin, origin.site, trained)

    def close(self, error: BaseException | None = None) -> None:
        reserve.give_back(error)
        if not self._is_open:
            return
        self._observer.detach()
        try:
            if error is None:
                self._conclude()
            else:
                self._explain(error)
        except BaseException as raised:
            self._end(raised if isinstance(raised, SanityError) else error or raised)
            raise
        self._end(error)

    def _end(self, error: BaseException | None) -> None:
        try:
            self._notify(lambda follower: follower.step_ended(self.step, error))
        finally:
            self._flush()
            self._reporter.save()
            self._release()

    def _notify(self, hook: Callable[[Follower], None]) -> None:
        for follower in self._followers:
            with self._reporter.containing(type(follower).__name__):
                hook(follower)

    def _release(self) -> None:
        self._is_open, self._followers = False, ()  # a follower may hold this audit
        self.step.record.release_tensors()
        self.step.info = replace(self.step.info, batch=None, inputs=None, data=(None, None))
        self._latest_loss = None  # a traceback holds this object

    def wants(self, op: Op) -> bool:
        if op.name == "backward" or op.name in LOSSES:
            return True
        # In a step too long to record, what is left to do is to keep a kernel from asserting.
        moments = (When.BEFORE, When.GUARD, When.AFTER) if self.step.origins.is_complete else (When.GUARD,)
        return not op.is_slice and any(self._reporter.due(when, subject=op.name) for when in moments)

    def before(self, call: Call) -> None:
        if call.name == "backward":
            for loss in tensors_in(call.args[:1]):
                if loss.requires_grad:  # otherwise torch raises, and the step may want to catch that
                    self._judge_loss(Objective(loss, self.step.origins.of(loss), call.site, True))
            return
        due = self._due(When.BEFORE, call)
        if (guards := self._due(When.GUARD, call)) and self._may_assert(call):
            due += guards
        findings = [entry.finding for entry in self._run(due)]
        self._publish([*self._release_rest(), *findings] if any_error(findings) else findings)

    def after(self, call: Call) -> None:
        step = self.step
        if found := self._run(self._due(When.AFTER, call)):
            self._held.hold(found, step.origins.find(call.result) if isinstance(call.result, Tensor) else None)
        if call.name in LOSSES and step.record.losses:
            loss = step.record.losses[-1]
            if loss.value is not None and loss.result in call.made:
                self._latest_loss = Objective(loss.value, loss.result, call.site, False)

    def _may_assert(self, call: Call) -> bool:
        """Whether bad values would make a kernel assert. On the host, or across devices, torch only raises."""
        with torch_internals.unobserved():
            if call.op.is_slice or all(tensor.is_cpu or tensor.is_meta for _, tensor in call.operands):
                return False
            return not placement.clash(call, self.step.origins, lambda tensor: tensor.device)

    def _explain(self, error: BaseException) -> None:
        """Raise a SanityError in place of the error that ended the step, if a follower finds its cause."""
        followers = () if isinstance(error, SanityError) or self._has_raised else self._followers
        findings = [finding for follower in followers for finding in follower.step_failed(self.step, error)]
        self._publish([*self._release_rest(), *findings], may_raise=any_error(findings), cause=error)

    def _judge_loss(self, objective: Objective) -> None:
        step = self.step
        if objective.trained:
            step.record.trained_losses.append(objective.origin)
        self._notify(lambda follower: follower.loss_known(step, objective))
        findings = self._held.release_behind(objective.origin, objective.trained)
        self._has_error |= any_error(findings if objective.trained else [*findings, *self._held.findings])
        step.objective = objective
        step.checks += 1
        found = self._reporter.run_checks(self._reporter.due(When.LOSS, step), self._has_error)
        step.objective = None
        findings += [entry.finding for entry in found if entry.kind is not ErrorIfApplied]
        waiting = [entry.finding for entry in found if entry.kind is ErrorIfApplied]
        for follower, finding in product(self._followers, waiting):
            follower.update_awaited(step, finding)
        self._publish([*findings, *self._foreseen([*findings, *waiting])])
        self._observer.names.refresh()  # a plain loop's step stays open until its next batch

    def _conclude(self) -> None:
        if self._has_raised:  # the step caught it, but on a GPU it would not have got this far
            raise SanityError(self._reporter.report)
        loss, self._latest_loss = self._latest_loss, None
        if loss and (loss.trained or not (self.step.record.trained_losses or self.step.stage == "train")):
            self._judge_loss(loss)
        findings = self._release_rest() + self._findings(When.END)
        self._publish([*findings, *self._foreseen(findings)])

    def _foreseen(self, findings: list[Finding]) -> list[Finding]:
        """The followers' findings about later batches, unless there is an error or these findings say the same."""
        if self._has_error or any_error(findings):
            return []
        known = {(finding.code, finding.severity) for finding in findings}
        foreseen = (finding for follower in self._followers for finding in follower.foresee(self.step))
        return [finding for finding in foreseen if (finding.code, finding.severity) not in known]

    def _release_rest(self) -> list[Finding]:
        return self._held.release_rest(has_trained=bool(self.step.record.trained_losses))

    def _publish(self, findings: list[Finding], may_raise: bool = True, cause: BaseException | None = None) -> None:
        if not findings and not self.step.complaints:
            return
        self._observer.names.refresh()
        self._flush()
        self._has_error |= any_error(findings)
        try:
            self._reporter.publish(findings, self.step.info, may_raise, cause)
        except SanityError:
            self._has_raised = True
            raise

    def _flush(self) -> None:
        step, observer, reporter = self.step, self._observer, self._reporter
        named_calls = sum(count for name, count in observer.seen.items() if registry.is_named(name))
        reporter.count_work(checks=step.checks + named_calls)
        step.checks = 0
        observer.seen.clear()
        for kind in observer.unseen:
            reporter.skip(f"{kind} code", _UNSEEN[kind])
        if step.has_replicas:
            reporter.skip("the replicas of DataParallel", "they run in other threads")
        if not step.origins.is_complete:
            reporter.skip("where tensors came from", f"the step made more than {MOST_CALLS:,} calls")
        while step.complaints:
            reporter.complain(step.complaints.pop())

    def _due(self, when: When, call: Call) -> Due:
        return self._reporter.due(when, self.step, call, subject=call.name)

    def _run(self, due: Due) -> list[Found]:
        if found := self._reporter.run_checks(due) if due else []:
            self._observer.names.refresh()
        return found

    def _findings(self, when: When) -> list[Finding]:
        return self._reporter.findings(self._reporter.due(when, self.step), self._has_error)
