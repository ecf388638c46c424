"""Picks the cause of an out-of-memory error from its account, with the edit that fits."""

import ast
import re
from collections import Counter
from typing import NamedTuple

from torch import nn

from sanity_callbacks.authors import Author, comes_from
from sanity_callbacks.crash.lines.running import layer_calls
from sanity_callbacks.crash.memory.account import Account, Holding
from sanity_callbacks.crash.memory.claims import EARLIER_ERROR, Held, models_being_set_up
from sanity_callbacks.crash.memory.growth import Growth
from sanity_callbacks.crash.optimizer_state import failed_optimizer
from sanity_callbacks.plugin import Crash, Phase, Step
from sanity_callbacks.render import amount, place
from sanity_callbacks.rules.common.memory_notes import first_batch

_FIXED = (Held.WEIGHTS, Held.GRADIENTS, Held.STATE)
_LITTLE = 0.1  # of what was found
_MUCH_LARGER, _DWARFS = 2, 8  # times
_COMPREHENSIONS = (ast.ListComp, ast.DictComp, ast.GeneratorExp)
_LIGHT_OPTIMIZERS = re.compile(r"Adafactor|SGD|8bit", re.IGNORECASE)
_DETACH = (
    "`.detach()` what goes into it, or compute that under `torch.no_grad()`, if it is a result, a metric or a state "
    "that is carried on; if it is a loss for later, call `backward()` at each batch"
)
_NO_GRAD = "if no backward pass follows, run this under `torch.no_grad()`"
_NO_HELP = "a smaller batch would not help"
_FEWER_WEIGHTS = "train fewer weights, as with LoRA or frozen layers, or shard the model"
_LIGHTER_WEIGHTS = "load the model in half precision or quantized, or shard it"


class Cause(NamedTuple):
    """The end of a headline, and its edit."""

    words: str
    edit: str
    rests_on_bytes: bool = True


def likeliest_cause(step: Step, crash: Crash, account: Account, growth: Growth | None) -> Cause:
    """The first cause whose test passes. Where most of the memory was not found, the words say so instead."""
    refusal = _Refusal(step, crash, account, growth)
    cause = next(filter(None, (test(refusal) for test in _CAUSES)))
    if not (account.covers_most or refusal.is_one_request):
        return _not_ours_to_see(account, cause)
    if 4 * (outside := account.allocator.outside) > (account.allocator.in_use or 0):
        return cause._replace(words=f"{cause.words}; another process or a library holds {amount(outside)} more")
    return cause


class _Refusal:
    """What the tests for a cause share."""

    def __init__(self, step: Step, crash: Crash, account: Account, growth: Growth | None) -> None:
        self.step, self.crash, self.account, self.growth = step, crash, account, growth
        allocator = account.allocator
        is_gathering = step.stage == "predict" and bool(step.advice("release-gathered", ""))
        kinds = (Held.KEPT, Held.UNNAMED, Held.GARBAGE, *[Held.GATHERED] * is_gathering)
        self.fixed, self.held = account.size_of(*_FIXED), account.size_of(*kinds)
        self.running = account.found - self.fixed - self.held
        self.holder = next((holding for holding in account.holdings if holding.kind in kinds), None)
        # A plain loop's stage is guessed from the model's mode.
        self.trains_in_eval_mode = any(first.has_trained_in_eval_mode for first in crash.history.baselines)
        has_graphs = any(holding.in_graphs for holding in account.holdings)
        self.may_train = step.may_train or (step.info.is_stage_guessed and self.trains_in_eval_mode and has_graphs)
        self.is_in_an_update = crash.phase is Phase.UPDATE
        # It would not have fitted on an empty device, or dwarfs all that the run holds on the host.
        room = _DWARFS * max(account.found, allocator.in_use or 0) if allocator.is_host else allocator.capacity
        self.is_one_request = room is not None and allocator.requested > room
        self.elsewhere = "write it to disk" if allocator.is_host else "move it to the host with `.cpu()`"

    def has_left(self, module: str) -> bool:
        """Whether the error has passed through code of this module."""
        return any(comes_from(line.frame, module) for line in self.crash.lines)

    def if_one_step(self) -> str:
        """The other edit for many results in a first step, which may all be that step's."""
        is_first = self.may_train and not self.step.has_trained
        return f"; if one step trains on them all, {self.smaller_batch()}" * is_first

    def smaller_batch(self) -> str:
        if self.has_left("transformers.generation"):
            return "generate for fewer rows at a time, or lower `num_beams` or `max_new_tokens`"
        if self.may_train:
            return self.step.advice("smaller-batch", "use a smaller batch, and accumulate the gradients of several")
        return self.step.advice("smaller-evaluation-batch", "use a smaller batch for evaluation")


