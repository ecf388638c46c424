"""Logits, probabilities and log-probabilities, each where another is expected."""

from collections.abc import Iterator

from torch import Tensor

from sanity_callbacks import values
from sanity_callbacks.observe.calls import Call
from sanity_callbacks.observe.origins import CASTS, COPIES, MOVES, SAME_VALUES, Origin, ancestry
from sanity_callbacks.observe.sites import Site
from sanity_callbacks.report import Finding, Severity
from sanity_callbacks.rules.finite import non_finite
from sanity_callbacks.rules.loss_arguments import is_swapped, swapped
from sanity_callbacks.rules.losses import BINARY_LOSSES, LOG_SOFTMAXES, SCORING_LAYERS, SIGMOIDS, SOFTMAXES, loss_of
from sanity_callbacks.rules.registry import IfTrained, Rule, When, on_call, on_step, register
from sanity_callbacks.rules.step import Step

WRONG_ACTIVATION = register(
    Rule(
        "wrong-activation",
        "The loss gets probabilities where it expects logits, or the reverse.",
        "Cross-entropy applies the softmax itself, so a second one flattens the gradients: a warning, since the run "
        "still learns something. skorch's default criterion takes the log of the module's output, so logits or "
        "log-probabilities give NaN. The rule goes by which call made the tensor, or by values that break the loss.",
        (
            "all elements of input should be between 0 and 1",
            "Assertion `input_val >= zero && input_val <= one` failed",
            "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast",
        ),
        failing="F.cross_entropy(model(x).softmax(1), y)",
        fixed="F.cross_entropy(model(x), y)",
        quiet_for="`log_softmax` into cross-entropy, focal losses, and logits that happen to lie between 0 and 1.",
    )
)

LOGITS, PROBABILITIES, LOG_PROBABILITIES = "logits", "probabilities", "log-probabilities"
_TAKES_LOGITS = (
    "cross_entropy",
    "binary_cross_entropy_with_logits",
    "multilabel_soft_margin_loss",
    "soft_margin_loss",
)
_WITH_LOGITS = "use `nn.BCEWithLogitsLoss` on the raw scores, with no sigmoid before it"
_KEEPS_KIND = SAME_VALUES | {"getitem", "dropout", "interpolate", "clamp", "clip", "mean"}
_ASKEW = "softmaxes that are not over the classes"


def _kind(origin: Origin) -> tuple[str | None, Origin]:
    """What a tensor holds, going by the call that made it, and that call."""
    maker = origin.maker(_KEEPS_KIND)
    while maker.op.name == "add" and len(maker.parents) == 1:  # an epsilon
        maker = maker.parents[0].maker(_KEEPS_KIND)
    name = maker.op.name
    if name in ("cat", "stack") and len({(found := _kind(part))[0] for part in maker.parents}) == 1:
        return found
    if name in SOFTMAXES | SIGMOIDS:
        return PROBABILITIES, maker
    return LOG_PROBABILITIES if name in LOG_SOFTMAXES else LOGITS if name in SCORING_LAYERS else None, maker


def _finding(
    step: Step, site: Site, label: str, wanted: str, origin: Origin, advice: str, severity: Severity, note: str = ""
) -> Finding:
    kind, maker = _kind(origin)
    layer = maker.site.layer
    return step.finding(
        WRONG_ACTIVATION,
        site,
        f"{label} expects {wanted}, but got {kind or 'values that cannot be such'}",
        advice,
        [f"they come from {step.made_by(maker)}" if maker.parents else None, note],
        severity,
        cause=id(layer) if type(layer).__module__.startswith("torch.") else str(maker.site),
    )


def _unless_only_logged(step: Step, finding: Finding) -> Finding | IfTrained:
    return IfTrained(finding) if step.scene.stage == "train" else finding


