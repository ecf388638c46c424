"""Dropout, batch norm or a recurrent layer that is left in eval mode while it trains."""

from collections.abc import Iterator

from torch import nn

from sanity_callbacks.observe.origins import ancestry
from sanity_callbacks.plugin import Crash, Finding, Step, When, on_crash, on_step
from sanity_callbacks.rules.common.mode_uses import ModeUses, layer_names
from sanity_callbacks.rules.common.update_wording import listed
from sanity_callbacks.update.modes import ModeSwitches, Switch
from sanity_callbacks.update.view import Updates, on_updates, parameters_in

_WRONG_MODE = "wrong-mode"
_WITHOUT_CUDNN = "torch.backends.cudnn.flags(enabled=False)"


@on_step(When.LOSS, codes=_WRONG_MODE)
def note_modes_at_backward(step: Step) -> None:
    uses = step.state(ModeUses)
    if uses.calls and uses.training_at_backward is None and step.record.trained_losses:
        uses.training_at_backward = {id(module) for module in step.modules if module.training}


@on_updates(codes=_WRONG_MODE)
def flag_training_in_eval_mode(step: Step, updates: Updates) -> Iterator[Finding]:
    calls = updates.modes.calls if updates.modes.is_complete else []
    for at, switch in enumerate(calls):
        if switch.to_training or not switch.was_training or switch.site.library_frame is not None or switch.site.layer:
            continue
        inside = _layers_of(switch)
        if len(inside) > 1 and (evidence := _eval_mode_evidence(step, updates, at, inside)):
            name = step.layer(inside[0])
            yield step.finding(
                _WRONG_MODE,
                switch.site,
                f"{name} is switched to eval mode, and training goes on without switching back",
                "call `.train()` on it when the pass that needs eval mode is done",
                [evidence],
                "warning",
                "training",
            )
            return
    yield from _mention_training_in_eval_mode(step, updates)


def _mention_training_in_eval_mode(step: Step, updates: Updates) -> Iterator[Finding]:
    """Mention a model that was in eval mode from the start. With only batch norm off, no layer may be in train mode."""
    uses = step.state(ModeUses)
    training, updated = uses.training_at_backward, updates.applied or (updates.reached if step.stage else set())
    if training is None or not updated or all(use.is_active for use in uses.calls):
        return
    trained = set(ancestry(step.record.trained_losses))
    with_gradients = set(step.record.backpropagated())
    updated = {key for key in updated if updates.ran.get(key) in with_gradients}  # a peer may train in a later step
    has_part_in_training = any(
        id(one) in training and updated & {*map(id, parameters_in([one]))} for one in step.modules
    )
    for block in (module for module in step.modules if id(module) not in training and any(module.children())):
        layers = {id(layer): layer for layer in nn.Module.modules(block)}
        inside = [use for use in uses.calls if id(use.site.layer) in layers and use.result in trained]
        if not inside or any(use.is_active for use in inside) or not training.isdisjoint(layers):
            continue
        kinds = sorted({"batch norm" if use.statistics else "dropout" for use in inside}, reverse=True)
        weights = set(map(id, parameters_in(layers.values())))  # under a linear probe, the layers are all frozen
        is_updated = weights <= updated or (weights & updated and any(use.result.grad for use in inside))
        if is_updated and ("dropout" in kinds or not has_part_in_training):
            off = f"{' and '.join(kinds)} off in {layer_names(step, inside)}"
            message = f"{step.layer(block)} trains in eval mode, with {off}"
            advice = "if that is not meant, call `.train()` on it: `from_pretrained` and `eval()` leave it in eval mode"
            yield step.finding(_WRONG_MODE, inside[0].site, message, advice, severity="remark", cause="eval mode")
            return


def _eval_mode_evidence(step: Step, updates: Updates, at: int, inside: list[nn.Module]) -> str | None:
    """A note with the evidence that the switched layers were trained in eval mode by mistake, if there is any."""
    calls, layers = updates.modes.calls, set(map(id, inside))
    switch, weights = calls[at], set(map(id, parameters_in(inside)))
    steps = [update for optimizer in updates.stepped for update in optimizer.steps if update.applied & weights]
    steps = [update for update in steps if update.number > switch.steps_before]
    uses = [use for use in step.state(ModeUses).calls if id(use.site.layer) in layers]
    if not steps or not uses:
        return None
    is_whole = all(update.applied <= weights for update in steps)
    has_dropout = any(use.statistics is None for use in uses)
    back = next((later for later in range(at, len(calls)) if _switches_back(calls[later], layers, switch)), len(calls))
    off = [use for use in uses if at < use.switches_before <= back and not use.is_active]
    trained = set(step.record.backpropagated())
    names = layer_names(step, uses)
    is_ever_switched_back = back < len(calls)
    if any(use.result in trained for use in off) and not any(use.is_active and use.result in trained for use in uses):
        has_side_pass = any(use.result not in trained for use in off)
        is_forgotten = is_whole and has_dropout and step.stage is not None and not is_ever_switched_back
        if is_forgotten or (has_side_pass and (is_whole or has_dropout)):
            return f"the loss is computed with {names} in eval mode"
        return None
    sets_mode = any(_switches_back(call, layers, switch) for call in calls)
    is_later = any(update.round is not updates.rounds[0] and update.round.passes for update in steps)
    stays_off = switch.had_run and not sets_mode and not inside[0].training
    if stays_off and is_whole and is_later and any(use.is_active for use in uses):
        return f"the first batch had {names} in train mode, and the next had not"
    return None


def _switches_back(call: Switch, layers: set[int], switch: Switch) -> bool:
    if not call.to_training:
        return False
    return id(call.module()) in layers or any(module is switch.module() for module in _layers_of(call))


def _layers_of(switch: Switch) -> list[nn.Module]:
    """The switched module and the layers inside it. Empty once it has been freed."""
    module = switch.module()
    return [] if module is None else list(nn.Module.modules(module))


@on_crash(codes=_WRONG_MODE, saying="rnn backward can only be called in training mode")
def explain_recurrent_backward(step: Step, crash: Crash) -> Iterator[Finding]:
    """Explain a backward through an RNN that ran in eval mode, where cuDNN saves nothing for it."""
    recurrent = [module for module in step.modules if isinstance(module, nn.RNNBase)]
    with_a_graph = {id(origin.site.layer) for origin in step.record.all_origins() if origin.parents and origin.grad}
    recurrent = [module for module in recurrent if id(module) in with_a_graph] or recurrent
    in_eval_mode = [module for module in recurrent if not module.training]
    names = listed([step.names.layer(module) or type(module).__name__ for module in in_eval_mode or recurrent])
    switches = (switch for switch in reversed(step.state(ModeSwitches).calls) if not switch.to_training)
    switch = next((switch for switch in switches if any(layer in recurrent for layer in _layers_of(switch))), None)
    advice = "call `model.train()` before training, and again after each evaluation"
    if not in_eval_mode:
        advice = "call `train()` before the forward pass: the mode at that moment counts"
    elif any(module.training for module in step.modules) or not (step.has_trained or step.info.optimizers):
        advice = f"call `train()` on {names}; or keep eval mode, and run it under `{_WITHOUT_CUDNN}`"
    message = f"{names or 'a recurrent layer'} ran in eval mode, where cuDNN cannot give it a backward"
    notes = [f"`eval()` was called at {switch.site}"] if switch else []
    yield step.finding(_WRONG_MODE, crash.site, message, advice, notes)
