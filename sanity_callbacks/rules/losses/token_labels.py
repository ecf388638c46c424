"""Labels of a language model that are all in range, and teach it the wrong thing."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from sanity_callbacks.introspect.containers import attributes
from sanity_callbacks.observe.origins import SAME_VALUES, Field, Origin, ancestry
from sanity_callbacks.ops.losses import CROSS_ENTROPIES, Loss
from sanity_callbacks.ops.tokens import Rows, Tokens, read_tokens
from sanity_callbacks.plugin import Call, Finding, Step, When, on_call, on_step, register
from sanity_callbacks.step.findings import IfTrained

_SETUP = """\
model = nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 9))
text = torch.randint(1, 9, (8, 7))
"""
PADDING_IN_LOSS = register(
    "padding-in-loss",
    "The loss counts positions that are padding.",
    "The labels are a plain copy of the padded ids, or were padded with a class. The model then spends its "
    "training on predicting the padding, and the loss looks better than it is.",
    ("The loss falls fast, and generated text ends in padding.",),
    setup=f"{_SETUP}mask = (torch.arange(7) < 4).expand(8, 7)\nx, y = text * mask, mask",
    failing="F.cross_entropy(model(x * y)[:, :-1].mT, x[:, 1:]).backward()",
    fixed="F.cross_entropy(model(x * y)[:, :-1].mT, x.masked_fill(~y, -100)[:, 1:]).backward()",
    quiet_for="One end token that is kept in each row, a loss that is masked afterwards, and an encoder's mask "
    "beside a decoder's labels.",
)
SHIFTED_LABELS = register(
    "shifted-labels",
    "The labels are moved on by one position twice.",
    "The dataset gives each position its next token as the label, and the model or the loss shifts them again, as "
    "the causal models of transformers do. The model learns to predict the token after next.",
    ("The loss stays high, and generated text skips words.",),
    setup=f"{_SETUP}x, y = text[:, :-1], text[:, 1:]",
    failing="F.cross_entropy(model(x)[:, :-1].mT, y[:, 1:]).backward()",
    fixed="F.cross_entropy(model(x).mT, y).backward()",
    quiet_for="A model that does not shift, and heads that predict several tokens ahead.",
)

_PER_TOKEN = CROSS_ENTROPIES | {"nll_loss"}
_MOST_LOSSES_READ, _MOST_COLUMNS, _LEAST_LABELS = 4, 8, 8
_KEEPS_POSITIONS = SAME_VALUES | {"getitem", "log_softmax", "mul", "div"}


@dataclass
class _Tokens:
    """What the step's per-token losses have shown."""

    reads: int = 0
    made_masks: dict[Origin, tuple[Field, int]] = field(default_factory=dict)  # as `ids != 0`: the ids and that number
    findings: dict[Origin, Finding] = field(default_factory=dict)  # by the loss's result


@on_call(When.AFTER, ("eq", "ne"), codes=PADDING_IN_LOSS)
def note_made_mask(step: Step, call: Call) -> None:
    masks, value = step.state(_Tokens).made_masks, call.argument("other", 1)
    if type(value) is int and call.made and len(call.made[0].shape) == 2 and len(masks) < _MOST_COLUMNS:
        ids = step.origins.field_behind(call.sources[0])
        masks |= {call.made[0]: (ids, value)} if ids and call.site.library_frame is None else {}


@on_call(When.AFTER, _PER_TOKEN, codes=(PADDING_IN_LOSS, SHIFTED_LABELS))
def read_token_labels(step: Step, call: Call) -> Iterator[IfTrained]:
    state, loss = step.state(_Tokens), step.loss(call)
    if loss is None or loss.takes_probabilities or not step.may_train or state.reads >= _MOST_LOSSES_READ:
        return
    inputs = [one for one in step.origins.fields if one.origin.fields & loss.predicted.fields]
    if not inputs or (labels := step.origins.field_behind(loss.wanted)) is None:
        return
    # A model may use its mask in ways that leave no trace, so any tensor of the labels' shape may be it.
    alike = [one for one in step.origins.fields if one.origin.shape == labels.origin.shape][:_MOST_COLUMNS]
    is_shifted_here_twice = _shifts_by_one(loss.wanted) == 2
    if not (is_shifted_here_twice or state.made_masks or len(alike) > 1):
        return
    if (tokens := read_tokens(loss.target, loss.ignore_index, step.origins, labels, alike)) is None:
        return
    state.reads += 1
    offset = next((at for at in (0, 1, 2) if tokens.agreement(tokens.columns[labels], at) == 1), None)
    if offset is None:  # another layout, such as time first
        return
    integers = (one for one in inputs if one in tokens.columns and not one.origin.dtype.is_floating_point)
    texts = [one for one in integers if tokens.columns[one].max() > 1]
    for ids in texts if offset == 1 or is_shifted_here_twice else ():
        if (labels is ids or labels not in inputs) and _is_shifted_twice(tokens, ids, loss):
            state.findings[step.origins.of(call.result)] = _shifted(step, loss, labels, ids)
    for ids in () if _may_leave_padding_out(loss) else texts:
        for name, marked in _paddings(step, loss, tokens, ids):
            padded = tokens.part(marked, offset)
            if _counts_padding(tokens, ids, padded, is_only_text=texts == [ids] and labels not in inputs):
                yield IfTrained(_padded(step, loss, tokens, labels, name, padded))
                return


