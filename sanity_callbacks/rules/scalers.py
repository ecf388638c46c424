"""A gradient scaler that finds no gradient to unscale, and ends the run."""

from collections.abc import Iterator

from torch.optim import Optimizer

from sanity_callbacks.checking.registry import When, on_call
from sanity_callbacks.checking.step import Step
from sanity_callbacks.checking.update_wording import MOVE_ZERO_GRAD, REBUILD_OPTIMIZER, UNFREEZE, layers
from sanity_callbacks.facts.optimizers import optimized, parameters_of
from sanity_callbacks.facts.updates import parameters_in
from sanity_callbacks.observe import torch_internals
from sanity_callbacks.observe.calls import Call
from sanity_callbacks.observe.sites import SCALER_MODULE, frames_of, module_of, variables
from sanity_callbacks.observe.weak import instances_of
from sanity_callbacks.report import Finding

_NO_UPDATE = "no-update"


@on_call(When.FAILED, codes=_NO_UPDATE)
def explain_no_inf_checks(step: Step, call: Call) -> Iterator[Finding]:
    """`step` raises it, or for a fused optimizer only `update`."""
    if call.error is None or not call.error_mentions("no inf checks were recorded"):
        return
    if module_of(frame := frames_of(call.error)[0]) != SCALER_MODULE:
        return
    known, site = variables(frame), call.site._replace(issuer=None)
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
    """What the parameters show now, and the first step showed of them, with the edit."""
    held, model = optimized([optimizer]), parameters_in(step.modules)
    others = {id(weight) for weight in model if weight.is_leaf and weight.grad is not None} - held
    is_first = step.history.is_still_first_step or not step.has_trained
    if not any(weight.requires_grad for weight in parameters_of([optimizer])):
        return "all of them have `requires_grad=False`", UNFREEZE
    if others and held.isdisjoint(map(id, model)):
        return (
            f"it holds none of the model's parameters; the gradients are in {layers(step, others)}",
            REBUILD_OPTIMIZER,
        )
    if others:
        advice = "step it only after a backward that reaches its parameters; look for a `detach()` or `no_grad` between"
        return f"the gradients are in {layers(step, others)}, and it holds {layers(step, held)}", advice
    if is_first and step.record.cleared_at:
        return f"`zero_grad()` at {step.record.cleared_at} has cleared them since the backward", MOVE_ZERO_GRAD
    if is_first and not step.record.trained_losses and step.record.losses:
        return "no backward has run in this step", "call `scaler.scale(loss).backward()` before `scaler.step`"
    return "no parameter of the model has one: the backward was left out, or its gradients were cleared", ""
