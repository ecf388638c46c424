"""Class indices that the head has no output for, or that mean other classes in validation."""

from collections.abc import Iterator

import torch
from torch import Tensor

from sanity_callbacks.contract.requirements import DECLARED, Breach, Need
from sanity_callbacks.contract.view import on_breach
from sanity_callbacks.observe.ops import FORWARD
from sanity_callbacks.ops import values
from sanity_callbacks.ops.losses import CLASS_LOSSES, Loss
from sanity_callbacks.plugin import Call, Finding, Step, When, on_call, register
from sanity_callbacks.render import counted
from sanity_callbacks.rules.common.label_advice import Limits, range_advice
from sanity_callbacks.rules.common.wording import consequence, out_of_range, target_name

LABEL_RANGE = register(
    "label-range",
    "A class index is outside [0, classes) and is not the `ignore_index`.",
    "Labels count from 1, a padding value is not ignored, or the head is too small. It is found in torch's losses, "
    "in `one_hot`, in a hand-written loss's gather, scatter or indexing, and in the dataset's stored labels. It is "
    "a warning when every label is ignored, so that the mean is NaN.",
    (
        "CUDA error: device-side assert triggered",
        "Assertion `t >= 0 && t < n_classes` failed",
        "Assertion `cur_target >= 0 && cur_target < n_classes' failed",
        "IndexError: Target 10 is out of bounds.",
        "Class values must be smaller than num_classes.",
    ),
    setup="y = y + 1",
    failing="F.cross_entropy(model(x), y)",
    fixed="F.cross_entropy(model(x), y - 1)",
    quiet_for="Labels that the step shifts or filters first; all labels ignored under `sum` or `none`.",
)
LABEL_MISMATCH = register(
    "label-mismatch",
    "Training and validation do not number the same classes in the same way.",
    "Sorted rows were split without shuffling, so that the two share no class; or each split numbered its own "
    "folders or names, and one lacks a class. The validation loss and metrics then mean nothing. It is a warning, "
    "and is found in the stored labels, in `class_to_idx` and in the names of a `ClassLabel` column.",
    ("The validation accuracy stays near 0 while the training loss falls.",),
    setup="net = NeuralNetClassifier(model, criterion=nn.CrossEntropyLoss, callbacks=[SanityCallback()])\n"
    "net.set_params(train_split=lambda rows, y: [torch.utils.data.Subset(rows, part) for part in parts])\n"
    "parts = range(30), range(30, 40)",
    failing="net.fit(x, y.sort().values)",
    fixed="net.fit(x, y)",
    quiet_for="Validation without a class loss, as in retrieval; a class that one split lacks; sorted rows; labels "
    "that are renumbered as they are loaded.",
)


def _check(step: Step, loss: Loss, labels: Tensor, low: int = 0) -> Iterator[Finding]:
    if loss.classes and (found := values.outliers(labels, low, loss.classes, loss.ignore_index)):
        has_ignored = loss.ignore_index is not None and not values.holds(labels.long() != loss.ignore_index)
        limits = Limits(loss.classes, loss.ignore_index, loss.scores, loss.ignore_index is not None)
        limits = limits._replace(has_ignored_labels=has_ignored)
        yield out_of_range(step, loss.call.site, target_name(step, loss), found, limits)


@on_call(When.GUARD, CLASS_LOSSES, codes=(LABEL_RANGE, "num-classes"))
def check_class_indices(step: Step, call: Call) -> Iterator[Finding]:
    loss = step.loss(call)
    if loss is None or not loss.has_index_shape or not loss.prediction.is_floating_point() or loss.is_reversed:
        return
    if loss.target.dtype in loss.index_dtypes or (call.error and values.is_whole(loss.target)):
        yield from _check(step, loss, loss.target)


@on_call(When.GUARD, ("multilabel_margin_loss",), codes=(LABEL_RANGE, "num-classes"))
def check_label_lists(step: Step, call: Call) -> Iterator[Finding]:
    loss = step.loss(call)
    if loss and loss.has_scores_shape and loss.target.dtype is torch.int64:
        labels = loss.target
        if not call.error:  # an accelerator's kernel ends a row at any negative label
            labels = labels.masked_fill((labels < 0).cumsum(-1) > 0, -1)
        yield from _check(step, loss, labels, low=-1)


@on_call(When.BEFORE, ("ctc_loss",), codes=(LABEL_RANGE, "num-classes"))
def check_transcripts(step: Step, call: Call) -> Iterator[Finding]:
    """Check CTC's labels on every device, because it reads past its scores without an error."""
    loss = step.loss(call)
    if loss is None or not values.is_integer(loss.target) or len(loss.shape) not in (2, 3):
        return
    lengths = torch.as_tensor(call.get("target_lengths", 0), device=loss.target.device).reshape(-1, 1)
    if loss.target.ndim == 1:
        lengths = lengths.sum()
    elif loss.target.ndim != 2 or len(lengths) != len(loss.target):
        return
    is_padded = torch.arange(loss.target.shape[-1], device=loss.target.device) >= lengths
    yield from _check(step, loss, loss.target.long().masked_fill(is_padded, (loss.classes or 1) - 1))


@on_call(
    When.FAILED, ("torch.distributions.categorical.Categorical.log_prob", FORWARD), codes=(LABEL_RANGE, "num-classes")
)
def explain_checks_made_in_python(step: Step, call: Call) -> Iterator[Finding]:
    """Explain labels that `Categorical.log_prob` or the adaptive softmax rejects before any torch call."""
    owner, labels = call.get("self", call.site.layer), call.get("value", call.get("argument 2"))
    if isinstance(owner, torch.distributions.Categorical):
        classes: int | None = owner.param_shape[-1]
    else:
        classes = owner.n_classes if isinstance(owner, torch.nn.AdaptiveLogSoftmaxWithLoss) else None
    if classes and isinstance(labels, Tensor) and (found := values.outliers(labels, 0, classes)):
        name = step.describe(labels, "the target")
        yield out_of_range(step, call.site, name, found, Limits(classes))


@on_breach(Need.CLASSES, codes=LABEL_RANGE)
def name_bad_labels(step: Step, breach: Breach) -> Iterator[Finding]:
    needed, bad = breach.requirement, [int(value) for value in breach.values]
    limits = Limits(
        needed.size, needed.allowed.ignore, needed.table, needed.takes_ignore_index, greatest=breach.greatest
    )
    scored = f"the model scores {counted(needed.size, 'class', 'classes')}"
    limit = f"`num_classes` is {step.settings.num_classes}" if needed.label == DECLARED else scored
    yield step.finding(
        LABEL_RANGE,
        needed.site,
        f"{breach.subject} contains {values.named(bad, 'class', 'classes')}, but {limit}",
        range_advice(step, needed.site, bad, breach.least, breach.total, limits),
        [f"valid classes are 0 to {needed.size - 1}; {consequence(breach)}", *breach.evidence],
        cause=(breach.store, bad, needed.size),
    )


@on_breach(Need.SAME_CLASSES, codes=LABEL_MISMATCH)
def name_other_classes(step: Step, breach: Breach) -> Iterator[Finding]:
    if breach.values:
        message = f"{breach.subject} numbers its classes differently from the training data"
        advice = "number the classes once, and give both splits that map"
    else:
        message = f"{breach.subject} shares no class with the training data"
        advice = "if the rows are sorted by class, shuffle or stratify them before the split"
    yield step.finding(LABEL_MISMATCH, breach.requirement.site, message, advice, breach.evidence, "warning", message)
