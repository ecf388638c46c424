"""A gradient scaler that finds no gradient to unscale, and ends the run."""

from collections.abc import Iterator

from torch.optim import Optimizer

from sanity_callbacks.authors import SCALER_MODULE
from sanity_callbacks.crash.history import History
from sanity_callbacks.introspect import torch_internals
from sanity_callbacks.introspect.sites import variables
from sanity_callbacks.introspect.weak import instances_of
from sanity_callbacks.observe.origins import PARAMETER
from sanity_callbacks.ops.optimizers import optimized, optimized_anywhere, parameters_of
from sanity_callbacks.plugin import Crash, Finding, Step, on_crash
from sanity_callbacks.rules.common.update_wording import MOVE_ZERO_GRAD, REBUILD_OPTIMIZER, UNFREEZE, layers
from sanity_callbacks.update.view import parameters_in

_NO_UPDATE = "no-update"
_FIND_THE_CUT = "look between its layers and the loss for a `detach()`, `no_grad`, `argmax` or a tensor that is rebuilt"


@on_crash(codes=_NO_UPDATE, library=SCALER_MODULE, saying="no inf checks were recorded")
def explain_no_inf_checks(step: Step, crash: Crash) -> Iterator[Finding]:
    """Explain a scaler that found no gradient. `step` raises the error, or `update` for a fused optimizer."""
    known, site = variables(crash.frames[0]), crash.site._replace(library_frame=None)
    handed = torch_internals.optimizers_handed_to(known["self"])
    optimizer = known.get("optimizer") or next((one for one in instances_of(Optimizer) if id(one) in handed), None)
    if optimizer is None:
        message = "`scaler.update()` is called, but the scaler has stepped no optimizer since the last one"
        advice = "step with `scaler.step(optimizer)`, and call `scaler.update()` only after that"
        yield step.finding(_NO_UPDATE, site, message, advice)
        return
    message = f"no parameter of the {type(optimizer).__name__} optimizer has a gradient when the scaler steps it"
    cause, advice = _cause(step, optimizer)
    yield step.finding(_NO_UPDATE, site, message, advice, [cause])


def _cause(step: Step, optimizer: Optimizer) -> tuple[str, str]:
    """Why the optimizer has no gradient, and the fix, going by its parameters now and in the first step."""
    held, model, record = optimized([optimizer]), parameters_in(step.modules), step.record
    trainable = {id(weight) for weight in parameters_of([optimizer]) if weight.requires_grad}
    others = {id(weight) for weight in model if weight.is_leaf and weight.grad is not None} - held
    elsewhere = f"the gradients are in {layers(step, others)}"
    if others and held.isdisjoint(map(id, model)):
        return f"it holds none of the model's parameters; {elsewhere}", REBUILD_OPTIMIZER
    if others and trainable.isdisjoint(map(id, model)) and others.isdisjoint(optimized_anywhere()):
        advice = "build the optimizer after layers are added, replaced or frozen, from those that should train"
        return f"what it holds of the model has `requires_grad=False`; {elsewhere}, which no optimizer holds", advice
    if not trainable:
        return "all of them have `requires_grad=False`", UNFREEZE
    if others:
        return f"{elsewhere}, and it holds {layers(step, held)}", _FIND_THE_CUT
    if step.state(History).is_still_first_step or not step.has_trained:
        if record.trained_losses and not any(origin.op is PARAMETER for origin in record.backpropagated()):
            return "the backward has run, and has reached no parameter", _FIND_THE_CUT
        if record.cleared_at:
            return f"`zero_grad()` at {record.cleared_at} has cleared them since the backward", MOVE_ZERO_GRAD
        if record.losses and not record.trained_losses:
            return "no backward has run in this step", "call `scaler.scale(loss).backward()` before `scaler.step`"
    return "no parameter of the model has one: the backward was left out, or reached none, or they were cleared", ""