def _model_being_set_up(refusal: _Refusal) -> Cause | None:
    in_use = refusal.account.allocator.in_use or 0
    if not models_being_set_up(refusal.crash) or 4 * refusal.held > in_use or layer_calls(refusal.crash.lines):
        return None
    return Cause("the weights do not fit", f"{_NO_HELP}: {_LIGHTER_WEIGHTS}", False)


def _long_graph(refusal: _Refusal) -> Cause | None:
    """Blame a graph that was not counted to its end. Even a spent one takes the host's memory."""
    account = refusal.account
    if account.covers_most or not (account.long_graph and refusal.step.has_trained):
        return None
    return Cause(f"`{account.long_graph}` keeps the graphs of more steps than could be counted", _DETACH, False)


def _evaluation_with_gradients(refusal: _Refusal) -> Cause | None:
    step, crash, account = refusal.step, refusal.crash, refusal.account
    models = [*step.info.roots.values(), *(call.layer for call in layer_calls(crash.lines)[-1:])]
    is_in_eval_mode = bool(models) and not any(model.training for model in models if isinstance(model, nn.Module))
    is_announced = bool(step.stage) and not step.info.is_stage_guessed and step.batch is not None
    is_evaluation = not refusal.may_train or (is_in_eval_mode and not (is_announced or refusal.trains_in_eval_mode))
    in_graphs = sum(holding.in_graphs for holding in account.holdings)
    if not is_evaluation or crash.phase in Phase.BACKWARD | Phase.UPDATE or refusal.is_one_request:
        return None
    if not in_graphs or 4 * in_graphs < account.found - refusal.fixed:
        return None
    edit = step.advice("evaluate-without-gradients", _NO_GRAD)
    if refusal.may_train and not step.has_trained:  # `from_pretrained` leaves a model in eval mode
        words = "the model runs in eval mode with gradients on, so it keeps its activations"
        return Cause(words, f"{edit}; if this is training, {refusal.smaller_batch()}", False)
    return Cause("the model is evaluated with gradients on, so each result keeps its activations", edit, False)


def _large_holder(refusal: _Refusal) -> Cause | None:
    """Blame what holds most, or what a framework has gathered: to add a batch to that may take as much again."""
    holder, account = refusal.holder, refusal.account
    if holder is None or (refusal.is_one_request and 2 * holder.size < account.allocator.requested):
        return None
    growth = refusal.growth
    if refusal.may_train and 2 * holder.in_graphs > holder.size and growth and growth.factor >= _MUCH_LARGER:
        return None  # it may well be this step's own, as the outputs of an unrolled RNN are
    is_most = refusal.held >= 0.75 * max(refusal.fixed, refusal.running)
    is_most = is_most or holder.size >= max(account.found / 4, 2 * refusal.running)  # the model has to be there
    is_gathered = bool(_release_advice(refusal.step, holder)) and holder.size >= _LITTLE * account.found
    return _holder(refusal, holder) if is_most or is_gathered else None


def _larger_batch(refusal: _Refusal) -> Cause | None:
    step, growth = refusal.step, refusal.growth
    if growth is None or growth.first_shape is None or not growth.has_grown or refusal.is_in_an_update:
        return None
    first, size, earlier = first_batch(growth), growth.shape[0], growth.first_shape[0]
    if growth.row_factor**2 >= growth.factor:
        words = f"each row of this batch is {growth.row_factor:.3g} times as large as in {first}"
        edit = "truncate, crop or resize the largest rows, to which their batch is padded; or batch the rows by size"
        return Cause(words, step.advice("truncate-rows", edit), False)
    if step.stage != growth.first_stage:
        return Cause(f"this batch has {size} rows, where {first} had {earlier}", refusal.smaller_batch(), False)
    edit = f"{refusal.smaller_batch()}; if that axis is a length, truncate the longest rows"
    if step.batch is None and any(holding.in_graphs for holding in refusal.account.holdings):  # it may be no step
        edit += f"; {_NO_GRAD}"
    return Cause(f"this batch has {size} along its first axis, where {first} had {earlier}", edit, False)


def _growing_holder(refusal: _Refusal) -> Cause | None:
    """Blame a smaller holder, if it is of a kind that grows and earlier steps have fitted."""
    holder = refusal.holder
    if holder is None or not refusal.step.has_trained or holder.is_data or not (holder.is_pile or holder.in_graphs):
        return None
    is_enough = holder.size >= max(_LITTLE * refusal.account.found, refusal.running / 3)
    return _holder(refusal, holder) if is_enough and not refusal.is_one_request else None


