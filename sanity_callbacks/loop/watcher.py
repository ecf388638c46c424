"""Finds the first training step and the first evaluation step of a loop that announces neither.

A `Candidate` opens when a loader gives a batch or a model is called, and its `State` says what it has shown. The
`Search` says what to listen to while none is open, and the `Training` what is known from the step that was found.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from sanity_callbacks.config.options import Options
from sanity_callbacks.introspect import reserve
from sanity_callbacks.introspect.device_errors import is_out_of_memory
from sanity_callbacks.introspect.sites import Site, frames_of, is_of_a_backward
from sanity_callbacks.introspect.weak import WeakList, weak_batch
from sanity_callbacks.loop import stack
from sanity_callbacks.loop.adapter import PlainLoop, WatchedLoop
from sanity_callbacks.loop.batch_variables import BatchVariables, epoch_in
from sanity_callbacks.loop.candidate import TRAIN, VALIDATION, Batch, Candidate, State, whole_batch
from sanity_callbacks.loop.deferred_error import DeferredError
from sanity_callbacks.loop.hooks import LoaderPass, LoopEvents, LoopHook, LoopHooks
from sanity_callbacks.loop.prefetching import Prefetching
from sanity_callbacks.loop.search import Search
from sanity_callbacks.loop.shortening import Shortener
from sanity_callbacks.loop.training import Training
from sanity_callbacks.ops.optimizers import optimized
from sanity_callbacks.report import SanityError, is_a_finding
from sanity_callbacks.report.finding import FIRST_UPDATE
from sanity_callbacks.session.precedence import waiting_watchers
from sanity_callbacks.session.session import Session
from sanity_callbacks.step.adapter import Adapter, StepInfo

__tracebackhide__ = is_a_finding


class Watcher(LoopEvents):
    """Audits the loop of one `watch()` block, or one training of a script under the command."""

    def __init__(self, options: Options, thread: threading.Thread, why_no_other_model: str | None = None) -> None:
        """`why_no_other_model` is listed as skipped if the training of another begins, which no watcher will audit."""
        self._options, self._thread, self._why_no_other_model = options, thread, why_no_other_model
        self.adapter = WatchedLoop(self._shorten, lambda: self.is_in_training_step)
        self._hooks = LoopHooks(self, thread)
        self.session: Session | None = None
        self.is_over = self._is_paused = self._has_left_a_loss = self._wanted_training = False
        self._step: Candidate | None = None
        self._shortener: Shortener | None = None
        self._deferred: DeferredError | None = None
        self._search, self._prefetching = Search(), Prefetching()
        self._late: WeakList[Optimizer] = WeakList()  # the optimizers that took no part in the training step
        self._optimizers: WeakList[Optimizer] = WeakList()
        self._variables: dict[str | None, BatchVariables] = {}  # by stage
        self._training = Training()

    def listen(self) -> None:
        waiting_watchers(self._thread).append(self)
        self._adjust_hooks()

    def started(self) -> Session | None:
        """Return the session, starting it if need be. None if the audit is off, or ended before it began."""
        if self.session is None and not self.is_over:
            self.session = Session.start(self._options, self.adapter, "watch")
            if self.session is None:
                self.end()
            else:
                self.session.begin(StepInfo({}))
        return self.session

    def finish(self, error: BaseException | None) -> None:
        """Stop watching at the end of the block or the script, and raise any deferred error that is still due."""
        reserve.give_back(error)
        was_watching = self.session is not None and not self.is_over
        self.end(error)
        if error is not None and not was_watching:
            self._explain_outside_the_loop(error)
        deferred, self._deferred = self._deferred, None
        if deferred and deferred.is_due_at_the_end and error is None:
            self._raise()

    def _explain_outside_the_loop(self, error: BaseException) -> None:
        """Explain an error from before the first sign of a loop, or from after a framework's own audit."""
        if self.session is None:
            Session.explain(self._options, PlainLoop(), "script", error)
        else:
            self.adapter.latest_step = StepInfo({})
            self.session.explain_afterwards(error)

    def end(self, error: BaseException | None = None) -> None:
        """Stop watching. This raises a SanityError in place of an error of the audited step."""
        if self.is_over:
            return
        self.is_over = True
        self._hooks.close()
        if self in waiting_watchers(self._thread):
            waiting_watchers(self._thread).remove(self)
        if self._shortener:
            self._shortener.end()
        if self.session is None:
            return
        try:
            self._close_last_step(self.session, error)
        except BaseException as raised:
            error = raised
            raise
        finally:
            self.session.end(error)
            self.adapter.latest_step.batch = error = None  # a traceback holds this frame

    def _close_last_step(self, session: Session, error: BaseException | None) -> None:
        if error is None:
            self._end_step()
            if self._has_left_a_loss and not session.audited(TRAIN):
                session.skip(FIRST_UPDATE, "the loop computes a loss in train mode, and no backward pass follows")
        elif step := self._step:
            self._step, self.adapter.latest_step = None, step.info
            step.close(error)
            if is_out_of_memory(error):  # which is explained only now, with the size of its batch
                step.info.batch = whole_batch(step.batches)
        else:
            self.adapter.latest_step = self._failed_step(session, error)

    def _failed_step(self, session: Session, error: BaseException) -> StepInfo:
        training = self._training
        is_evaluating = training.is_in_eval_mode and not is_of_a_backward(error)
        stage = VALIDATION if is_evaluating else TRAIN if training.was_seen else None
        info = StepInfo(training.roots, stage, optimizers=self._optimizers, is_stage_guessed=True)
        info.epoch = epoch_in(frames_of(error))
        current = session.current_batches()
        feeding = [pair for pair in current if stage != TRAIN or training.has_dataset_of(pair[0])]
        for loader_pass, number in feeding[:1]:
            ahead = self._hooks.batches_ahead + self._prefetching.is_one_ahead(loader_pass.loader())
            info.batch_index = number - ahead if number >= ahead else None
        if stage in self._variables:
            info.batch = self._variables[stage].batch_at(error)
        return info

    @property
    def is_in_training_step(self) -> bool:
        return self._step is not None and self._step.info.stage == TRAIN and self._step.awaits_a_fetch

    def has_trained_other_than(self, optimizer: Optimizer) -> bool:
        """Whether the training step had models, and this optimizer is for none of them."""
        weights = {id(weight) for model in self._training.roots.values() for weight in model.parameters()}
        return self._training.had_models and weights.isdisjoint(optimized([optimizer]))

    def other_audit_begins(self, adapter: Adapter | None, may_train: bool) -> None:
        if adapter is self.adapter:
            return
        if (step := self._step) and not step.is_counted:
            self._step = None
            step.drop()
        if may_train:
            self._has_left_a_loss = False  # it was a trial of the model
            if self.session and not self.session.report.batches:
                self.session.skip("the loop", "a callback or an inner block audits it")
            self.end()
        else:
            self._is_paused = True
            self._end_step()
            self._adjust_hooks()

    def other_audit_ends(self) -> None:
        self._is_paused = False
        self._adjust_hooks()

    def loader_starts(self, loader: Any) -> None:
        self._end_step()
        self._note_sign_of_training(LoopHook.LOADERS)
        if (session := self.started()) and loader not in self._training.loaders:
            self.evaluation_may_follow(LoopHook.LOADERS)
            if not session.audited(TRAIN):
                session.expect_training()

    def optimizer_built(self, optimizer: Optimizer, site: Site) -> None:
        self._note_sign_of_training(LoopHook.OPTIMIZERS)
        why, session = self._why_no_other_model, self.session
        if why and session and not self.is_in_training_step and self.has_trained_other_than(optimizer):
            self._why_no_other_model = None
            session.skip_aloud("the training of later models", why)
            self._adjust_hooks()

    def evaluation_may_follow(self, sign: LoopHook) -> None:
        if self._training.was_seen or (self._step is not None and self._step.is_counted):
            self._search.expect_evaluation(sign)
            self._adjust_hooks()

    def before_fetch(self, loader_pass: LoaderPass) -> None:
        if step := self._step:
            is_from_the_same = step.has_batch_from(loader_pass)
            if is_from_the_same and step.waits_through_a_fetch():
                return
            if is_from_the_same and not self._stage_shown(step) and self.session:
                self.session.batch_left_out()
                self._prefetching.note_passed_over(step)
                # A loop may skip many batches, or fetch a whole window, before it trains.
                self._drop(step, is_a_try=step.has_called_a_model or step.info.stage != TRAIN)
            elif is_from_the_same or step.is_counted or not step.batches:
                self._end_step()
        if self._deferred and self._deferred.at_fetch(loader_pass):
            self._raise()

    def batch_given(self, loader_pass: LoaderPass, batch: Any, number: int) -> None:
        try:
            self._take_batch(Batch(weak_batch(batch), loader_pass, number, id(batch)))
        except SanityError:
            self._deferred = DeferredError(None, was_raised=False, passes=[loader_pass])
        self._spend_budget()

    def pass_ended(self, loader_pass: LoaderPass) -> None:
        if self.session:
            self.session.pass_ended(loader_pass.loader(), loader_pass.iterator())
        self._adjust_hooks()

    def _take_batch(self, batch: Batch) -> None:
        for early in () if self._step else self._prefetching.take_fetched_early():
            if self._step is None and (suspect_stage := self._stage_of_suspect(early)):
                self._open(suspect_stage, stack.place(), [early], None)
        if self._step and self._step.is_waiting and self._step.has_batch_from(batch.loader_pass):
            return
        place, loader, suspect_stage = stack.place(), batch.loader_pass.loader(), self._stage_of_suspect(batch)
        if step := self._step:
            if step.opened_at == place and not step.has_called_a_model:  # as `zip` takes one from each loader
                self._reopen(step, step.info.stage, [*step.batches, batch])
            elif suspect_stage and not (step.is_counted or step.is_for_a_suspect):
                self._reopen(step, None, [])
                self._open(suspect_stage, place, [batch], None)
        elif suspect_stage:
            self._open(suspect_stage, place, [batch], None)
        else:
            is_trained_on = loader in self._training.loaders and not self._training.is_in_eval_mode
            may_train = (is_trained_on or not self._training.was_seen) and torch.is_grad_enabled()
            stage = TRAIN if may_train else VALIDATION
            self._try(stage, (id(loader), place), [batch])

    def _stage_of_suspect(self, batch: Batch) -> str | None:
        """The stage in which to audit this batch, if it holds a suspect row."""
        if self.session is None or not self.session.watches_rows:
            return None
        return self.session.batch_fetched(
            batch.loader_pass.loader(), batch.loader_pass.iterator(), batch.value(), batch.number
        )

    def model_called(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._step and self._step.waits_through_a_call((args, kwargs)):
            return
        call = stack.call_of(model)
        if (source := self._prefetching.earlier_source(self._step, (args, kwargs))) and self._step:
            self._reopen(self._step, self._step.info.stage, [source])
        if step := self._step:
            self._end_step_if_over(step, model, call, (args, kwargs))
        if self._deferred and self._deferred.at_model(model):
            self._raise()
        if self._step is None:
            self._try_at_call(model, call, lambda: stack.named_inputs(args, kwargs))
        if step := self._step:
            step.note_call(model, call, args, kwargs)
            training = self._training
            is_evaluated = step.info.stage == VALIDATION and training.was_seen and not training.is_helper(model)
            # With gradients, a backward pass may yet follow.
            if is_evaluated and not call.has_gradients and (step.batches or not call.is_training):
                step.count()
        self._spend_budget()

    def _end_step_if_over(self, step: Candidate, model: nn.Module, call: stack.ModelCall, inputs: Any) -> None:
        stage = self._training.stage_of_call(model)
        has_begun_to_train = step.info.stage == VALIDATION and stage == TRAIN
        if not step.is_counted and (step.has_seen_built(model) or (has_begun_to_train and not step.has_loss)):
            self._reopen(step, stage or step.info.stage, [] if step.has_called_a_model else step.batches)
        elif has_begun_to_train and step.state is State.EVALUATION and step.is_trained_on(inputs):
            self._drop(step, is_a_side_pass=False)
        elif has_begun_to_train or step.is_ended_by(model, call, self._search.has_missed_a_backward):
            self._end_step()

    def _try_at_call(self, model: nn.Module, call: stack.ModelCall, inputs: Callable[[], dict[str, Any]]) -> None:
        is_known, trigger = call in self._training.own_calls, (call.model, call.place)
        stage = TRAIN if is_known else self._training.stage_of_call(model)
        if stage == TRAIN and self._late and not self._wants(TRAIN) and call not in self._training.calls:
            if self._search.may_try(trigger):
                self._open(TRAIN, trigger, [], inputs(), is_late=True)
        elif stage:
            self._try(stage, trigger, [], inputs)

    def function_called(self) -> None:
        self._spend_budget()

    def dry_run_begins(self) -> None:
        if self._step and not self._step.is_counted:
            self._drop(self._step)
        self._spend_budget()

    def before_backward(self, losses: Any, caller: FrameType) -> None:
        if self._deferred and self._deferred.at_model(None):
            self._raise()
        step, self._wanted_training = self._step, self._wants(TRAIN)
        if step and step.is_waiting:
            return
        if step and step.info.stage == TRAIN:
            step.note_backward()
        elif step and not step.is_counted:
            self._drop(step)
        elif step is None:
            self._give_up_evaluation()

    def after_backward(self) -> None:
        if self._wants(TRAIN) and not self._wanted_training:  # the next batch is one that `audit_batch` names
            self._search.renew_budget()
            self._adjust_hooks()
        elif self._step is None and self._wants(TRAIN):
            opens_here = self._search.note_missed_backward()
            self._adjust_hooks()
            if opens_here:
                self._try(TRAIN, stack.place(), [])
            if self._step:
                self._step.note_earlier_backward()
        elif self._step and self._step.reached_backward_limit:
            self._end_step()

    def step_called(self, optimizer: Optimizer) -> None:
        step = self._step if self._step and self._step.info.stage == TRAIN else None
        if step or self._wants(TRAIN):
            self._optimizers.extend([optimizer])
        if self._search.budget.has_run_out:
            self._search.budget.note_missed_update(LoopHook.STEPS)
            self._adjust_hooks()
        if step:
            step.note_optimizer_step(optimizer)

    def _wants(self, stage: str) -> bool:
        return not self.is_over and (self.session is None or self.session.wants(stage))

    def _try(
        self, stage: str, reason: Hashable, batches: Sequence[Batch], inputs: Callable[[], dict[str, Any]] | None = None
    ) -> None:
        reason = stage, reason
        if not self._wants(stage):
            if stage == TRAIN:
                self._give_up_evaluation()
        elif self._search.may_try(reason):
            self._open(stage, reason, batches, inputs() if inputs else None)

    def _open(
        self,
        stage: str,
        reason: Hashable,
        batches: Sequence[Batch],
        inputs: dict[str, Any] | None,
        is_late: bool = False,
    ) -> None:
        if not (session := self.started()):
            return
        index = batches[0].number if batches else session.backward_passes
        index = session.audited(stage) if session.wants_first_batches(stage) else index
        info = StepInfo(
            {}, stage, whole_batch(batches), None if is_late else index, inputs=inputs, optimizers=self._optimizers
        )
        info.is_stage_guessed = True
        self.adapter.feeding = batches
        if session.settings.rehearse_gpu and not torch.cuda.is_available():
            session.begin(StepInfo({}, device=torch.device("cpu")))
        step = Candidate(session, info, batches, reason)
        if is_late:
            step.awaited = self._late
        elif not self._wants(stage):
            step.mark_for_suspect(self._prefetching.fetches_before_use(batches))
        step.open()
        self._step = step
        self._adjust_hooks()

    def _reopen(self, step: Candidate, stage: str | None, batches: Sequence[Batch]) -> None:
        self._step = None
        step.drop()
        if batches and stage and (self._wants(stage) or stage == step.info.stage):
            self._open(stage, step.reason, batches, None)

    def _end_step(self) -> None:
        step = self._step
        if step is None:
            return
        if not (stage := self._stage_shown(step)):
            self._drop(step)
            return
        self._step, step.info.stage = None, stage
        self._variables.setdefault(stage, step.variables)
        if step.awaited is not None:
            self._training.add(step)
        elif stage == TRAIN:
            self._training = Training(step)
        self._close(step)
        self._search.step_found()
        if stage == TRAIN and self.session:
            self._late = WeakList(self.session.optimizers_yet_to_step())
        if stage == TRAIN or self._wants(VALIDATION):
            self._search.renew_budget()
        self._adjust_hooks()
        if self.session and self._training.was_seen and not self._deferred:
            self.session.summarize()
        if self._shortener and step.info.stage == TRAIN and not self.is_over:
            self._shortener.training_step_ended()

    def _close(self, step: Candidate) -> None:
        """Close the step's audit and defer any SanityError: the event that ended the step may be no place for it."""
        was_raised = step.has_raised
        with suppress(SanityError):
            step.close()
        if step.has_raised:
            self._deferred = DeferredError(step, was_raised, [batch.loader_pass for batch in step.batches])

    def _raise(self) -> None:
        if self.session:
            self._adjust_hooks()
            raise SanityError(self.session.report)

    def _stage_shown(self, step: Candidate) -> str | None:
        stage = step.stage_shown(self._training.was_seen, self._search.has_missed_a_backward)
        is_proved = step.is_counted or step.has_findings or self._training.was_seen
        return stage if stage == TRAIN or is_proved or self._wants(VALIDATION) else None

    def _drop(self, step: Candidate, is_a_try: bool = True, is_a_side_pass: bool = True) -> None:
        self._step = None
        if is_a_try or step.is_too_long:
            self._search.note_failed_try(step.reason, is_final=step.is_too_long)
        self._has_left_a_loss |= step.has_untrained_loss
        step.drop(is_a_side_pass)
        if self.session:
            self.session.batch_lost()
        self._give_up_evaluation()

    def _spend_budget(self) -> None:
        if not (self._step and (self._step.is_counted or self._step.is_for_a_suspect)):
            self._search.budget.spend()
        if self._search.budget.has_run_out:
            self._end_step()
            self._late = WeakList()
            self._give_up_evaluation()
            if not self._wants(TRAIN):  # the next sign of an evaluation starts afresh
                self._search.renew_budget()
        elif self._deferred or self._late:
            self._adjust_hooks()

    def _note_sign_of_training(self, sign: LoopHook) -> None:
        if self._wants(TRAIN):
            self._search.budget.note_sign(sign, may_train=torch.is_grad_enabled())
            self._adjust_hooks()

    def _give_up_evaluation(self) -> None:
        self._search.give_up_evaluation()
        self._adjust_hooks()

    def _adjust_hooks(self) -> None:
        if self._late and not (self.session and self.session.needs_more(TRAIN)):
            self._late = WeakList()
        if self._step or (self._deferred and self._deferred.is_listening):
            hooks = LoopHook.ALL
        else:
            hooks = self._search.hooks(self._wants(TRAIN), self._wants(VALIDATION))
            hooks |= LoopHook.MODELS if self._late else LoopHook.NONE
        if self.session and self.session.watches_rows:
            hooks |= LoopHook.LOADERS | LoopHook.BATCHES
        if self.session and self.session.awaits_chosen_batches:
            hooks |= LoopHook.BACKWARD
        if self._why_no_other_model and self._training.had_models:
            hooks |= LoopHook.OPTIMIZERS
        self._hooks.listen_to(LoopHook.NONE if self.is_over or self._is_paused else hooks)

    def _shorten(self) -> None:
        def awaits_update() -> bool:
            return self.session is not None and self.session.needs_more(TRAIN)

        def stop() -> None:
            if self.session:
                self.session.skip_evaluation("`check` ends a plain loop after its second update")
            self.end()

        self._shortener = Shortener(self._thread, lambda: self._wants(TRAIN), awaits_update, stop)
