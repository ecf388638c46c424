"""A batch with fewer rows than those that worked."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from sanity_callbacks.authors import comes_from
from sanity_callbacks.crash import history
from sanity_callbacks.crash.failures import LAYER, PYTHON, SHAPE_WORDS
from sanity_callbacks.crash.history import History
from sanity_callbacks.introspect import samplers, source
from sanity_callbacks.observe.calls import Call
from sanity_callbacks.observe.origins import Origin, ancestry
from sanity_callbacks.render import counted
from sanity_callbacks.report import Finding
from sanity_callbacks.rules.common.operands import failed_in, operands_of, shape_note, torch_says
from sanity_callbacks.rules.common.wording import DROP_LAST
from sanity_callbacks.step.registry import Rule, When, on_call, register
from sanity_callbacks.step.view import Step

LAST_BATCH = register(
    Rule(
        "last-batch",
        "A batch is smaller than the step can take.",
        "The rows do not divide by the batch size, and the short last batch meets batch norm, which cannot train on "
        "one row, a `view` or a first state that spells out the batch size, or a bare `squeeze()`. For batch norm it "
        "is foreseen from the dataset's length.",
        (
            "Expected more than 1 value per channel when training, got input size torch.Size([1, 16])",
            "shape '[32, -1]' is invalid for input of size 150",
            "Expected hidden size (1, 32, 64), got [1, 5, 64]",
        ),
        setup="model = nn.Sequential(model, nn.BatchNorm1d(4))\n"
        "net = NeuralNetClassifier(model, criterion=nn.CrossEntropyLoss, batch_size=31, callbacks=[SanityCallback()])",
        failing="net.fit(x, y)",
        fixed="net.set_params(iterator_train__drop_last=True).fit(x, y)",
        quiet_for="A step that tests the number of rows itself.",
    )
)

_FOLLOW_FROM_FEW_ROWS = ("input-shape", "target-shape", "index-range", "num-classes", "one-hot-target", "target-dtype")
_ONE_VALUE = "more than 1 value per channel"
_LOST_DIMENSION = ("values to unpack", "tuple index", "not iterable", "has no len", "unsized object")


class _Shortfall(NamedTuple):
    """The rows of this batch, and of a full one."""

    rows: int
    full: int
    is_only_change: bool


@on_call(When.FAILED, codes=LAST_BATCH, hides=_FOLLOW_FROM_FEW_ROWS)
def explain_short_batch(step: Step, call: Call) -> Iterator[Finding]:
    if not call.error_mentions(*SHAPE_WORDS, *_LOST_DIMENSION) or (short := _shortfall(step)) is None:
        return
    squeeze = _bare_squeeze(step, call) if short.rows == 1 else None
    if not (squeeze or _is_about_rows(call, short)):
        return
    layer = call.site.layer
    is_layers = call.name == LAYER or comes_from(type(layer), "torch.nn.modules")
    subject = step.layer(layer) if is_layers else "this line" if call.name == PYTHON else failed_in(step, call)
    problem, mend = f"{subject} works only on {short.full}", "take the size from the batch, as `x.size(0)`"
    if call.error_mentions(_ONE_VALUE):
        problem = f"{subject} needs at least 2 to train"
        mend = "" if step.may_train else "call `eval()` on the model before it is evaluated"
    elif squeeze:
        problem = f"{step.made_by(squeeze)} then drops the batch dimension too"
        mend = "name the dimension to drop, as in `squeeze(-1)`"
    elif call.error_mentions("hidden"):
        mend = "make the first state for `x.size(0)` rows, or pass None; cut a carried state to the batch"
    elif call.error_mentions("is invalid for input"):
        problem = f"{subject} asks for a shape that they do not fill"
        mend = "take the sizes from the batch, with `x.size(0)` or `-1`; if rows come in groups, complete the last one"
    if not (squeeze or call).site.is_editable and not call.error_mentions(_ONE_VALUE):
        mend = ""
    served = step.state(History).served()
    may_be_last = served is None or (not served.loader.drop_last and not _has_later_batches(served))
    drop = step.advice("drop-last", DROP_LAST) if step.may_train and may_be_last else ""
    notes = [_remainder(step, short), *(shape_note(step, operand) for operand in operands_of(step, call)[:1])]
    yield step.finding(
        LAST_BATCH,
        call.site,
        f"this batch has only {counted(short.rows, 'row')}, and {problem}",
        "; or ".join(filter(None, (mend, drop))),
        [*notes, None if call.error_mentions(_ONE_VALUE) else torch_says(call)],
    )


def _has_later_batches(served: history.Served) -> bool:
    return (samplers.batches_in_a_pass(served.loader) or 0) > served.number + 1


def _shortfall(step: Step) -> _Shortfall | None:
    first, now = step.state(History).first_batch, history.layouts_of(step.info.batch)
    pairs = [(first[name].shape, now[name].shape) for name in now if name in first and first[name].shape]
    changed = [(was, shape) for was, shape in pairs if was != shape]
    is_only_change = bool(changed) and all(shape and was[1:] == shape[1:] for was, shape in changed)
    served = step.state(History).served()
    if served and served.loader.batch_size and (step.state(History).is_of_this_loader or not is_only_change):
        rows, full = len(served.rows), served.loader.batch_size
    elif pairs and all(shape and 0 < shape[0] < was[0] for was, shape in pairs):
        full, rows = min((was[0], shape[0]) for was, shape in pairs)
    else:
        return None
    return _Shortfall(rows, full, is_only_change and step.state(History).is_of_this_loader) if rows < full else None


def _is_about_rows(call: Call, short: _Shortfall) -> bool:
    if call.error_mentions(_ONE_VALUE):
        return short.rows == 1
    if call.error_mentions("out of bounds"):
        return bool(re.search(rf"with size {short.rows}\b", str(call.error)))
    numbers = set(map(int, re.findall(r"\d+", str(call.error))))
    names_both = short.full in numbers and (short.rows in numbers or call.error_mentions("is invalid for input"))
    return names_both or (short.is_only_change and call.name != PYTHON)


def _bare_squeeze(step: Step, call: Call) -> Origin | None:
    """Preferably one behind the call."""
    behind = ancestry(operand.origin for operand in operands_of(step, call))
    anywhere = step.record.all_origins()
    for origin in (*behind, *anywhere):
        if origin.op.name == "squeeze" and re.search(
            r"squeeze\(\)|torch\.squeeze\([^,]*\)", source.line_of_call(origin.site)
        ):
            return origin
    return None


def _remainder(step: Step, short: _Shortfall) -> str:
    served = step.state(History).served()
    if served and served.loader.batch_size and samplers.batches_in_a_pass(served.loader) == served.number + 1:
        total, size = samplers.rows_in_a_pass(served.loader), served.loader.batch_size
        return f"{total} rows in batches of {size} leave {short.rows} for the last"
    return f"a full batch has {short.full} rows"
