"""Running out of memory: who holds it, and the edit that would free it."""

from collections.abc import Iterator

from sanity_callbacks.crash.memory.account import account_for
from sanity_callbacks.crash.memory.growth import first_node_of_step, growth_of
from sanity_callbacks.plugin import Crash, Finding, Kind, Step, on_crash, register
from sanity_callbacks.rules.common.memory_causes import likeliest_cause
from sanity_callbacks.rules.common.memory_notes import of_the_account, of_the_batch, of_the_call

OUT_OF_MEMORY = register(
    "out-of-memory",
    "An allocator has refused, on a device or on the host.",
    "The finding sums the memory by holder: weights, gradients, the optimizer's state, the step's activations, and "
    "what variables and attributes keep. It names a cause only if that covers most of what is in use. The exception "
    "keeps its type and its arguments.",
    (
        "CUDA out of memory. Tried to allocate 2.00 GiB",
        "MPS backend out of memory",
        "DefaultCPUAllocator: can't allocate memory",
    ),
    failing="model(x).sum().expand(2**25, 2**25).contiguous()",
    fixed="model(x).sum().expand(2**5, 2**5).contiguous()",
    quiet_for="An error that the run catches.",
)


@on_crash(codes=OUT_OF_MEMORY, kind=Kind.OUT_OF_MEMORY, is_fallback=True)
def explain_out_of_memory(step: Step, crash: Crash) -> Iterator[Finding]:
    if crash.mentions("in dataloader worker process", "in pin memory thread"):  # whose frames are gone
        return
    if (line := crash.users_line) and line is crash.lines[0] and line.raises and not crash.mentions("to allocate"):
        return  # the user's own error, and no allocator's
    growth = growth_of(step, crash)
    account = account_for(step, crash, first_node_of_step(crash, growth))
    cause = likeliest_cause(step, crash, account, growth)
    full = "the host" if account.allocator.is_host else "the device"
    notes = [*of_the_account(account), of_the_call(step, crash, account), of_the_batch(growth)]
    yield step.finding(OUT_OF_MEMORY, crash.site, f"{full} is out of memory: {cause.words}", cause.edit, notes)
