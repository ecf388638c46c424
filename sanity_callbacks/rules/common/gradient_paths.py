"""Which way gradients take through the networks of a step."""

from sanity_callbacks.observe.origins import ancestry
from sanity_callbacks.plugin import Step
from sanity_callbacks.update.view import Updates


def lies_between(step: Step, updates: Updates, ours: set[int], theirs: set[int]) -> bool:
    """Whether the gradient of `theirs` has to pass through `ours`, as a generator's does the critic."""
    passed, reached = ({updates.ran[key] for key in keys if key in updates.ran} for keys in (ours, theirs))
    trained = step.record.backpropagated()
    uses = [origin for origin in trained if not passed.isdisjoint(origin.parents)]
    return not reached.isdisjoint(ancestry(uses, lambda origin: origin.grad))
