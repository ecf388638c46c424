"""A run that lacks a part of its update: the backward pass, the optimizer's step, or a rate other than 0.

An `audit()` block has no stage, and need not train.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice

from sanity_callbacks.observe.origins import Origin, ancestry
from sanity_callbacks.ops.optimizers import has_a_schedule, is_scaled, optimized, optimized_anywhere
from sanity_callbacks.plugin import Finding, Step
from sanity_callbacks.rules.common.update_wording import optimizer_name, part
from sanity_callbacks.update.view import STEPS_JUDGED, OptimizerRecord, Update, Updates, on_wait, on_zero_rate

_NO_UPDATE = "no-update"
_MOST_LOSSES = 4  # that are followed back to the weights


class _Heap:
    """What a search of the heap has found, so that a step makes only one."""

    @cached_property
    def optimized(self) -> set[int]:
        return optimized_anywhere()


class _IdleLosses(dict[OptimizerRecord, Origin]):
    """For each optimizer that has stepped with no gradient, a loss that would have given it some."""


@on_wait(codes=_NO_UPDATE)
def flag_missing_backward(step: Step, updates: Updates) -> Iterator[Finding]:
    losses = step.state(_IdleLosses)
    for record in updates.stepped if step.stage and not step.record.returned_none else ():
        if (updates.passes and not updates.has_updated) or any(map(_had_gradients, record.steps)):
            continue
        if record not in losses and (loss := _untrained_loss(updates, record.held)):
            losses[record] = loss
        if record in losses and len(record.steps) >= STEPS_JUDGED and not updates.have_moved(record.held):
            name = optimizer_name(step, record, updates.has_several_optimizers)
            which = " on its loss" if updates.passes else ""
            yield step.finding(
                _NO_UPDATE,
                record.steps[0].site,
                f"{name} steps with no gradient, since `backward` is never called{which}",
                "call `loss.backward()` before this step",
                [f"the loss from {step.made_by(losses[record])} has a graph, and those weights have not moved"],
                "warning",
            )


def _had_gradients(update: Update) -> bool:
    """Whether the step had gradients, or the backward pass just before it gave some. Another's turn may too."""
    return bool(update.applied) or update.is_zero or (update.is_cleared and update.round.steps[0] is update)


@on_wait(codes=_NO_UPDATE)
def flag_missing_return(step: Step, updates: Updates) -> Iterator[Finding]:
    if not step.record.returned_none or updates.passes or updates.applied:
        return
    if (loss := _untrained_loss(updates, updates.held)) and not updates.have_moved(updates.held):
        yield step.finding(
            _NO_UPDATE,
            loss.site.in_layer(None),
            f"the step computes a loss and returns none, so {step.adapter.name} runs no backward pass",
            step.advice("return-loss", "return the loss"),
            ["no batch so far has led to an update"],
            "warning",
        )


def _untrained_loss(updates: Updates, held: set[int]) -> Origin | None:
    """A loss of torch's, or else a single number, that has a graph, depends on these weights and had no backward."""
    for record in dict.fromkeys((updates.record, updates.latest_record)):
        weights = {origin for key, origin in updates.ran.items() if key in held}
        weights |= {origin for origin in record.origins.parameters if id(origin.tensor()) in held}
        trained = set(record.backpropagated())
        numbers = [origin for origin in record.origins if origin.parents and not origin.shape]
        results = (*(seen.result for seen in reversed(record.losses)), *reversed(numbers))
        for loss in islice((origin for origin in results if origin.grad and origin not in trained), _MOST_LOSSES):
            # Inside an autograd Function no call has a gradient, so with no backward at all any path will do.
            if not weights.isdisjoint(ancestry([loss], lambda origin: origin.grad or not updates.passes)):
                return loss
    return None


@on_wait(codes=_NO_UPDATE)
def flag_missing_step(step: Step, updates: Updates) -> Iterator[Finding]:
    """Flag gradients that are cleared with no step. Accumulation keeps them, and other uses read them."""
    if not step.stage or updates.stepped or not updates.has_discarded or not step.origins.is_complete:
        return
    is_in_eval_mode = bool(step.modules) and not any(module.training for module in step.modules)  # as for saliency maps
    if updates.reads_gradients or updates.has_broken_loss or is_in_eval_mode:
        return
    if step.info.scales_gradients or any(map(is_scaled, step.record.trained_losses[:1])):  # a scaler skips steps
        return
    reached = updates.reached
    if updates.have_moved(reached) or reached.isdisjoint(updates.held or step.state(_Heap).optimized):
        return
    by = f" by `zero_grad()` at {updates.discarded_at}" if updates.discarded_at else ""
    yield step.finding(
        _NO_UPDATE,
        updates.passes[0].site,
        f"no optimizer steps after this backward pass, so {part(step, reached)} is never updated",
        "call `optimizer.step()` after `backward()`, and before `zero_grad()`",
        [f"the gradients are cleared unused{by}, and no weight has moved"],
        "warning",
    )


@on_wait(codes=_NO_UPDATE)
def mention_idle_optimizer(step: Step, updates: Updates) -> Iterator[Finding]:
    """Mention an optimizer that does nothing while another trains. Some runs train one part only from a later epoch."""
    if not updates.has_updated or not any(len(record.steps) >= STEPS_JUDGED for record in updates.stepped):
        return
    for optimizer in updates.yet_to_step():
        given = (optimized([optimizer]) & updates.reached) - updates.applied
        if given and given.isdisjoint(updates.edited_by_hand):
            backward = next(backward for backward in updates.passes if backward.reached & given)
            message = (
                f"the {type(optimizer).__name__} optimizer of {part(step, given)} gets gradients, and took no step "
                f"during the first {max(len(record.steps) for record in updates.stepped)} of another"
            )
            advice = "if it should train from the start, call that optimizer's `step()`"
            yield step.finding(_NO_UPDATE, backward.site, message, advice, severity="remark", cause=id(optimizer))
    for record in updates.stepped:
        has_no_rate = len(record.steps) >= STEPS_JUDGED and all(update.has_zero_rate for update in record.steps)
        if has_no_rate and any(other.moves_weights for other in updates.steps[: record.steps[-1].number]):
            name, site = optimizer_name(step, record, among_several=True), record.built_at or record.steps[0].site
            message = f"{name} had a learning rate of 0 at its first {len(record.steps)} steps, while another trained"
            advice = "if that is no warm-up, give it a rate above 0"
            yield step.finding(_NO_UPDATE, site, message, advice, severity="remark", cause=id(record))


@on_zero_rate(codes=_NO_UPDATE)
def flag_zero_rate(step: Step, updates: Updates) -> Iterator[Finding]:
    record = updates.steps[-1].optimizer
    optimizer = record.reference()
    if not step.stage or optimizer is None or not updates.applied or updates.have_moved(updates.reached):
        return
    if has_a_schedule(optimizer):
        note = "the optimizer has a scheduler, which has not raised it"
        advice = (
            "call `scheduler.step()` after each optimizer step, and check the rate and the lengths that it was given"
        )
    else:
        note, advice = None, "give the optimizer a learning rate above 0"
    name = optimizer_name(step, record, updates.has_several_optimizers)
    message = f"the learning rate of {name} is 0 at every step of the run, so no weight moves"
    yield step.finding(_NO_UPDATE, record.built_at or record.steps[0].site, message, advice, [note], "warning")
