"""The calls of a step whose kernels assert on values that no test of the batch can vouch for."""

from sanity_callbacks.facts.lookups import INDEXING
from sanity_callbacks.facts.losses import CLASS_LOSSES
from sanity_callbacks.facts.record import StepRecord
from sanity_callbacks.observe.origins import Origin

ON_PROBABILITIES = frozenset({"binary_cross_entropy", "multinomial", "bernoulli", "poisson"})
_ON_COUNTS = frozenset({"masked_scatter", "repeat_interleave", "segment_reduce", "_grouped_mm"})


def _calls(record: StepRecord) -> list[Origin]:
    """One result for each line, layer and function."""
    made = record.all_origins()
    return list({(origin.op.name, origin.site): origin for origin in made if origin.parents}.values())


def fed_by_the_model(record: StepRecord) -> list[Origin]:
    """Those that assert on NaN, which the model's output may come to hold."""
    return [origin for origin in _calls(record) if origin.op.name in ON_PROBABILITIES and origin.parents[0].from_model]


def unchecked_calls(record: StepRecord) -> list[Origin]:
    """The likeliest first: those whose ids the step computes, and then those that take the batch's."""

    def takes_integers(origin: Origin) -> bool:
        return any(not parent.dtype.is_floating_point and parent.shape for parent in origin.parents)

    asserting = INDEXING | CLASS_LOSSES | _ON_COUNTS
    calls = _calls(record)
    found = [origin for origin in calls if origin.op.name in asserting and takes_integers(origin)]
    found += [origin for origin in calls if origin.op.name in ON_PROBABILITIES]
    checked = {requirement.site for requirement in record.contract if requirement.is_enforced}
    return sorted(found, key=lambda origin: (origin.site in checked, str(origin.site)))
