"""The notes of an out-of-memory finding: the account, the refused call, and the batch beside the first."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from torch import Tensor

from sanity_callbacks.crash.failures import is_operator
from sanity_callbacks.crash.lines.running import layer_calls
from sanity_callbacks.crash.memory.account import Account, Holding
from sanity_callbacks.crash.memory.claims import Held
from sanity_callbacks.crash.memory.growth import Growth
from sanity_callbacks.introspect.descriptions import briefly
from sanity_callbacks.plugin import Crash, Phase, Step
from sanity_callbacks.render import amount, joined, split_name

_MOST_HOLDERS, _MOST_LAYERS = 5, 3
_SMALLEST_SHOWN = 0.02  # of the whole


def of_the_account(account: Account) -> Iterator[str]:
    allocator = account.allocator
    if allocator.allocated is not None and allocator.is_host:
        taken = f"; the process has taken {amount(allocator.allocated)} for the run"
        yield f"{amount(account.found)} was found{taken * (allocator.allocated > account.found)}"
    elif allocator.allocated is not None:
        capacity = f", of the device's {amount(allocator.capacity)}" if allocator.capacity else ""
        is_much = allocator.outside * 10 > (allocator.in_use or 0)
        outside = f"; {amount(allocator.outside)} more is in use outside it" if is_much else ""
        yield f"{amount(account.found)} was found; torch had allocated {amount(allocator.allocated)}{capacity}{outside}"
    for holding in account.holdings[:_MOST_HOLDERS]:
        if holding.size >= _SMALLEST_SHOWN * account.found:
            yield f"{amount(holding.size)}: {holding.name}{_details(holding)}"
    if allocator.freed > _SMALLEST_SHOWN * account.found:
        yield f"{amount(allocator.freed)}: results of the running calls, which were freed as the error left them"


def _details(holding: Holding) -> str:
    if holding.kind is Held.WEIGHTS:
        largest = [pair for pair in holding.by_layer.most_common(1) if holding.size > pair[1] > holding.size / 2]
        return "".join(f", with {amount(size)} in `{layer}`" for layer, size in largest)
    if holding.by_layer:
        alike = defaultdict(list)  # the same layer of each block
        for layer in holding.by_layer:
            alike[re.sub(r"(?<=\.)\d+(?=\.)", "*", layer)].append(layer)
        sizes = Counter({
            pattern if layers[1:] else layers[0]: sum(map(holding.by_layer.__getitem__, layers))
            for pattern, layers in alike.items()
        })  # fmt: skip
        largest = [pair for pair in sizes.most_common(_MOST_LAYERS) if pair[1] >= _SMALLEST_SHOWN * holding.size]
        shown = joined([f"{amount(size)} from `{layer}`" for layer, size in largest])
        return f"; by layer, with the weightless calls after it: {shown}" if shown else ""
    if not holding.largest:
        return ""
    what = holding.largest if holding.tensors == 1 else f"{holding.tensors} tensors, the largest {holding.largest}"
    graphs = ", with its graph" if holding.tensors == 1 else ", with their graphs"
    estimated = ", as estimated from a sample" * holding.is_sampled
    return f", {what}{graphs if 2 * holding.in_graphs > holding.size else ''}{estimated}"


def of_the_call(step: Step, crash: Crash, account: Account) -> str | None:
    asked = f"{amount(account.allocator.requested)} more" if account.allocator.requested else "more"
    if crash.phase in Phase.BACKWARD | Phase.UPDATE:
        return f"{'the backward pass' if crash.phase is Phase.BACKWARD else 'the optimizer'} asked for {asked}"
    if calls := layer_calls(crash.lines):
        given = [briefly(value) for value in calls[0].arguments.values() if isinstance(value, Tensor)][:2]
        return f"{step.layer(calls[0].layer)} asked for {asked}" + (f", given {joined(given)}" if given else "")
    if crash.call and is_operator(crash.call) and (given := [briefly(tensor) for _, tensor in crash.call.operands][:2]):
        return f"`{crash.call.op.label}` asked for {asked}, given {joined(given)}"
    return None


def of_the_batch(growth: Growth | None) -> str | None:
    if growth is None:
        return None
    first = first_batch(growth)
    if growth.first_shape == growth.shape:
        return f"{growth.name} has shape {growth.shape}, as in {first}"
    return f"{growth.name} has shape {growth.shape}" + f", and had {growth.first_shape} in {first}" * bool(
        growth.first_shape
    )


def first_batch(growth: Growth) -> str:
    return f"the first {split_name(growth.first_stage or 'train')} batch"
