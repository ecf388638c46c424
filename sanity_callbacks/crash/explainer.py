"""Keeps what the first steps showed, and explains the exception that ends a step or a run."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sanity_callbacks.contract.view import Contract
from sanity_callbacks.crash import failed_load, failures, rebuilding
from sanity_callbacks.crash.asserts import assert_causes
from sanity_callbacks.crash.asserts.late_asserts import LateAsserts, LoaderKey
from sanity_callbacks.crash.diagnosis import REFUSED, add_note, diagnose
from sanity_callbacks.crash.evidence import evidence_of
from sanity_callbacks.crash.history import Baseline, History, Served, layouts_of
from sanity_callbacks.crash.memory.allocator import resident_bytes
from sanity_callbacks.crash.view import MISTAKES, Crash, Kind, fault_of_the_device
from sanity_callbacks.introspect import device_errors, graph_internals, torch_internals
from sanity_callbacks.introspect.containers import attributes, leaves
from sanity_callbacks.introspect.error_text import steers_the_run
from sanity_callbacks.introspect.names import Names
from sanity_callbacks.observe.calls import Call
from sanity_callbacks.observe.loader_watch import LoaderWatch, rows_in_order
from sanity_callbacks.observe.observer import Observer
from sanity_callbacks.report import Finding, SanityError, SanityWarning
from sanity_callbacks.report.evidence import OPENING
from sanity_callbacks.step.adapter import Adapter, StepInfo
from sanity_callbacks.step.findings import any_error
from sanity_callbacks.step.followers import Follower
from sanity_callbacks.step.record import StepRecord
from sanity_callbacks.step.reporter import Reporter
from sanity_callbacks.step.view import Step

_TASK = "the explanation of the crash"  # as it is listed if it fails


class CrashExplainer(Follower):
    """Records each loader's first step, and explains a later crash by comparing with it."""

    def __init__(self, reporter: Reporter, adapter: Adapter, loaders: LoaderWatch) -> None:
        self._reporter, self._adapter, self._loaders = reporter, adapter, loaders
        self._baselines: dict[LoaderKey, Baseline] = {}
        self._asserts: LateAsserts | None = None
        self._explained: BaseException | None = None
        self._resident_at_start = resident_bytes()
        self._first_node_at_refusal: int | None = None  # of an audited step that has run out of memory

    def begin(self, info: StepInfo) -> None:
        """Start keeping batches on the host if the run is on an accelerator. Called before any batch is loaded."""
        if info.device is not None and info.device.type != "cpu":
            self.keep_host_batches()

    def expect_training(self) -> None:
        """Keep host batches if an accelerator is in use. A plain loop shows its device only after loading some."""
        if torch_internals.is_an_accelerator_in_use():
            self.keep_host_batches()

    def keep_host_batches(self) -> None:
        self._asserts = self._asserts or LateAsserts(self._loaders)
        self._asserts.batches.start()

    def close(self) -> None:
        """Release the explained error and the kept batches."""
        self._explained = None
        if self._asserts:
            self._asserts.batches.stop()

    def step_opened(self, step: Step) -> None:
        step.states[History] = replace(self._history(step.info), first_node=graph_internals.nodes_made())

    def step_failed(self, step: Step, error: BaseException) -> list[Finding]:
        if _is_left_to_the_run(error):
            return []
        step.checks += 1
        with self._reporter.containing_even_the_device(_TASK):
            crash = Crash(error, failures.failed_call(error), step, True, partial(self._served, step.info))
            findings = diagnose(step, crash, self._reporter)
            if not any_error(findings):
                self._add_evidence(step, crash)
            return findings
        return []

    def step_ended(self, step: Step, error: BaseException | None) -> None:
        key = step.stage, step.info.dataloader
        is_refused = error is not None and device_errors.is_out_of_memory(error)
        self._first_node_at_refusal = step.state(History).first_node if is_refused else None
        if error is None and key not in self._baselines:
            first = self._baselines[key] = Baseline(step)
            if step.stage and _is_on_an_accelerator(step):
                self.keep_host_batches()
            elif self._asserts and step.info.is_stage_guessed and step.may_train:
                self._asserts.batches.stop()
                self._asserts = None
            if self._asserts:
                self._asserts.learn(step, first)
        elif error is not None and not _is_left_to_the_run(error):
            self._explained = error
            if not isinstance(error, SanityError):
                self._reporter.crashed(error, [], step.info)

    def explain(self, error: BaseException, info: StepInfo, may_be_caught: bool) -> None:
        """Add the findings or the evidence to an error that has ended the run, unless an audited step has done so."""
        if not needs_explaining(error) or any(cause is self._explained for cause in _causes(error)):
            return
        if (batch := failed_load.batch_number(error)) is not None:
            info = replace(info, batch=None, batch_index=batch)
        self._explained, step, refusal, findings = error, self._step(info), [], []
        step.state(History).has_gradients_off = not torch.is_grad_enabled()
        if device_errors.is_out_of_memory(error):
            step.state(History).first_node, self._first_node_at_refusal = self._first_node_at_refusal, None
        with self._reporter.containing_even_the_device(_TASK):
            crash = Crash(error, self._failed_call(step, error), step, False, partial(self._served, info))
            if not self._baselines and info.data[0] is not None and info.stage != "predict" and crash.kind in MISTAKES:
                refusal = self._reporter.findings(self._reporter.due(REFUSED, step, crash))
            findings = [] if refusal else self._findings(step, crash)
            if not any_error([*refusal, *findings]):
                self._add_evidence(step, crash)
        for first in self._baselines.values():
            first.record.release_tensors()
        self._reporter.publish(refusal, info, cause=error)
        findings = self._reporter.revise(findings)
        for finding in findings:
            add_note(error, replace(finding, rank=self._reporter.report.rank))
        if findings or not (may_be_caught or device_errors.is_out_of_memory(error)):  # a script may try again
            self._reporter.crashed(error, findings, replace(info, stage=None, batch_index=None))

    def _add_evidence(self, step: Step, crash: Crash) -> None:
        if not _has_a_note(crash.raised):
            with self._reporter.containing_even_the_device(_TASK):
                if evidence := evidence_of(step, crash, self._loaders.passes()):
                    add_note(crash.raised, self._reporter.set_evidence(evidence))

    def _failed_call(self, step: Step, error: BaseException) -> Call | None:
        """Rebuild the call that has failed unobserved, with the origins that its operands had in the first step."""
        if fault_of_the_device(error):
            return failures.failed_call(error)
        if first := self._baseline(step.info):
            first.revive(step.batch)
        else:
            for leaf in leaves(step.batch, "batch", kinds=(Tensor,)):
                step.origins.add_field(leaf)
        call = rebuilding.rebuilt_call(error, step.origins, first.origins if first else [])
        if call and call.name == "backward":
            rebuilding.point_at_the_loss(call, step.record)
        return call

    def _findings(self, step: Step, crash: Crash) -> list[Finding]:
        info, first = step.info, self._baseline(step.info)
        predicted = [finding for finding in self._reporter.report.findings if finding.severity == "error"]
        if predicted and crash.kind is Kind.DEVICE_ASSERT:  # under `fail_on="never"` the run has gone on to its assert
            return predicted[-1:]
        if self._asserts and crash.kind in Kind.DEVICE_ASSERT | Kind.DEVICE_FAILURE:
            findings = assert_causes.explain(crash, info, self._asserts, partial(self._step_of, info), self._reporter)
        else:
            findings = diagnose(step, crash, self._reporter, first.terms if first and crash.kind in MISTAKES else ())
        return [_in_step(finding, info) if finding.stage is None else finding for finding in findings]

    def _step_of(self, info: StepInfo, key: LoaderKey) -> Step:
        return self._step(replace(info, stage=key[0], dataloader=key[1], batch=None))

    def _baseline(self, info: StepInfo) -> Baseline | None:
        """The first step of the same loader, or else of training, or else of any loader."""
        baselines = self._baselines
        return (
            baselines.get((info.stage, info.dataloader))
            or baselines.get(("train", 0))
            or next(iter(baselines.values()), None)
        )

    def _step(self, info: StepInfo) -> Step:
        reporter, first = self._reporter, self._baseline(info)
        record = first.record if first else StepRecord(Observer(Names(info.roots), reporter.contain))
        states: dict[type, Any] = {History: self._history(info), Contract: first.contract if first else Contract()}
        has_trained = ("train", 0) in self._baselines
        return Step(reporter.settings, self._adapter, info, record, reporter.skip, has_trained, states=states)

    def _history(self, info: StepInfo) -> History:
        first = self._baseline(info)
        known = History(baselines=self._baselines.values(), resident_at_start=self._resident_at_start)
        if first:
            known.first_batch, known.nodes_of_first_step = first.batch, first.nodes
            known.is_still_first_step = first.is_about(info)
            known.is_of_this_loader = (info.stage, info.dataloader) in self._baselines
        if known.is_of_this_loader and (facts := self._reporter.report.first_step) and facts.stage == info.stage:
            known.counted_from_zero = frozenset(loss.classes for loss in facts.losses if loss.classes and loss.low == 0)
        return known

    def _served(self, info: StepInfo) -> Served | None:
        """The batch's rows and loader, if exactly one loader has lately drawn a batch of its number and size."""
        if info.batch_index is None or info.batch is None:
            return None
        sizes = {size for layout in layouts_of(info.batch).values() for size in layout.shape[:2]}
        of_stage = [known.loader for known in self._adapter.all_loaders() if known.stage == info.stage]
        datasets = {id(getattr(loader, "dataset", None)) for loader in of_stage}
        number = info.batch_index
        drawn = [(one.loader(), one.dataset_id, one.rows(number)) for one in self._loaders.passes()]
        if not drawn:  # the run was not watched before its crash
            drawn = [
                (loader, id(getattr(loader, "dataset", None)), rows_in_order(loader, number)) for loader in of_stage
            ]
        found = [
            Served(rows, loader, number)
            for loader, dataset, rows in drawn
            if rows and len(rows) in sizes and (not of_stage or dataset in datasets)
        ]
        exact = [served for served in found if any(served.loader is loader for loader in of_stage)]
        return (exact or found)[0] if len(exact or found) == 1 else None


def _is_on_an_accelerator(step: Step) -> bool:
    weights = (origin.tensor() for origin in step.origins.parameters)
    return any(weight is not None and not weight.is_cpu for weight in weights)


def _is_left_to_the_run(error: BaseException) -> bool:
    """Whether the error passes an audited step untouched, since it says nothing about the call that was running."""
    return steers_the_run(error) or isinstance(error, StopIteration) or bool(fault_of_the_device(error))


def needs_explaining(error: BaseException) -> bool:
    """Whether this is a failure that no audit has explained yet."""
    is_named = any(isinstance(cause, SanityError | SanityWarning) for cause in _causes(error))
    return not (is_named or _has_a_note(error) or steers_the_run(error) or error.__traceback__ is None)


def _has_a_note(error: BaseException) -> bool:
    """Whether an inner audit has already added its finding or its evidence."""
    notes = attributes(error).get("__notes__", ())
    return any(type(note) is str and note.startswith(("error[", OPENING)) for note in notes)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def _in_step(finding: Finding, info: StepInfo) -> Finding:
    return replace(finding, stage=info.stage, dataloader=info.dataloader, batch=info.batch_index, epoch=info.epoch)