@on_call(When.AFTER, (*_TAKES_LOGITS, "nll_loss", "binary_cross_entropy"))
def flag_second_squashing(step: Step, call: Call) -> Iterator[Finding | IfTrained]:
    loss = loss_of(step, call)
    if loss is None or not loss.predicted.from_model:
        return
    label, scores = loss.label, loss.predicted
    if loss.name not in _TAKES_LOGITS:  # then the squashing before it is the one that expects logits
        kind, squashing = _kind(scores)
        if kind in (None, LOGITS):
            return
        label, scores = f"`{squashing.op.label}`", squashing.parents[0]
    kind, maker = _kind(scores)
    is_squashed = kind is PROBABILITIES or (kind is LOG_PROBABILITIES and loss.name in BINARY_LOSSES)
    # A model may squash in eval mode alone, on purpose. If it does so always, the training step will show that.
    is_left_to_training = step.is_validation_of_a_fit and maker.site.layer is not None
    if is_squashed and not is_left_to_training:
        advice = f"pass the scores from before the `{maker.op.label}`: {label} applies its own"
        yield _unless_only_logged(step, _finding(step, call.site, label, LOGITS, scores, advice, "warning"))


@on_call(When.AFTER, SOFTMAXES | LOG_SOFTMAXES)
def remember_askew_softmax(step: Step, call: Call) -> Iterator[Finding]:
    given, dim = call.get("input"), call.get("dim", call.get("argument 2"))
    if (
        isinstance(given, Tensor)
        and given.ndim == 2
        and isinstance(dim, int)
        and _kind(step.origins.of(given))[0] is LOGITS
    ):
        head = step.origins.of(given).maker(MOVES | CASTS | COPIES | {"dropout"})
        if head.op.name == "linear" and (dim % 2 == 0) != (given.shape[1] == 1):
            step.memory.setdefault(_ASKEW, set()).add(step.origins.of(call.result))
    yield from ()


@on_call(When.AFTER, ("nll_loss", "binary_cross_entropy"))
def flag_askew_softmax(step: Step, call: Call) -> Iterator[Finding | IfTrained]:
    """Over the rows of the batch, or over a single score, which always gives 1."""
    loss = loss_of(step, call) if _ASKEW in step.memory else None
    softmax = loss and loss.predicted.maker(MOVES | CASTS | {"log", "add", "squeeze", "getitem"})
    if loss and softmax and softmax in step.memory[_ASKEW] and step.origins.field_of(loss.wanted):
        is_lone = softmax.shape[1] == 1
        fault = "over 1 score, which always gives 1" if is_lone else "over the rows of the batch, not over the classes"
        advice = "use `sigmoid` for a single score" if is_lone else "pass `dim=1`"
        message = f"{step.made_by(softmax)} normalises {fault}"
        yield _unless_only_logged(
            step, step.finding(WRONG_ACTIVATION, call.site, message, advice, (), "warning", message)
        )


@on_call(When.AFTER, ("nll_loss", "ctc_loss", "kl_div"))
def flag_missing_log(step: Step, call: Call) -> Iterator[Finding | IfTrained]:
    loss = loss_of(step, call)
    if loss is None or is_swapped(loss):
        return
    kind, maker = _kind(loss.predicted)
    # `nll_loss` also serves to pick one score from each row: under "none", or beside a `logsumexp`.
    only_picks = loss.name == "nll_loss" and (loss.reduction == "none" or kind is LOGITS)
    if kind in (LOGITS, PROBABILITIES) and not only_picks:
        yield _unless_only_logged(step, _missing_log(step, call.site, loss.label, loss.predicted))
    elif maker.op.name == "log":
        yield from _log_of_negatives(step, call, maker)
    if loss.name == "kl_div":
        given, _ = _kind(loss.wanted)
        wanted = LOG_PROBABILITIES if call.get("log_target") else PROBABILITIES
        if given not in (None, wanted):
            advice = f"make the target with `{'log_softmax' if call.get('log_target') else 'softmax'}`"
            yield _finding(step, call.site, f"the target of {loss.label}", wanted, loss.wanted, advice, "error")


