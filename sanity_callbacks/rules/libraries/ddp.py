"""DistributedDataParallel fails because a parameter got no gradient."""

import re
from collections.abc import Iterator

from torch.nn.parallel import DistributedDataParallel

from sanity_callbacks.introspect.sites import variables
from sanity_callbacks.plugin import Crash, Finding, Step, on_crash
from sanity_callbacks.render import counted

_MOST_NAMED = 8


@on_crash(codes="unused-parameter", saying="did not receive grad")
def explain_missing_gradients(step: Step, crash: Crash) -> Iterator[Finding]:
    listed = re.search(r"indices which did not receive grad for rank \d+:([\d ]+)", str(crash.error))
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
    if step.info.batch_index is not None and step.info.batch_index > 1:
        notes.append("they had one in earlier batches, so a branch of the step has left them out of the loss")
        advice = f"keep them in the loss of every batch, if only as `0 * output.sum()`, or {allow}"
    if wrapper.find_unused_parameters:  # torch's error then lists what is left to try
        advice = ""
    message = f"{names} got no gradient in the batch before, and DistributedDataParallel waits for one"
    losses = step.record.trained_losses
    yield step.finding("unused-parameter", losses[-1].site if losses else crash.site, message, advice, notes)
