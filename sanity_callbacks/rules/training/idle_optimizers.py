"""An optimizer that steps after a backward pass, and has no gradient to apply."""

import math
from collections import Counter
from collections.abc import Iterator

from torch.nn.parameter import is_lazy

from sanity_callbacks.observe.origins import Origin, ancestry
from sanity_callbacks.ops.optimizers import optimized_anywhere
from sanity_callbacks.plugin import Finding, Step, register
from sanity_callbacks.rules.common.update_wording import (
    MOVE_ZERO_GRAD,
    REBUILD_OPTIMIZER,
    UNFREEZE,
    layers,
    optimizer_name,
    part,
)
from sanity_callbacks.update.view import OptimizerRecord, Update, Updates, on_updates

NO_UPDATE = register(
    "no-update",
    "Training runs, and the weights are not updated.",
    "`backward` or the optimizer's `step` is never called, a training step does not return its loss, or the "
    "learning rate is 0 for the whole run. Or the optimizer has no gradient to apply: they are cleared between "
    "`backward` and `step`, every parameter is frozen, the loss is cut off from its part of the model, or another "
    "optimizer was meant to step. The run finishes, and those weights never move. Under a gradient scaler the run "
    "ends there, and the finding is an error. An optimizer that takes no step while another does gets a remark.",
    ("The loss stays where it began.", "No inf checks were recorded for this optimizer."),
    setup="optimizer = torch.optim.SGD(model.parameters(), lr=0.1)",
    failing="F.cross_entropy(model(x), y).backward()\noptimizer.zero_grad()\noptimizer.step()",
    fixed="optimizer.zero_grad()\nF.cross_entropy(model(x), y).backward()\noptimizer.step()",
    quiet_for="Inference, updates by hand, a rate of 0 in warm-up, batches that are skipped, "
    "accumulation, a loss of 0, and several steps of a critic to one of the generator.",
)
UNOPTIMIZED_PARAMETER = register(
    "unoptimized-parameter",
    "Parameters get gradients, and no optimizer holds them.",
    "The optimizer was given copies of the weights, or it was built for another model, or before the model was built "
    "again or loaded. Or the optimizers of two networks were both built from one. The run finishes, and those weights "
    "never change. Layers that are left out of an optimizer which trains others get a remark.",
    ("The loss stays where it began.",),
    setup="trained, earlier = model, nn.Linear(6, 4)",
    failing="F.cross_entropy(model(x), y).backward()\ntorch.optim.SGD(earlier.parameters(), lr=0.1).step()",
    fixed="F.cross_entropy(model(x), y).backward()\ntorch.optim.SGD(trained.parameters(), lr=0.1).step()",
    quiet_for="Shards or master copies that are handed the gradients, and two optimizers over a shared encoder.",
)


@on_updates(codes=(NO_UPDATE, UNOPTIMIZED_PARAMETER))
def flag_idle_optimizers(step: Step, updates: Updates) -> Iterator[Finding]:
    for optimizer in updates.stepped:
        # A step with no gradient proves little while another optimizer uses the same backward pass.
        idle = [
            update for update in optimizer.judged if update.round.passes and not update.round.optimizers_with_gradients
        ]
        if not idle or sum(map(math.prod, optimizer.shapes)) <= 1:  # a placeholder, stepped to advance a counter
            continue
        name = optimizer_name(step, optimizer, updates.has_several_optimizers)
        for explain in (_cleared, _all_frozen, _gradients_elsewhere, _cut_off):
            if finding := explain(step, updates, idle[-1], name):
                yield finding
                break


def _cleared(step: Step, updates: Updates, update: Update, name: str) -> Finding | None:
    optimizer = update.optimizer
    if not update.is_cleared or optimizer.held & updates.applied:
        return None
    is_decayed = update.is_zero and _decays(optimizer) and not optimizer.held & updates.edited_by_hand
    if not is_decayed and updates.have_moved(optimizer.held):
        return None
    given = layers(step, update.round.reached & optimizer.held)
    how, advice = "are cleared", MOVE_ZERO_GRAD
    notes = [
        f"the backward at {update.round.passes[-1].site} gave gradients to {given}",
        f"the step is at {update.site}",
    ]
    if update.cleared_at is None:
        how = "all become 0" if update.is_zero else "are set to None"
        notes.append("torch's `zero_grad()` was not called between the two")
        culprit = "zeroes or scales them, such as clipping to a norm of 0" if update.is_zero else "assigns to `.grad`"
        advice = f"look between the two for what {culprit}"
    message = f"the gradients {how} between `backward` and the step of {name}, so it has none to apply"
    return step.finding(NO_UPDATE, update.cleared_at or update.site, message, advice, notes, "warning")


