"""Dropout and batch norm in the wrong mode: active in evaluation, or left off in training."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, nn

from sanity_callbacks.authors import comes_from
from sanity_callbacks.introspect import source, torch_internals
from sanity_callbacks.introspect.sites import Site
from sanity_callbacks.observe.origins import Origin, ancestry
from sanity_callbacks.ops.gradients import Stamp, stamp
from sanity_callbacks.plugin import Call, Crash, Finding, Step, When, on_call, on_crash, on_step, register
from sanity_callbacks.rules.common.update_wording import listed
from sanity_callbacks.update.modes import ModeSwitches, Switch
from sanity_callbacks.update.view import Updates, on_updates, parameters_in

WRONG_MODE = register(
    "wrong-mode",
    "Dropout, batch norm or a recurrent layer runs in the wrong mode.",
    "In evaluation, batch norm updates its statistics from the held-out rows, or dropout makes the scores random: "
    "`train()` was called, `eval()` was not, or `F.dropout` was not told the mode. Or a training step calls "
    "`eval()` and trains on without switching back. On CUDA that is an error for a recurrent layer.",
    (
        "Validation scores change from one run over the same rows to the next.",
        "cudnn RNN backward can only be called in training mode",
    ),
    setup="model.thin = nn.Dropout(0.5)",
    failing="model.eval()\nF.cross_entropy(model(F.dropout(x, 0.5)), y)",
    fixed="model.eval()\nF.cross_entropy(model(model.thin(x)), y)",
    quiet_for="Monte Carlo dropout, frozen batch norm, pseudo-labels made in eval mode, adaptation at test time, "
    "and detectors that need train mode for their loss.",
)

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
_ATTENTION = "scaled_dot_product_attention"
_COPIES_OF_ROWS = frozenset({"repeat", "repeat_interleave", "tile", "expand", "cat", "stack"})
_WITHOUT_CUDNN = "torch.backends.cudnn.flags(enabled=False)"
_ON_PURPOSE = re.compile(r"\bTrue\b")
_MOST_CALLS, _MOST_SITES_COMPARED = 2000, 20


class _Use(NamedTuple):
    """A call of dropout or of a batch norm that has statistics."""

    site: Site
    result: Origin
    is_active: bool
    layer_was_training: bool
    statistics: Stamp | None  # of a batch norm's running mean, straight after the call
    switches_before: int


@dataclass
class _Uses:
    """The calls of one step whose result depends on the mode, and its comparisons."""

    calls: list[_Use] = field(default_factory=list)
    comparisons: list[Origin] = field(default_factory=list)
    training: set[int] | None = None  # the layers that were in train mode at the first active call


@on_call(When.AFTER, (*_DROPOUTS, _ATTENTION, "batch_norm"), codes=WRONG_MODE)
def note_mode(step: Step, call: Call) -> None:
    uses, statistics = step.state(_Uses), None
    if len(uses.calls) >= _MOST_CALLS or not (call.op.functional or call.name == _ATTENTION):
        return
    if call.name == "batch_norm":
        mean = call.get("running_mean")
        if not isinstance(mean, Tensor) or (call.get("training") and not call.get("momentum", 0.1)):
            return
        statistics = stamp(mean)
    elif not (call.get("dropout_p", call.get("argument 5")) if call.name == _ATTENTION else call.get("p")):
        return
    if torch_internals.is_transformed(call.result):  # `vmap` makes several passes in one
        return
    is_active, layer = bool(call.get("training", call.name == _ATTENTION)), call.site.layer
    if is_active and uses.training is None:
        uses.training = {id(module) for module in step.modules if module.training}
    switches = len(step.state(ModeSwitches).calls)
    result = step.origins.of(call.result)  # a dropout that is off gives its input back
    uses.calls.append(_Use(call.site, result, is_active, bool(layer and layer.training), statistics, switches))


@on_call(When.AFTER, ("eq",), codes=WRONG_MODE)
def note_comparison(step: Step, call: Call) -> None:
    comparisons = step.state(_Uses).comparisons
    if step.info.is_stage_guessed and len(call.sources) == 2 and len(comparisons) < _MOST_CALLS:
        comparisons += call.made


@on_step(When.END, codes=WRONG_MODE, is_fallback=True)
def flag_evaluation_in_train_mode(step: Step) -> Iterator[Finding]:
    uses = step.state(_Uses)
    active = [use for use in uses.calls if use.is_active]
    if not active or not _is_evaluation(step, uses) or not step.origins.is_complete:
        return
    if step.info.is_stage_guessed:  # a pass with no gradient may as well be a teacher's, or refresh the statistics
        scored = set(ancestry([*uses.comparisons, *(loss.result for loss in step.record.losses)]))
        active = [use for use in active if use.result in scored]
    known = {id(module) for module in step.modules}
    switched = [use for use in active if use.layer_was_training and id(use.site.layer) in known]
    if switched and (not _is_whole_block(step, uses) or _needs_train_mode(step, uses)):
        return
    norms = {id(use.site.layer): use for use in switched if use.statistics}
    if norms and all(use.statistics == stamp(getattr(use.site.layer, "running_mean", None)) for use in norms.values()):
        yield _in_train_mode(step, [*norms.values()], "batch norm updates its statistics from the rows of {stage}")
    dropouts = [use for use in active if not use.statistics]
    if norms or not dropouts or _are_several_passes(dropouts):
        return
    if switched:
        yield _in_train_mode(step, switched, "dropout is active in {stage}, so its scores are random")
    elif finding := _dropout_that_ignores_eval(step, dropouts[0], known):
        yield finding


def _is_evaluation(step: Step, uses: _Uses) -> bool:
    if step.record.trained_losses:  # adaptation at test time
        return False
    if step.stage is None:
        return bool(step.modules) and not uses.training
    return step.stage in ("validation", "test")


def _is_whole_block(step: Step, uses: _Uses) -> bool:
    """Whether a module with children is in train mode. Switching only dropout or norm layers is deliberate."""
    return any(id(module) in (uses.training or ()) and any(module.children()) for module in step.modules)


def _needs_train_mode(step: Step, uses: _Uses) -> bool:
    """Whether a module in train mode branches on `self.training`, as a detector does to return its loss."""
    training = [module for module in step.modules if id(module) in (uses.training or ())]
    kinds = {type(module): module for module in training if not comes_from(type(module), "torch")}
    return any(map(source.branches_on_training, kinds.values()))


def _are_several_passes(dropouts: list[_Use]) -> bool:
    """Whether this looks like Monte Carlo dropout: one line runs in independent passes, or rows are tiled."""
    by_site: dict[object, list[Origin]] = defaultdict(list)
    for use in dropouts:
        by_site[use.site].append(use.result)
    repeated = [results for results in by_site.values() if len(results) > 1]
    if any(not set(results) <= set(ancestry(results[-1:])) for results in repeated[:_MOST_SITES_COMPARED]):
        return True
    return any(map(_copies_rows, ancestry([dropouts[0].result])))


def _copies_rows(origin: Origin) -> bool:
    if origin.op.name not in _COPIES_OF_ROWS or not origin.fields or len(set(origin.parents)) != 1:
        return False
    before = origin.parents[0].shape
    return len(origin.shape) > len(before) or origin.shape[:1] > before[:1] or before[1:2] == (1,)


def _in_train_mode(step: Step, uses: list[_Use], fact: str) -> Finding:
    names = list(dict.fromkeys(step.names.layer(use.site.layer) or "" for use in uses))
    switch = next((call for call in reversed(step.state(ModeSwitches).calls) if call.to_training), None)
    if switch and not switch.site.by_framework:
        site, advice = switch.site, "remove this call of `train()`"
    else:
        site, advice = uses[0].site, "call `model.eval()` before evaluating, and `train()` only after it"
    message = fact.format(stage=step.stage or "evaluation")
    return step.finding(WRONG_MODE, site, message, advice, [f"in train mode: {listed(names)}"], "warning", "evaluation")


def _dropout_that_ignores_eval(step: Step, use: _Use, known: set[int]) -> Finding | None:
    """Build the finding for a dropout that `eval()` did not turn off, unless that looks deliberate."""
    site, label = use.site, use.result.op.label
    if site.library_frame is not None or _ON_PURPOSE.search(source.line_text(site.file, site.line)):
        return None
    if use.layer_was_training and id(site.layer) not in known:
        if not type(site.layer).__name__.startswith(("Dropout", "AlphaDropout")):
            return None
        note = "`eval()` does not reach this layer, since the model does not hold it"
        advice = "build the dropout once, in `__init__`, and assign it to an attribute or put it in an `nn.ModuleList`"
    elif use.result.op.name == _ATTENTION:
        note, advice = f"`{label}` ignores eval mode", "pass `dropout_p=p if self.training else 0.0`"
    else:
        note, advice = f"`{label}` drops unless it is told the mode", "pass `training=self.training`"
    message = f"dropout is active in {step.stage or 'eval mode'}, so the scores are random"
    return step.finding(WRONG_MODE, site, message, advice, [note], "warning")


@on_updates(codes=WRONG_MODE)
def flag_training_in_eval_mode(step: Step, updates: Updates) -> Iterator[Finding]:
    calls = updates.modes.calls if updates.modes.is_complete else []
    for at, switch in enumerate(calls):
        if switch.to_training or not switch.was_training or switch.site.library_frame is not None or switch.site.layer:
            continue
        inside = _layers_of(switch)
        if len(inside) > 1 and (evidence := _eval_mode_evidence(step, updates, at, inside)):
            name = step.layer(inside[0])
            yield step.finding(
                WRONG_MODE,
                switch.site,
                f"{name} is switched to eval mode, and training goes on without switching back",
                "call `.train()` on it when the pass that needs eval mode is done",
                [evidence],
                "warning",
                "training",
            )


def _eval_mode_evidence(step: Step, updates: Updates, at: int, inside: list[nn.Module]) -> str | None:
    """A note with the evidence that the switched layers were trained in eval mode by mistake, if there is any."""
    calls, layers = updates.modes.calls, set(map(id, inside))
    switch, weights = calls[at], set(map(id, parameters_in(inside)))
    steps = [update for optimizer in updates.stepped for update in optimizer.steps if update.applied & weights]
    steps = [update for update in steps if update.number > switch.steps_before]
    uses = [use for use in step.state(_Uses).calls if id(use.site.layer) in layers]
    if not steps or not uses:
        return None
    is_whole = all(update.applied <= weights for update in steps)
    has_dropout = any(use.statistics is None for use in uses)
    back = next((later for later in range(at, len(calls)) if _switches_back(calls[later], layers, switch)), len(calls))
    off = [use for use in uses if at < use.switches_before <= back and not use.is_active]
    trained = set(step.record.backpropagated())
    names = listed(list(dict.fromkeys(step.names.layer(use.site.layer) or "" for use in uses)))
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


@on_crash(codes=WRONG_MODE, saying="rnn backward can only be called in training mode")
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
    yield step.finding(WRONG_MODE, crash.site, message, advice, notes)
