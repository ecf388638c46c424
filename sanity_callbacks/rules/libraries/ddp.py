"""DistributedDataParallel fails because a parameter got no gradient, or is passed by and shares none."""

import re
from collections.abc import Iterator

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from sanity_callbacks.introspect.error_text import text_of
from sanity_callbacks.introspect.sites import variables
from sanity_callbacks.introspect.weak import WeakList, instances_of
from sanity_callbacks.ops.optimizers import optimized
from sanity_callbacks.plugin import Crash, Finding, Step, on_crash, register
from sanity_callbacks.render import counted
from sanity_callbacks.rules.common.update_wording import part
from sanity_callbacks.update.view import Updates, on_wait

UNSHARED_GRADIENT = register(
    "unshared-gradient",
    "Ranks train past their DistributedDataParallel wrapper.",
    "The wrapper averages gradients only for a forward pass that went through it. A loop that calls `.module`, the "
    "unwrapped model or another of its methods trains a different model on each rank, and nothing raises. Each rank "
    "proves this alone, with no collective.",
    ("The ranks' weights drift apart, and more ranks do not help.",),
    setup="wrapped = nn.parallel.DistributedDataParallel(model)  # on each of several ranks\n"
    "optimizer = torch.optim.SGD(wrapped.parameters(), lr=0.1)",
    failing="for _ in range(2):\n    optimizer.zero_grad()\n    F.cross_entropy(wrapped.module(x), y).backward()\n"
    "    optimizer.step()",
    fixed="for _ in range(2):\n    optimizer.zero_grad()\n    F.cross_entropy(wrapped(x), y).backward()\n"
    "    optimizer.step()",
    quiet_for="`no_sync`, `join`, and gradients or weights that are averaged by hand within the first 50 batches.",
)

_MOST_NAMED = 8


class _Wrappers:
    """The process's DDP wrappers, so that a step searches the heap only once."""

    def __init__(self) -> None:
        self.all = WeakList(instances_of(DistributedDataParallel))


@on_wait(codes=UNSHARED_GRADIENT)
def flag_bypassed_wrapper(step: Step, updates: Updates) -> Iterator[Finding]:
    sharing = updates.sharing
    if not sharing.is_watched or sharing.has_sent_tensors or step.record.observer.unseen:
        return
    unshared = sharing.unshared(updates.applied, sharing.wrappers_seen)
    wrappers = step.state(_Wrappers).all if unshared else ()
    unshared = sharing.unshared(unshared, wrappers)
    for wrapper in wrappers:
        ignored = wrapper.parameters_to_ignore
        keys = unshared & {id(weight) for name, weight in wrapper.module.named_parameters() if name not in ignored}
        ranks = wrapper.process_group.size()
        if keys and ranks > 1:
            first = next((origin for key, origin in updates.ran.items() if key in keys), None)
            yield step.finding(
                UNSHARED_GRADIENT,
                first.site.in_layer(None) if first else updates.steps[0].site,
                f"{part(step, keys)} runs outside its DistributedDataParallel wrapper, so the {ranks} ranks "
                "share no gradient and drift apart",
                "call the wrapper itself for the training pass, not its `.module` or the unwrapped model",
                ["no training pass went through the wrapper, and no gradient or weight was sent by other means"],
                "warning",
                id(wrapper),
            )


@on_crash(codes="unused-parameter", saying="did not receive grad")
def explain_missing_gradients(step: Step, crash: Crash) -> Iterator[Finding]:
    listed = re.search(r"indices which did not receive grad for rank \d+:([\d ]+)", text_of(crash.error))
    owners = (variables(frame).get("self") for frame in crash.frames)
    wrapper = next((owner for owner in owners if isinstance(owner, DistributedDataParallel)), None)
    if listed is None or wrapper is None:
        return
    named = wrapper.module.named_parameters()
    reduced = [
        (name, weight) for name, weight in named if weight.requires_grad and name not in wrapper.parameters_to_ignore
    ]
    unused = [reduced[int(index)] for index in listed[1].split()]
    names = ", ".join(str(step.names.holder(weight) or f"`{name}`") for name, weight in unused[:_MOST_NAMED])
    names += f" and {counted(len(unused) - _MOST_NAMED, 'other')}" if len(unused) > _MOST_NAMED else ""
    allow = step.advice("allow-unused", "pass `find_unused_parameters=True` to DistributedDataParallel")
    advice = f"if they are never trained, remove them or call `requires_grad_(False)` on them; otherwise {allow}"
    notes = []
    message = f"{names} got no gradient in the batch before, and DistributedDataParallel waits for one"
    networks = _networks([weight for _, weight in reduced])
    if len(networks) > 1 and (idle := next((one for one in networks if one <= {id(w) for _, w in unused}), None)):
        message = f"one DistributedDataParallel wraps two networks, and a backward pass has left out {part(step, idle)}"
        notes = [
            "each has an optimizer of its own, but the wrapper waits for the gradients of both in every backward pass"
        ]
        advice = step.advice("allow-unused", "wrap each network in a DistributedDataParallel of its own")
    elif step.info.batch_index is not None and step.info.batch_index > 1:
        notes.append("they had one in earlier batches, so a branch of the step has left them out of the loss")
        advice = f"keep them in the loss of every batch, if only as `0 * output.sum()`, or {allow}"
    if wrapper.find_unused_parameters:  # torch's error then lists what is left to try
        advice = ""
    losses = step.record.trained_losses
    yield step.finding("unused-parameter", losses[-1].site if losses else crash.site, message, advice, notes)


def _networks(wrapped: list[Tensor]) -> list[set[int]]:
    """The ids of the wrapped parameters, by their optimizer. Empty if optimizers share any."""
    held = {frozenset(optimized([one]) & set(map(id, wrapped))) for one in instances_of(Optimizer)}
    found = sorted(map(set, filter(None, held)), key=len)
    return found if sum(map(len, found)) == len(set().union(*found)) else []
