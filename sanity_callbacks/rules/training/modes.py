"""Dropout and batch norm that are active in evaluation."""

import re
from collections import defaultdict
from collections.abc import Iterator

from torch import Tensor

from sanity_callbacks.authors import comes_from
from sanity_callbacks.introspect import source, torch_internals
from sanity_callbacks.introspect.sites import Site
from sanity_callbacks.observe.origins import Origin, ancestry
from sanity_callbacks.ops.gradients import stamp
from sanity_callbacks.ops.losses import LOSSES
from sanity_callbacks.plugin import Call, Finding, Step, When, on_call, on_step, register
from sanity_callbacks.rules.common.mode_uses import ModeUse, ModeUses, layer_names
from sanity_callbacks.step.side_passes import on_side_pass
from sanity_callbacks.update.modes import ModeSwitches

WRONG_MODE = register(
    "wrong-mode",
    "Dropout, batch norm or a recurrent layer runs in the wrong mode.",
    "In evaluation, batch norm updates its statistics from the held-out rows, or dropout makes the scores random: "
    "`train()` was called, `eval()` was not, or `F.dropout` was not told the mode. Or a training step calls "
    "`eval()` and trains on without switching back. On CUDA that is an error for a recurrent layer. A model that "
    "trains in eval mode from the start gets a remark, as does dropout in a pass that may not be the evaluation.",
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
_PREDICTIONS = ("argmax", "max", "topk", "gt", "ge", "round")
_ON_PURPOSE = re.compile(r"\bTrue\b")
_MOST_CALLS, _MOST_SITES_COMPARED, _MOST_SCORINGS = 2000, 20, 4


@on_call(When.AFTER, (*_DROPOUTS, _ATTENTION, "batch_norm"), codes=WRONG_MODE)
def note_mode(step: Step, call: Call) -> None:
    uses, statistics = step.state(ModeUses), None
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
    uses.calls.append(ModeUse(call.site, result, is_active, bool(layer and layer.training), statistics, switches))


@on_call(When.AFTER, ("eq",), codes=WRONG_MODE)
def note_comparison(step: Step, call: Call) -> None:
    comparisons = step.state(ModeUses).comparisons
    if step.info.is_stage_guessed and len(call.sources) == 2 and len(comparisons) < _MOST_CALLS:
        comparisons += call.made


@on_call(When.AFTER, _PREDICTIONS, codes=WRONG_MODE)
def note_prediction(step: Step, call: Call) -> None:
    predictions = step.state(ModeUses).predictions
    if step.info.is_stage_guessed and call.site.layer is None and not predictions:
        predictions += [(call.site, scores) for scores in call.sources[:1] if scores.from_model]


@on_step(When.END, codes=WRONG_MODE, is_fallback=True)
def flag_evaluation_in_train_mode(step: Step) -> Iterator[Finding]:
    uses = step.state(ModeUses)
    active = [use for use in uses.calls if use.is_active]
    if not active or not _is_evaluation(step, uses) or not step.origins.is_complete:
        return
    # A pass with no gradient may as well be a teacher's, or refresh the statistics.
    if step.info.is_stage_guessed and not (active := _active_behind(uses, _scores(step, uses))):
        for site, scores in uses.predictions[:1]:
            yield from _mention(step, uses, _active_behind(uses, [scores]), site, "predictions")
        return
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


@on_call(When.AFTER, ("eq", *LOSSES), codes=WRONG_MODE)
def note_scores_in_train_mode(step: Step, call: Call) -> None:
    """Word the remark now: a pass that ends the training is closed only once its model has been freed."""
    uses = step.state(ModeUses)
    is_per_row = call.get("reduction") == "none"  # as where rows are chosen by their loss
    if not step.info.is_stage_guessed or uses.training is None or uses.scorings >= _MOST_SCORINGS or is_per_row:
        return
    uses.scorings += 1
    if step.origins.is_complete and not any(origin.grad for origin in ancestry(call.made) if origin.parents):
        uses.remarks += _mention(step, uses, _active_behind(uses, [*call.made]), call.site, "scores")


@on_side_pass(codes=WRONG_MODE)
def mention_scores_in_train_mode(step: Step) -> Iterator[Finding]:
    yield from step.state(ModeUses).remarks[:1]


def _scores(step: Step, uses: ModeUses) -> list[Origin]:
    return [*uses.comparisons, *(loss.result for loss in step.record.losses)]


def _active_behind(uses: ModeUses, results: list[Origin]) -> list[ModeUse]:
    behind = set(ancestry(results))
    return [use for use in uses.calls if use.is_active and use.result in behind]


def _mention(step: Step, uses: ModeUses, active: list[ModeUse], site: Site, results: str) -> Iterator[Finding]:
    """Mention train mode in a pass with no gradient, where nothing proves that the pass is the evaluation."""
    switched = [use for use in active if use.layer_was_training and use.site.layer in step.modules]
    dropouts = [use for use in switched if not use.statistics]
    shown = dropouts or (switched if step.has_trained else [])  # a pass before the training may set the statistics
    if not shown or not _is_whole_block(step, uses) or _needs_train_mode(step, uses) or _are_several_passes(shown):
        return
    names, effect = layer_names(step, shown), "are random" if dropouts else "depend on the batch"
    message = f"a pass with no gradient at {site} has {names} in train mode, so its {results} {effect}"
    advice = "if that is an evaluation, call `model.eval()` before it and `train()` after it"
    yield step.finding(WRONG_MODE, site, message, advice, severity="remark", cause="side pass")


def _is_evaluation(step: Step, uses: ModeUses) -> bool:
    if step.record.trained_losses:  # adaptation at test time
        return False
    if step.stage is None:
        return bool(step.modules) and not uses.training
    return step.stage in ("validation", "test")


def _is_whole_block(step: Step, uses: ModeUses) -> bool:
    """Whether a module with children is in train mode. Switching only dropout or norm layers is deliberate."""
    return any(id(module) in (uses.training or ()) and any(module.children()) for module in step.modules)


def _needs_train_mode(step: Step, uses: ModeUses) -> bool:
    """Whether a module in train mode branches on `self.training`, as a detector does to return its loss."""
    training = [module for module in step.modules if id(module) in (uses.training or ())]
    kinds = {type(module): module for module in training if not comes_from(type(module), "torch")}
    return any(map(source.computes_otherwise_in_training, kinds.values()))


def _are_several_passes(dropouts: list[ModeUse]) -> bool:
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


def _in_train_mode(step: Step, uses: list[ModeUse], fact: str) -> Finding:
    switch = next((call for call in reversed(step.state(ModeSwitches).calls) if call.to_training), None)
    if switch and not switch.site.by_framework:
        site, advice = switch.site, "remove this call of `train()`"
    else:
        site, advice = uses[0].site, "call `model.eval()` before evaluating, and `train()` only after it"
    message = fact.format(stage=step.stage or "evaluation")
    notes = [f"in train mode: {layer_names(step, uses)}"]
    return step.finding(WRONG_MODE, site, message, advice, notes, "warning", "evaluation")


def _dropout_that_ignores_eval(step: Step, use: ModeUse, known: set[int]) -> Finding | None:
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