def _paddings(step: Step, loss: Loss, tokens: Tokens, ids: Field) -> list[tuple[str, Rows]]:
    """The masks of the batch and of the step that mark the padding of these ids: their names, and what they mark."""
    has_a_decoder, made_masks = _has_a_decoder(step), step.state(_Tokens).made_masks
    masks = (one for one in tokens.columns if one is not ids and ("decoder" in one.name or not has_a_decoder))
    marks = [(f"`{mask.name}`", marked) for mask in masks for marked in tokens.marked_by(mask)]
    behind = set(ancestry([loss.predicted])) if made_masks and not has_a_decoder else set()
    for made, (source, value) in made_masks.items():
        if made in behind and source is ids:
            marks.append((f"the mask made at {made.site}", tokens.columns[ids] == value))
    return [(name, marked) for name, marked in marks if tokens.is_padding(ids, marked)]


def _may_leave_padding_out(loss: Loss) -> bool:
    """Whether the loss may be masked or weighted afterwards, or its scores have been masked."""
    made = loss.predicted.maker(SAME_VALUES | {"getitem", "log_softmax"})
    is_masked = made.op.name in ("mul", "masked_fill", "where") and any(
        parent.fields and not parent.from_model for parent in made.parents
    )
    return loss.reduction == "none" or loss.call.get("weight") is not None or is_masked


def _start_of(origin: Origin) -> int:
    """How many first entries a slice leaves out."""
    parts = origin.index if isinstance(origin.index, tuple) else (origin.index,)
    return sum(part.start or 0 for part in parts if isinstance(part, slice))


def _shifts_by_one(labels: Origin) -> int:
    return sum(_start_of(origin) == 1 for origin in labels.lineage(SAME_VALUES | {"getitem", "pad"}))


def _is_shifted_twice(tokens: Tokens, ids: Field, loss: Loss) -> bool:
    """Whether every label is the token after next, in text where that differs from the next one."""
    column = tokens.columns[ids]
    is_telling = tokens.counted.sum() >= _LEAST_LABELS and not any(tokens.agreement(column, at) == 1 for at in (0, 1))
    return bool(is_telling) and tokens.agreement(column, 2) == 1 and not _drops_first_scores(loss.predicted, ids)


def _drops_first_scores(scores: Origin, ids: Field) -> bool:
    """Whether the scores or the ids may have been moved along with the labels. Only `[:-1]` leaves them in place."""
    sequences = (one for one in ancestry([scores]) if one.op.is_slice and one.fields & ids.origin.fields)
    on_the_way_in = (one for one in sequences if len(one.shape) < 4 and one.shape[1:2] != one.parents[0].shape[1:2])
    moves = (*scores.lineage(_KEEPS_POSITIONS | {"linear"}), *on_the_way_in)
    return any(origin.op.name in ("narrow", "roll") or _start_of(origin) for origin in moves)


def _has_a_decoder(step: Step) -> bool:
    return any(attributes(vars(module).get("config")).get("is_encoder_decoder") for module in step.modules)


def _counts_padding(tokens: Tokens, ids: Field, padded: Rows, is_only_text: bool) -> bool:
    """Whether a row has several padded positions with a label, and the labels belong to the mask's own tokens."""
    width = padded.shape[1]
    counted = tokens.counted[:, :width] & padded
    if counted.sum(1).max() < 2 or counted.sum() == tokens.counted.sum():  # as where the mask marks what to predict
        return False
    target = tokens.target[:, :width]
    others = counted & (target != np.median(target[counted]))
    if others.sum(1).max() > 1 or len(np.unique(target[others])) > 1:  # more than an end token
        return False
    text = np.pad(~padded, ((0, 0), (0, tokens.target.shape[1] - width)))
    return is_only_text or any(tokens.agreement(tokens.columns[ids], offset, text) > 0.5 for offset in (0, 1, 2))


def _padded(step: Step, loss: Loss, tokens: Tokens, labels: Field, mask: str, padded: Rows) -> Finding:
    counted = tokens.counted[:, : padded.shape[1]] & padded
    label = int(np.median(tokens.target[:, : padded.shape[1]][counted]))
    ignored = -100 if loss.ignore_index is None else loss.ignore_index
    return step.finding(
        PADDING_IN_LOSS,
        loss.call.site,
        f"the loss counts positions of `{labels.name}` that {mask} marks as padding",
        f"set the labels to {ignored} at the padded positions",
        [f"{counted.sum():,} of {tokens.counted.sum():,} counted labels are padding; they are {label}, not {ignored}"],
        "warning",
        labels.name,
    )


def _shifted(step: Step, loss: Loss, labels: Field, ids: Field) -> Finding:
    edit = "give the labels unshifted, as a copy of the ids"
    given = "the labels are" if labels is ids else f"`{labels.name}` is"
    return step.finding(
        SHIFTED_LABELS,
        loss.call.site,
        f"{given} `{ids.name}` moved on by one position, and for the loss they are moved on again",
        edit if loss.call.site.is_in_a_library else f"shift in one place only: {edit}, or do not shift them here",
        ["each position is trained to predict the token after next"],
        "warning",
        labels.name,
    )


@on_step(When.END, codes=SHIFTED_LABELS, is_fallback=True)
def flag_shifted_labels(step: Step) -> Iterator[Finding]:
    """Flag the step's only trained loss with its classes. Where there are several, some look further on purpose."""
    findings = step.state(_Tokens).findings
    losses = [loss for loss in step.record.backpropagated_losses() if loss.classes] if findings else []
    for loss in losses:
        if loss.result in findings and sum(other.classes == loss.classes for other in losses) == 1:
            yield findings[loss.result]
