"""A step that applies a gradient which should have been cleared."""

from collections.abc import Iterator

from sanity_callbacks.plugin import Finding, Step, register
from sanity_callbacks.rules.common.gradient_paths import feeds
from sanity_callbacks.rules.common.update_wording import layers, optimizer_name, part
from sanity_callbacks.update.view import Backward, Update, Updates, on_updates

STALE_GRADIENT = register(
    "stale-gradient",
    "A step applies a gradient that is left over from an earlier one.",
    "`backward` adds to `.grad`. With no `zero_grad` between two steps, the second applies the first's gradient "
    "again. In a GAN the generator's loss also leaves gradients in the critic, which must be cleared before the "
    "critic's own backward.",
    ("The loss swings or grows after a few steps.",),
    setup="optimizer = torch.optim.SGD(model.parameters(), lr=0.1)",
    failing="for _ in range(2):\n    F.cross_entropy(model(x), y).backward()\n    optimizer.step()",
    fixed="for _ in range(2):\n    optimizer.zero_grad()\n    F.cross_entropy(model(x), y).backward()\n"
    "    optimizer.step()",
    quiet_for="Accumulation by hand, gradients that are zeroed, scaled or replaced by hand, optimizers with "
    "different periods, and an optimizer that a layer steps in its own `forward`.",
)


@on_updates(codes=STALE_GRADIENT)
def flag_stale_gradients(step: Step, updates: Updates) -> Iterator[Finding]:
    among_several = updates.has_several_optimizers
    for optimizer in updates.stepped:
        for update in optimizer.judged:
            if update.repeated:
                yield _repeated(step, update, optimizer_name(step, optimizer, among_several))
                break
            if backward := _meant_for_another(step, updates, update):
                yield _inherited(step, update, backward, optimizer_name(step, optimizer, among_several))
                break


def _repeated(step: Step, update: Update, name: str) -> Finding:
    first = update.optimizer.steps[0]
    kept = f"the gradient of {layers(step, update.repeated)}"
    if first.round is update.round or update.round.reached.isdisjoint(update.optimizer.held):
        note = f"{kept} is the same as at the step at {first.site}: no backward has reached it since"
        advice = "step each optimizer once for each backward, and call its `zero_grad()` after the step"
    else:
        note = f"{kept} was not cleared after the first step, so the next backward added to it"
        advice = "call this optimizer's `zero_grad()` after each `step()`, or before the next `backward()`"
    message = f"the second step of {name} applies a gradient that its first step has already applied"
    return step.finding(STALE_GRADIENT, update.site, message, advice, [note], "warning", id(update.optimizer))


def _inherited(step: Step, update: Update, backward: Backward, name: str) -> Finding:
    others = [other.optimizer for other in backward.round.steps if other.applied]
    reached = part(step, update.inherited[backward])
    return step.finding(
        STALE_GRADIENT,
        update.site,
        f"{name} also applies a gradient that the backward for {optimizer_name(step, others[0], True)} left",
        f"call this optimizer's `zero_grad()` just before its own backward, at {update.round.passes[0].site}",
        [f"the backward at {backward.site} reaches {reached} too, and nothing clears that"],
        "warning",
        id(update.optimizer),
    )


def _meant_for_another(step: Step, updates: Updates, update: Update) -> Backward | None:
    """The backward pass that left this gradient, if it was for another optimizer and not deliberate accumulation."""
    optimizer = update.optimizer
    own = [backward for backward in update.round.passes if backward.reached & optimizer.held]
    if (
        not own
        or update.round.optimizers_with_gradients != {optimizer}
        or len({backward.round for backward in update.inherited}) != 1
    ):
        return None
    is_round_whole = not updates.is_cut_short or update.round is not updates.rounds[-1]
    for backward, keys in update.inherited.items():
        steps = [other for other in backward.round.steps if not other.is_inner]
        theirs = {key for other in steps for key in other.applied & backward.reached} - optimizer.held
        if not theirs or any(other.optimizer is optimizer for other in steps):
            continue
        if theirs.isdisjoint(update.round.reached):
            if feeds(step.record, updates.ran, theirs, keys, with_gradient=True):
                return backward
        elif is_round_whole and all(backward.lines != ours.lines for ours in own):  # both losses reach both parts
            return backward
    return None