@on_step(When.LOSS)
def flag_logits_into_nll(step: Step) -> Iterator[Finding]:
    for loss in step.losses:
        if loss.name == "nll_loss" and loss.reduction != "none" and _kind(loss.prediction)[0] is LOGITS:
            assert step.objective is not None
            earlier = list(ancestry([step.objective.origin]))
            if loss.result in earlier and not any(
                origin.op.name in ("logsumexp", "exp", "softplus") for origin in earlier
            ):
                yield _missing_log(step, loss.site, "`F.nll_loss`", loss.prediction)


def _missing_log(step: Step, site: Site, label: str, prediction: Origin) -> Finding:
    kind, maker = _kind(prediction)
    advice = "apply `log_softmax` first" if kind is LOGITS else f"use `log_softmax` in place of `{maker.op.label}`"
    return _finding(step, site, label, LOG_PROBABILITIES, prediction, advice, "warning")


def _log_of_negatives(step: Step, call: Call, log: Origin) -> Iterator[Finding]:
    logged = log.parents[0]
    if logged.op.name == "add" and len(logged.parents) == 1:  # an epsilon
        logged = logged.parents[0]
    kind, maker = _kind(logged)
    tensor = logged.tensor()
    if log.site.by_framework and maker.op.name in (*SIGMOIDS, "relu"):  # every score can then rise without harm
        advice = f"end the module with `nn.Softmax(dim=-1)` in place of the `{maker.op.label}`"
        message = "skorch's default criterion expects probabilities that sum to 1, but got independent scores"
        notes = [f"they come from {step.made_by(maker)}"]
        yield step.finding(WRONG_ACTIVATION, call.site, message, advice, notes, "warning")
        return
    if kind is PROBABILITIES or (tensor is None and kind is None):
        return
    span = values.span(tensor) if tensor is not None else None
    if span and not span.low < 0:
        return
    if log.site.by_framework:
        label = "skorch's default criterion"
        advice = "pass `criterion=nn.CrossEntropyLoss` to the net, or end the module with `nn.Softmax(dim=-1)`"
        note = "`NeuralNetClassifier` takes the log of the module's output before `NLLLoss`, which gives NaN here"
    else:
        label, advice = f"the `log` at {log.site}", "use `log_softmax` on the logits, in place of the `log`"
        note = "the log of a negative number is NaN"
    yield _finding(step, call.site, label, PROBABILITIES, logged, advice, "error", note)


@on_call(When.GUARD, ("binary_cross_entropy", "bernoulli", "multinomial"))
def check_probabilities(step: Step, call: Call) -> Iterator[Finding]:
    given, loss = call.get("input"), loss_of(step, call)
    if not isinstance(given, Tensor) or not given.is_floating_point() or call.op.in_place:
        return
    if call.name == "bernoulli" and (len(call.args) > 1 or "p" in call.kwargs):  # the tensor lends only its shape
        return
    if loss and is_swapped(loss):
        yield from [swapped(step, loss)] if not call.error else []
        return
    span, origin, label = values.span(given), step.origins.of(given), f"`{call.op.label}`"
    if span.has_nan:
        yield non_finite(step, origin, call.site, f"the input of {label} holds NaN", "error")
    elif span.low < 0 or (span.high > 1 and call.name != "multinomial"):
        advice = _WITH_LOGITS if loss else "turn the scores into probabilities with `sigmoid` or `softmax` first"
        yield _finding(step, call.site, label, PROBABILITIES, origin, advice, "error", f"they span {span}")


@on_call(When.FAILED, ("binary_cross_entropy",))
def explain_autocast_refusal(step: Step, call: Call) -> Iterator[Finding]:
    if call.error_mentions("unsafe to autocast"):
        message = "`F.binary_cross_entropy` cannot run under autocast, which needs the logits"
        yield step.finding(WRONG_ACTIVATION, call.site, message, _WITH_LOGITS)
