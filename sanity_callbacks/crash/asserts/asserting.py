"""The calls of a step whose kernels assert on values that no test of the batch can vouch for."""

from collections.abc import Iterable

from sanity_callbacks.contract.requirements import Requirement
from sanity_callbacks.observe.origins import Origin
from sanity_callbacks.ops.lookups import INDEXING
from sanity_callbacks.ops.losses import CLASS_LOSSES
from sanity_callbacks.step.record import StepRecord

ON_PROBABILITIES = frozenset({"binary_cross_entropy", "multinomial", "bernoulli", "poisson"})
_ON_COUNTS = frozenset({"masked_scatter", "repeat_interleave", "segment_reduce", "_grouped_mm"})


def _results(record: StepRecord) -> list[Origin]:
    on_integers = INDEXING | CLASS_LOSSES | _ON_COUNTS
    made = (origin for origin in record.all_origins() if origin.parents)
    return [
        one for one in made if one.op.name in ON_PROBABILITIES or (one.op.name in on_integers and _integers_of(one))
    ]


def _distinct(results: Iterable[Origin]) -> list[Origin]:
    """Keep one result for each line, layer and function, sorted by site."""
    return sorted({(one.op.name, one.site): one for one in results}.values(), key=lambda one: str(one.site))


def calls(record: StepRecord) -> list[Origin]:
    """The step's distinct calls that can assert."""
    return _distinct(_results(record))


def asserts_on_nan(call: Origin) -> bool:
    """Whether the call asserts on NaN and gets the model's output, which may come to hold NaN."""
    return call.op.name in ON_PROBABILITIES and call.parents[0].from_model


def suspects(record: StepRecord, tested: Iterable[Requirement]) -> list[Origin]:
    """The asserting calls whose inputs vary by batch, except lookups whose ids a test of the batch has cleared."""
    cleared = {(requirement.label, requirement.site) for requirement in tested}

    def is_suspect(call: Origin) -> bool:
        has_changing_ids = any(ids.fields or ids.from_model for ids in _integers_of(call))
        return call.op.name in ON_PROBABILITIES or (has_changing_ids and (call.op.label, call.site) not in cleared)

    return _distinct(filter(is_suspect, _results(record)))


def _integers_of(call: Origin) -> list[Origin]:
    return [parent for parent in call.parents if not parent.dtype.is_floating_point and parent.shape]