def _decays(optimizer: OptimizerRecord) -> bool:
    """Whether the optimizer has weight decay, which moves the weights even on a zero gradient."""
    return any(group.get("weight_decay") for group in getattr(optimizer.reference(), "param_groups", ()))


def _all_frozen(step: Step, updates: Updates, update: Update, name: str) -> Finding | None:
    if updates.reached or updates.applied or not updates.ran or step.record.uses.asks_for_other_gradients:
        return None
    parameters = updates.parameters()
    is_observed = step.origins.is_complete and not step.record.observer.unseen
    may_run = [parameters[key] for key in updates.ran if key in parameters] if is_observed else parameters.values()
    if any(parameter.requires_grad for parameter in may_run) or updates.have_moved(set(parameters)):
        return None
    return step.finding(
        NO_UPDATE,
        update.site,
        f"every parameter that the step uses has `requires_grad=False`, so {name} has nothing to update",
        UNFREEZE,
        [f"frozen: {layers(step, updates.ran)}", "torch does not raise, because another tensor needs a gradient"],
        "warning",
    )


def _gradients_elsewhere(step: Step, updates: Updates, update: Update, name: str) -> Finding | None:
    optimizer, waiting = update.optimizer, update.round.reached
    if not waiting or waiting & (updates.applied | optimizer.held):
        return None
    model = updates.model()
    shapes = Counter(tuple(weight.shape) for weight in model.values() if not is_lazy(weight))
    is_foreign = optimizer.held.isdisjoint(model.keys() | updates.ran.keys()) and not optimizer.has_had_a_gradient
    is_copy = is_foreign and not Counter(optimizer.shapes) - shapes
    is_lost = bool(waiting & updates.leftovers.lost)
    if is_foreign and not is_copy and len(optimizer.judged) < 2:  # too little to tell it from a placeholder
        return None
    if optimizer.has_had_a_gradient and not is_lost:
        return None
    has_owner = bool(waiting & updates.held) or (not is_copy and not is_lost and bool(waiting & optimized_anywhere()))
    if (has_owner and not is_lost) or updates.have_moved(waiting):  # the owner may still be accumulating
        return None
    given = f"the backward at {update.round.passes[-1].site} gave gradients to {layers(step, waiting)}"
    if is_foreign:
        kind = "they have the shapes of the model's, so they are copies or another instance's" if is_copy else None
        return step.finding(
            UNOPTIMIZED_PARAMETER,
            optimizer.built_at or update.site,
            f"{name} holds none of the model's parameters, so the model is never updated",
            REBUILD_OPTIMIZER,
            [given, f"the optimizer's own {len(optimizer.shapes)} tensors get none", kind],
            "warning",
        )
    owner = part(step, waiting)
    if has_owner or optimizer.has_had_a_gradient:
        advice = f"step the optimizer that holds {owner} here"
    else:
        advice = f"give the optimizer the parameters of {owner}: build it after layers are added, replaced or frozen"
    message = f"{name} steps with no gradient, and {owner}, which has them, is never updated"
    return step.finding(NO_UPDATE, update.site, message, advice, [given], "warning")


def _cut_off(step: Step, updates: Updates, update: Update, name: str) -> Finding | None:
    """Explain an optimizer whose layers ran, but whose backward pass reached only another optimizer's layers."""
    optimizer = update.optimizer
    ran = {updates.ran[key] for key in optimizer.held & updates.ran.keys() if updates.ran[key].grad}
    if not ran or optimizer.held & (updates.reached | updates.applied) or not update.round.reached & updates.applied:
        return None
    useful = {backward.lines for backward in updates.passes if backward.round.optimizers_with_gradients}
    if any(backward.lines in useful for backward in update.round.passes) or updates.have_moved(optimizer.held):
        return None
    owner = part(step, optimizer.held)
    notes = [
        f"the backward before it, at {update.round.passes[-1].site}, reaches only {part(step, update.round.reached)}"
    ]
    notes += [f"the gradient stops at {step.made_by(cut)}" for cut in _cuts(step, ran)[:1]]
    return step.finding(
        NO_UPDATE,
        update.site,
        f"{name} steps with no gradient, so {owner} is never updated",
        f"compute this loss from the output of {owner} with no `detach()` or `torch.no_grad()` between",
        notes,
        "warning",
    )


def _cuts(step: Step, parameters: set[Origin]) -> list[Origin]:
    """The calls behind the latest loss that stop the gradient from reaching these parameters."""
    behind = ancestry(step.record.trained_losses[-1:])
    ends = (origin for origin in behind if not origin.grad and any(parent.grad for parent in origin.parents))
    return [end for end in ends if not parameters.isdisjoint(ancestry(end.parents, lambda o: o.grad))]
