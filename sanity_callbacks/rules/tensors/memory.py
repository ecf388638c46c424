"""Running out of memory: who holds it, and the edit that would free it."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from sanity_callbacks.crash.lines.running import layer_calls
from sanity_callbacks.crash.memory.account import EARLIER_ERROR, Account, Held, Holding, account_for
from sanity_callbacks.crash.memory.growth import Growth, first_node_of_step, growth_of
from sanity_callbacks.crash.optimizer_state import failed_optimizer
from sanity_callbacks.plugin import Crash, Finding, Kind, Phase, Step, on_crash, register
from sanity_callbacks.render import amount, counted
from sanity_callbacks.rules.common.memory_notes import first_batch, of_the_account, of_the_batch, of_the_call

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

_FIXED = (Held.WEIGHTS, Held.GRADIENTS, Held.STATE)
_SMALLEST_LEAK = 0.1  # of what was found


class _Cause(NamedTuple):
    """The end of a headline, and its edit."""

    words: str
    edit: str
    rests_on_bytes: bool = True


@on_crash(codes=OUT_OF_MEMORY, kind=Kind.OUT_OF_MEMORY, is_fallback=True)
def explain_out_of_memory(step: Step, crash: Crash) -> Iterator[Finding]:
    if crash.mentions("in dataloader worker process", "in pin memory thread"):  # whose frames are gone
        return
    if (line := crash.users_line) and line is crash.lines[0] and line.raises and not crash.mentions("to allocate"):
        return  # the user's own error, and no allocator's
    growth = growth_of(step, crash)
    account = account_for(step, crash, first_node_of_step(crash, growth))
    cause = _cause(step, crash, account, growth)
    if not account.covers_most and not _is_one_request(account):
        cause = _not_ours_to_see(account, cause)
    place = "the host" if account.allocator.is_host else "the device"
    notes = [*of_the_account(account), of_the_call(step, crash, account), of_the_batch(growth)]
    yield step.finding(OUT_OF_MEMORY, crash.site, f"{place} is out of memory: {cause.words}", cause.edit, notes)


def _cause(step: Step, crash: Crash, account: Account, growth: Growth | None) -> _Cause:
    fixed, running, garbage = account.size_of(*_FIXED), account.size_of(Held.STEP), account.size_of(Held.GARBAGE)
    kept = next((holding for holding in account.holdings if holding.kind is Held.KEPT), None)
    requested = account.allocator.requested
    if growth and growth.has_grown and _is_one_request(account):
        return _larger_batch(step, growth)
    if _is_one_request(account) and not (kept and kept.size * 2 > requested) and crash.phase is not Phase.UPDATE:
        return _one_request(step, requested, growth)
    if garbage > max(fixed, running, kept.size if kept else 0):
        words = f"{amount(garbage)} is in tensors that nothing uses any more, most likely in reference cycles"
        return _Cause(
            words, "call `gc.collect()` once you are done with a model or a Trainer, before the next is built"
        )
    if _is_evaluating(step, crash) and 4 * sum(one.in_graphs for one in account.holdings) >= account.found - fixed > 0:
        return _evaluation_with_gradients(step)
    if kept and (account.size_of(Held.KEPT) >= 0.75 * max(fixed, running) or _is_gathered(step, kept, account)):
        return _kept(step, kept, account)
    if growth and growth.has_grown and crash.phase is not Phase.UPDATE:
        return _larger_batch(step, growth)
    is_growing = kept is not None and not kept.is_model and not kept.is_data and (kept.tensors > 3 or kept.in_graphs)
    if kept and is_growing and step.has_trained and kept.size >= _SMALLEST_LEAK * account.found:  # earlier steps fitted
        return _kept(step, kept, account)
    needed = account.size_of(Held.WEIGHTS, Held.STATE) + account.trainable * step.may_train
    is_too_large = needed > (account.allocator.capacity or needed)
    if crash.phase is Phase.UPDATE or is_too_large or fixed >= 0.75 * account.found:
        return _model_too_large(step, crash, account)
    rows = f" of {counted(growth.shape[0], 'row')}" if growth else ""
    return _Cause(f"the activations{rows} do not fit", _smaller_step(step, growth))


def _is_one_request(account: Account) -> bool:
    """Whether the one refused request would not have fitted on an empty device, or dwarfs all that the host holds."""
    allocator = account.allocator
    return allocator.requested > (allocator.capacity or 8 * max(account.found, allocator.in_use or 0))


def _is_evaluating(step: Step, crash: Crash) -> bool:
    if crash.phase in Phase.BACKWARD | Phase.UPDATE or (step.stage and not step.info.is_stage_guessed):
        return not step.may_train and crash.phase not in Phase.BACKWARD | Phase.UPDATE
    models = [*step.info.roots.values(), *(call.layer for call in layer_calls(crash.lines)[-1:])]
    return not step.may_train or (
        bool(models) and not any(one.training for one in models if isinstance(one, nn.Module))
    )


def _is_gathered(step: Step, kept: Holding, account: Account) -> bool:
    """Whether a framework has gathered this much. To add a batch to it may take as much again."""
    return bool(_release_advice(step, kept)) and kept.size >= _SMALLEST_LEAK * account.found


def _release_advice(step: Step, kept: Holding) -> str:
    return next(filter(None, (step.advice(f"release-{name}", "") for name in kept.names_inside)), "")


def _one_request(step: Step, requested: int, growth: Growth | None) -> _Cause:
    edit = "if that size is not meant, look for a broadcast or a wrong shape in this line; else compute it in chunks"
    batch = f"; if it grows with the batch, {_smaller_batch(step)}" if growth and growth.shape[0] > 1 else ""
    return _Cause(f"one call asks for {amount(requested)}, far more than there is room for", edit + batch)


def _evaluation_with_gradients(step: Step) -> _Cause:
    edit = "if no backward pass follows here, run this under `torch.no_grad()`"
    edit = step.advice("evaluate-without-gradients", edit)
    return _Cause("the model is evaluated with gradients on, so each result keeps its activations", edit, False)


def _kept(step: Step, kept: Holding, account: Account) -> _Cause:
    words = f"{kept.name} keeps {amount(kept.size)}"
    elsewhere = "write it to disk" if account.allocator.is_host else "move it to the host with `.cpu()`"
    if kept.name == EARLIER_ERROR:
        return _Cause(words, "try again after the `except` block, not in it; in a notebook, restart the kernel")
    if edit := _release_advice(step, kept):
        return _Cause(f"{step.adapter.name} gathers the outputs of every batch, and {words}", edit)
    if 2 * kept.in_graphs > kept.size:
        edit = "if it is only logged or stored, `.detach()` or `.item()` what goes into it, or compute that under "
        return _Cause(f"{words} in graphs", f"{edit}`torch.no_grad()`; if it is trained on, call `backward()` sooner")
    if kept.is_model:
        return _Cause(
            f"{words} in models that this step has not run", f"delete each when it is done with, or {elsewhere}"
        )
    if 4 * kept.in_views < kept.size:
        return _Cause(f"{words} through slices of larger tensors", "`.clone()` each slice that you keep")
    if kept.is_data or kept.tensors == 1:
        if account.allocator.is_host:
            return _Cause(words, "delete it when it is done with, or load it a part at a time")
        return _Cause(words, "keep it on the host and move a batch at a time, or delete it when it is done with")
    return _Cause(words, f"reduce each result before you keep it, as to a running metric, or {elsewhere}")


def _larger_batch(step: Step, growth: Growth) -> _Cause:
    assert growth.first_shape is not None
    first = first_batch(growth)
    if growth.row_factor**2 < growth.factor:
        size, earlier = growth.shape[0], growth.first_shape[0]
        if step.stage != growth.first_stage:
            return _Cause(f"this batch has {size} rows, where {first} had {earlier}", _smaller_batch(step), False)
        edit = f"{_smaller_batch(step)}; if that axis is a length, truncate the longest rows"
        return _Cause(f"this batch has {size} along its first axis, where {first} had {earlier}", edit, False)
    words = f"each row of this batch is {growth.row_factor:.3g} times as large as in {first}"
    edit = "truncate, crop or resize the largest rows, since a batch is padded to its longest; or batch them by size"
    return _Cause(words, step.advice("truncate-rows", edit), False)


def _smaller_batch(step: Step) -> str:
    if step.may_train:
        return step.advice("smaller-batch", "use a smaller batch, and accumulate the gradients of several")
    return step.advice("smaller-evaluation-batch", "use a smaller batch for evaluation")


def _smaller_step(step: Step, growth: Growth | None) -> str:
    saving = step.advice("checkpoint-activations", "use activation checkpointing or mixed precision")
    if growth and growth.shape[0] == 1:
        return f"truncate or crop the row, or {saving if step.may_train else 'use half precision'}"
    return _smaller_batch(step) + f"; or {saving}" * step.may_train


def _model_too_large(step: Step, crash: Crash, account: Account) -> _Cause:
    no_help = "a smaller batch would not help"
    lighter = "train fewer weights, as with LoRA or frozen layers, or shard the model"
    state = next((holding.name for holding in account.holdings if holding.kind is Held.STATE), None)
    if optimizer := failed_optimizer(crash.error):
        state = f"the state of {type(optimizer).__name__}" if state or optimizer.state else None
    if state and step.may_train:
        edit = step.advice("lighter-optimizer", "use an optimizer with less state, such as Adafactor or plain SGD")
        if optimizer and step.has_trained and account.size_of(Held.STATE) >= 2 * account.trainable:
            edit = f"pass `foreach=False` to the optimizer, which then needs no copy of the weights; or {edit}"
        return _Cause(f"the weights, their gradients and {state} leave no room", f"{no_help}: {edit}; or {lighter}")
    if step.stage == "train" or account.size_of(Held.GRADIENTS):
        return _Cause("the weights and their gradients leave no room", f"{no_help}: {lighter}")
    return _Cause("the weights leave no room", f"{no_help}: load the model in half precision or quantized, or shard it")


def _not_ours_to_see(account: Account, cause: _Cause) -> _Cause:
    allocator = account.allocator
    if allocator.in_use is None or allocator.allocated is None:
        return _Cause(f"this run's tensors hold {amount(account.found)}, and the error does not say what else does", "")
    unseen, share = allocator.in_use - account.found, f"of the {amount(allocator.in_use)} in use"
    if 2 * allocator.outside > unseen:
        words = f"{amount(allocator.outside)} {share} is not torch's in this process, and cannot be seen from here"
        return _Cause(words, "if another process or library holds it, end that or use another device")
    if 2 * allocator.cached > unseen:  # the error has its own advice for this
        return _Cause(f"{amount(allocator.cached)} {share} is reserved by torch in pieces too small to use", "")
    elsewhere = "other Python objects or a library" if allocator.is_host else "a library"
    words = f"{amount(unseen)} {share} cannot be seen: it was freed as the error left its calls, or lies in {elsewhere}"
    if cause.rests_on_bytes:
        return _Cause(words, "")
    return _Cause(f"{words}; {cause.words}", cause.edit)
