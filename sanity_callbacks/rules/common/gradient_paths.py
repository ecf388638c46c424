"""Which way values and gradients take through the networks of a step."""

from collections.abc import Mapping

from sanity_callbacks.observe.origins import Origin, ancestry
from sanity_callbacks.step.record import StepRecord


def feeds(
    record: StepRecord, ran: Mapping[int, Origin], earlier: set[int], later: set[int], with_gradient: bool
) -> bool:
    """Whether the `later` parameters' layers train on the output of the `earlier` ones, as a critic does a generator's.

    `with_gradient` asks for a path that nothing has detached.
    """
    given, used = ({ran[key] for key in keys if key in ran} for keys in (earlier, later))
    uses = [origin for origin in record.backpropagated() if not used.isdisjoint(origin.parents)]
    return not given.isdisjoint(ancestry(uses, lambda origin: origin.grad or not with_gradient))
