"""Logits, probabilities and log-probabilities, each where another is expected."""

import math
from collections.abc import Iterator

from torch import Tensor

from sanity_callbacks.authors import comes_from
from sanity_callbacks.introspect.sites import Site
from sanity_callbacks.observe.origins import CASTS, COPIES, MOVES, SAME_VALUES, Origin, ancestry
from sanity_callbacks.ops import values
from sanity_callbacks.ops.heads import LOG_SOFTMAXES, SCORING_LAYERS, SIGMOIDS, SOFTMAXES
from sanity_callbacks.ops.losses import BINARY_LOSSES
from sanity_callbacks.plugin import Call, Finding, Step, When, on_call, on_step, register
from sanity_callbacks.report import Severity
from sanity_callbacks.rules.common.tracing import non_finite
from sanity_callbacks.step.findings import IfTrained

WRONG_ACTIVATION = register(
    "wrong-activation",
    "The loss gets probabilities where it expects logits, or the reverse.",
    "Cross-entropy applies the softmax itself, so a second one flattens the gradients: a warning, since the run "
    "still learns something. skorch's default criterion takes the log of the module's output, so logits or "
    "log-probabilities give NaN. The code also covers a softmax over the rows of the batch (`dim=0`) or over a "
    "single score, which always gives 1. The rule goes by which call made the tensor, or by values that break "
    "the loss.",
    (
        "all elements of input should be between 0 and 1",
        "Assertion `input_val >= zero && input_val <= one` failed",
        "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast",
    ),
    failing="F.cross_entropy(model(x).softmax(1), y)",
    fixed="F.cross_entropy(model(x), y)",
    quiet_for="`log_softmax` into cross-entropy, focal losses, and logits that happen to lie between 0 and 1.",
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
_JOINS = ("cat", "stack")
_KINDS = {
    **dict.fromkeys(SOFTMAXES | SIGMOIDS, PROBABILITIES),
    **dict.fromkeys(LOG_SOFTMAXES, LOG_PROBABILITIES),
    **dict.fromkeys(SCORING_LAYERS, LOGITS),
}


class _MisplacedSoftmaxes(set[Origin]):
    """The step's softmaxes that do not normalise over the classes."""


def _kind(origin: Origin) -> tuple[str | None, Origin]:
    """The kind of scores in a tensor, and the call that made them. Concatenated parts must agree on the kind."""
    pending, seen = [origin], {origin}
    makers: dict[str | None, Origin] = {}
    while pending and len(makers) < 2:
        part = pending.pop()
        name = part.op.name
        is_epsilon = name == "add" and len(part.parents) == 1
        if part.parents and (name in _KEEPS_KIND or is_epsilon or name in _JOINS):
            sources = [
                parent for parent in (part.parents if name in _JOINS else part.parents[:1]) if parent not in seen
            ]
            seen.update(sources)
            pending += sources
        else:
            makers.setdefault(_KINDS.get(name), part)
    return next(iter(makers.items())) if len(makers) == 1 else (None, origin.maker(_KEEPS_KIND))


def _finding(
    step: Step, site: Site, label: str, wanted: str, origin: Origin, advice: str, severity: Severity, note: str = ""
) -> Finding:
    kind, maker = _kind(origin)
    layer = maker.site.layer
    return step.finding(
        WRONG_ACTIVATION,
        site,
        f"{label} expects {wanted}, but got {kind or 'values outside that range'}",
        advice,
        [f"they come from {step.made_by(maker)}" if maker.parents else None, note],
        severity,
        cause=step.names.layer(layer)
        if step.names.holder(layer) and comes_from(type(layer), "torch")
        else str(maker.site),
    )


def _unless_only_logged(step: Step, finding: Finding) -> Finding | IfTrained:
    return IfTrained(finding) if step.stage == "train" else finding


@on_call(When.AFTER, (*_TAKES_LOGITS, "nll_loss", "binary_cross_entropy"), codes=WRONG_ACTIVATION)
def flag_second_activation(step: Step, call: Call) -> Iterator[Finding | IfTrained]:
    loss = step.loss(call)
    if loss is None or not loss.predicted.from_model:
        return
    label, scores = loss.label, loss.predicted
    if loss.name not in _TAKES_LOGITS:  # then it is the activation before the loss that expects logits
        kind, activation = _kind(scores)
        if kind in (None, LOGITS):
            return
        label, scores = f"`{activation.op.label}`", activation.parents[0]
    kind, maker = _kind(scores)
    is_activated = kind is PROBABILITIES or (kind is LOG_PROBABILITIES and loss.name in BINARY_LOSSES)
    # A model may apply its activation only in eval mode, on purpose. If it always does, the training step shows it.
    is_left_to_training = step.is_validation_of_a_fit and maker.site.layer is not None
    if is_activated and not is_left_to_training:
        advice = f"pass the scores from before the `{maker.op.label}`: {label} applies its own"
        yield _unless_only_logged(step, _finding(step, call.site, label, LOGITS, scores, advice, "warning"))


@on_call(When.AFTER, SOFTMAXES | LOG_SOFTMAXES, codes=WRONG_ACTIVATION)
def remember_misplaced_softmax(step: Step, call: Call) -> None:
    given, dim = call.get("input"), call.get("dim", call.get("argument 2"))
    if (
        isinstance(given, Tensor)
        and given.ndim == 2
        and isinstance(dim, int)
        and _kind(step.origins.of(given))[0] is LOGITS
    ):
        head = step.origins.of(given).maker(MOVES | CASTS | COPIES | {"dropout"})
        if head.op.name == "linear" and (dim % 2 == 0) != (given.shape[1] == 1):
            step.state(_MisplacedSoftmaxes).add(step.origins.of(call.result))


@on_call(When.AFTER, ("nll_loss", "binary_cross_entropy"), codes=WRONG_ACTIVATION)
def flag_misplaced_softmax(step: Step, call: Call) -> Iterator[Finding | IfTrained]:
    """Flag a softmax over the rows of the batch, or over a single score, which always gives 1."""
    loss = step.loss(call) if step.state(_MisplacedSoftmaxes) else None
    softmax = loss and loss.predicted.maker(MOVES | CASTS | {"log", "add", "squeeze", "getitem"})
    if loss and softmax and softmax in step.state(_MisplacedSoftmaxes) and step.origins.field_of(loss.wanted):
        is_lone = softmax.shape[1] == 1
        fault = "over 1 score, which always gives 1" if is_lone else "over the rows of the batch, not over the classes"
        advice = "use `sigmoid` for a single score" if is_lone else "pass `dim=1`"
        message = f"{step.made_by(softmax)} normalises {fault}"
        yield _unless_only_logged(
            step, step.finding(WRONG_ACTIVATION, call.site, message, advice, (), "warning", message)
        )


@on_call(When.AFTER, ("nll_loss", "ctc_loss", "kl_div"), codes=WRONG_ACTIVATION)
def flag_missing_log(step: Step, call: Call) -> Iterator[Finding | IfTrained]:
    loss = step.loss(call)
    if loss is None:
        return
    kind, maker = _kind(loss.predicted)
    # `nll_loss` also serves to pick one score from each row: under "none", or beside a `logsumexp`.
    only_picks = loss.name == "nll_loss" and (loss.reduction == "none" or kind is LOGITS)
    if kind in (LOGITS, PROBABILITIES) and not only_picks:
        yield _unless_only_logged(step, _missing_log(step, call.site, loss.label, loss.predicted))
    elif maker.op.name == "log":
        yield from _log_of_negatives(step, call, maker)


@on_call(When.AFTER, ("kl_div",), codes=WRONG_ACTIVATION, hides="target-range")
def flag_divergence_target(step: Step, call: Call) -> Iterator[Finding]:
    loss = step.loss(call)
    wanted = LOG_PROBABILITIES if call.get("log_target") else PROBABILITIES
    if loss and _kind(loss.wanted)[0] not in (None, wanted):
        advice = f"make the target with `{'log_softmax' if call.get('log_target') else 'softmax'}`"
        yield _finding(step, call.site, f"the target of {loss.label}", wanted, loss.wanted, advice, "error")


@on_step(When.LOSS, codes=WRONG_ACTIVATION)
def flag_logits_into_nll(step: Step) -> Iterator[Finding]:
    picks = [loss for loss in step.record.losses if loss.name == "nll_loss" and loss.reduction != "none"]
    picks = [loss for loss in picks if _kind(loss.prediction)[0] is LOGITS]
    if not picks or step.objective is None or not step.origins.is_complete:
        return
    earlier = set(ancestry([step.objective.origin]))
    if not any(origin.op.name in ("logsumexp", "exp", "softplus") for origin in earlier):
        for loss in picks:
            if loss.result in earlier:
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
    tensor, default = logged.tensor(), f"{step.adapter.name}'s default criterion"
    if log.site.by_framework and maker.op.name in (*SIGMOIDS, "relu"):  # every score can then rise without harm
        advice = f"end the module with `nn.Softmax(dim=-1)` in place of the `{maker.op.label}`"
        message = f"{default} expects probabilities that sum to 1, but got independent scores"
        notes = [f"they come from {step.made_by(maker)}"]
        yield step.finding(WRONG_ACTIVATION, call.site, message, advice, notes, "warning")
        return
    if kind is PROBABILITIES or (tensor is None and kind is None):
        return
    span = values.span(tensor) if tensor is not None else None
    if span and not span.low < 0:
        return
    if log.site.by_framework:
        label, advice = default, step.advice("give-probabilities", "end the module with `nn.Softmax(dim=-1)`")
        note = step.advice("log-is-taken", "it takes the log of the module's output, which gives NaN here")
    else:
        label, advice = f"the `log` at {log.site}", "use `log_softmax` on the logits, in place of the `log`"
        note = "the log of a negative number is NaN"
    yield _finding(step, call.site, label, PROBABILITIES, logged, advice, "error", note)


@on_call(When.GUARD, ("binary_cross_entropy", "bernoulli", "multinomial"), codes=(WRONG_ACTIVATION, "non-finite"))
def check_probabilities(step: Step, call: Call) -> Iterator[Finding]:
    given, loss = call.get("input"), step.loss(call)
    if call.name == "bernoulli" and (call.op.in_place or "p" in call.arguments):  # the input lends only its shape
        given = call.get("p")
    if not isinstance(given, Tensor) or not given.is_floating_point() or not given.numel():
        return
    span, origin, label = values.span(given), step.origins.of(given), f"`{call.op.label}`"
    if span.has_nan or (call.name == "multinomial" and span.high == math.inf):
        fact = f"the input of {label} holds {'NaN' if span.has_nan else 'inf'}"
        yield non_finite(step, origin, call.site, fact, "error")
    elif call.name == "multinomial" and span.low == 0 and values.span(given.amax(-1)).low == 0:
        advice = "leave each row a weight above 0: check the mask or the threshold before it"
        message = f"{label} got a row of weights that are all 0, and so has nothing to draw"
        yield step.finding(WRONG_ACTIVATION, call.site, message, advice)
    elif span.low < 0 or (span.high > 1 and call.name != "multinomial"):
        advice = _WITH_LOGITS if loss else "turn the scores into probabilities with `sigmoid` or `softmax` first"
        yield _finding(step, call.site, label, PROBABILITIES, origin, advice, "error", f"they span {span}")


@on_call(When.FAILED, ("binary_cross_entropy",), codes=WRONG_ACTIVATION)
def explain_autocast_refusal(step: Step, call: Call) -> Iterator[Finding]:
    if call.error_mentions("unsafe to autocast"):
        message = "`F.binary_cross_entropy` cannot run under autocast, which needs the logits"
        yield step.finding(WRONG_ACTIVATION, call.site, message, _WITH_LOGITS)