def _model_too_large(refusal: _Refusal) -> Cause | None:
    step, account, allocator = refusal.step, refusal.account, refusal.account.allocator
    is_trained = step.stage == "train" or bool(account.size_of(Held.GRADIENTS))
    needed = account.size_of(Held.WEIGHTS, Held.STATE) + account.trainable * is_trained
    is_past_the_forward = refusal.crash.phase in Phase.BACKWARD | Phase.UPDATE  # a larger request is for a weight
    asked_by_the_step = min(allocator.requested, refusal.running) if is_past_the_forward else allocator.requested
    negligible = _LITTLE * refusal.fixed * (4 if refusal.is_in_an_update else 1)
    has_room = allocator.capacity is None or needed <= allocator.capacity - allocator.outside
    if has_room and refusal.running + asked_by_the_step >= negligible:
        return None
    optimizer = failed_optimizer(refusal.crash.error)
    states = (one.name for one in account.holdings if one.kind is Held.STATE and one.size >= _LITTLE * refusal.fixed)
    state = next(states, f"the state of {type(optimizer).__name__}" if optimizer else None)
    if not is_trained or not refusal.may_train:
        return Cause("the weights leave no room", f"{_NO_HELP}: {_LIGHTER_WEIGHTS}")
    if state is None or _LIGHT_OPTIMIZERS.search(state):
        return Cause("the weights and their gradients leave no room", f"{_NO_HELP}: {_FEWER_WEIGHTS}")
    edit = step.advice("lighter-optimizer", "use an optimizer with less state, such as Adafactor or plain SGD")
    if "LBFGS" in state:
        edit = "lower its `history_size`"
    elif optimizer and optimizer.defaults.get("foreach", False) is not False and refusal.fixed >= 4 * account.trainable:
        edit = f"pass `foreach=False` to the optimizer, which then needs no copy of the weights; or {edit}"
    return Cause(f"the weights, their gradients and {state} leave no room", f"{_NO_HELP}: {edit}; or {_FEWER_WEIGHTS}")


def _one_request(refusal: _Refusal) -> Cause | None:
    if not refusal.is_one_request:
        return None
    allocator = refusal.account.allocator
    beyond = "many times all that the run holds" if allocator.is_host else "more than the whole device has"
    words = f"one call asks for {amount(allocator.requested)}, {beyond}"
    edit = "if that size is not meant, look for a broadcast or a wrong shape in this line; else compute it in chunks"
    if refusal.growth is None or refusal.growth.shape[0] == 1:
        return Cause(words, edit)
    calls = layer_calls(refusal.crash.lines)
    if calls and comes_from(type(calls[0].layer), "torch.nn"):
        return Cause(words, f"{refusal.smaller_batch()}; if that is small already, check the layer's sizes")
    return Cause(words, f"{edit}; if it grows with the batch, {refusal.smaller_batch()}")


def _comprehension(refusal: _Refusal) -> Cause | None:
    """Blame what a comprehension had built, which Python frees as the error leaves it."""
    account, allocator = refusal.account, refusal.account.allocator
    if refusal.is_one_request or (refusal.growth and refusal.growth.has_grown):
        return None
    lines = (line for line in refusal.crash.lines if line.author is Author.USER)
    line = next((line for line in lines if any(isinstance(node, _COMPREHENSIONS) for node in line.path)), None)
    if line is None or allocator.is_host or 5 * (account.found - allocator.freed) >= 3 * (allocator.allocated or 0):
        return None
    where = place(line.code.co_filename, getattr(line.node, "lineno", None))
    edit = f"reduce each result, or {refusal.elsewhere}"
    if not any(map(_turns_gradients_off, line.path)):
        edit = f"if no gradient is needed, run it under `torch.no_grad()`; else {edit}{refusal.if_one_step()}"
    return Cause(f"the comprehension at {where} had most likely gathered the results that filled it", edit, False)


def _turns_gradients_off(node: ast.AST) -> bool:
    around = [*getattr(node, "decorator_list", ()), *(node.items if isinstance(node, ast.With) else ())]
    return any(re.search(r"no_grad|inference_mode", ast.unparse(part)) for part in around)


def _untrained_layers(refusal: _Refusal) -> Cause | None:
    by_layer = sum((one.by_layer for one in refusal.account.holdings if one.kind is Held.STEP), Counter[str]())
    untrained = [layer for layer, _ in by_layer.most_common() if layer in refusal.account.untrained]
    if 2 * (size := sum(by_layer[layer] for layer in untrained)) < max(refusal.running, 1):
        return None
    words = f"{amount(size)} of activations is kept for layers that no optimizer updates, such as `{untrained[0]}`"
    return Cause(words, "if no gradient has to pass through that model, run it under `torch.no_grad()`; else freeze it")


def _activations(refusal: _Refusal) -> Cause:
    step, growth = refusal.step, refusal.growth
    saving = step.advice("checkpoint-activations", "use activation checkpointing or mixed precision")
    saving = saving if refusal.may_train and not refusal.has_left("torch.utils.checkpoint") else ""
    is_one_row = growth is not None and growth.shape[0] == 1
    edits = ["truncate or crop the row" if is_one_row else refusal.smaller_batch(), saving]
    words = f"the activations of a batch of shape {growth.shape} do not fit" if growth else "the activations do not fit"
    if refusal.fixed > refusal.running + refusal.account.allocator.requested:
        words += f" beside the {amount(refusal.fixed)} that the model takes"
    return Cause(words, "; or ".join(filter(None, edits)))


_CAUSES = (
    *(_model_being_set_up, _evaluation_with_gradients, _long_graph, _comprehension, _large_holder, _larger_batch),
    *(_growing_holder, _model_too_large, _one_request, _untrained_layers, _activations),
)


def _release_advice(step: Step, holder: Holding) -> str:
    """The framework's edit for a holder of its own."""
    names = ["gathered"] if holder.kind is Held.GATHERED else holder.names_inside
    return next(filter(None, (step.advice(f"release-{name}", "") for name in names)), "")


def _holder(refusal: _Refusal, holder: Holding) -> Cause:
    words = f"{holder.name} {'keeps' if holder.kind is Held.KEPT else 'takes'} {amount(holder.size)}"
    elsewhere, is_host = refusal.elsewhere, refusal.account.allocator.is_host
    if edit := _release_advice(refusal.step, holder):
        return Cause(f"{refusal.step.adapter.name} gathers the outputs of every batch, and {words}", edit)
    if holder.kind is Held.GARBAGE:
        edit = "call `gc.collect()` once you are done with a model or a Trainer, before the next is built"
    elif holder.kind is Held.UNNAMED:
        edit = "look for a cache, a hook or another thread that keeps tensors of that shape"
    elif holder.name == EARLIER_ERROR:
        edit = "try again after the `except` block, not in it; in a notebook, restart the kernel"
    elif 2 * holder.in_graphs > holder.size:
        words, edit = f"{words} in graphs", _DETACH + refusal.if_one_step()
    elif holder.is_model:
        words, edit = f"{words} in models that this step has not run", f"delete each when done with it, or {elsewhere}"
    elif "torchmetrics" in holder.names_inside:
        edit = "call the metric's `reset()` after each epoch, and pass it `compute_on_cpu=True` or `thresholds`"
    elif 4 * holder.in_views < holder.size and holder.kind is Held.KEPT:
        words, edit = f"{words} through slices of larger tensors", "copy each slice that you keep, as with `.clone()`"
    elif holder.is_data:
        edit = "load it a part at a time" if is_host else "keep it on the host, and move a batch at a time"
    elif holder.is_pile:
        edit = f"keep less, as a running metric in place of each result; clear it when done with it; or {elsewhere}"
    else:
        edit = f"delete it when done with it, or {elsewhere} and bring back a batch at a time"
    return Cause(words, edit)


def _not_ours_to_see(account: Account, cause: Cause) -> Cause:
    allocator = account.allocator
    if allocator.in_use is None or allocator.allocated is None:
        return Cause(f"this run's tensors hold {amount(account.found)}, and the error does not say what else does", "")
    unseen, share = allocator.in_use - account.found, f"of the {amount(allocator.in_use)} in use"
    if 2 * allocator.outside > unseen:
        words = f"{amount(allocator.outside)} {share} is not torch's in this process, and cannot be seen from here"
        return Cause(words, "if another process or library holds it, end that or use another device")
    if 2 * allocator.cached > unseen:  # the error has its own advice for this
        return Cause(f"{amount(allocator.cached)} {share} is fragmented into pieces too small to use", "")
    elsewhere = "other Python objects or a library" if allocator.is_host else "a library"
    words = f"{amount(unseen)} {share} cannot be seen: it was freed as the error left its calls, or lies in {elsewhere}"
    if cause.rests_on_bytes:
        return Cause(words, "")
    return Cause(f"{words}; {cause.words}", cause.edit)
