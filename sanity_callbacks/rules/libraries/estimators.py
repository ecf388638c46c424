"""Mistakes in the arrays given to an estimator, which fail in the framework's code before torch sees a tensor."""

import inspect
import math
import numbers
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from sanity_callbacks.crash.diagnosis import on_refused_data
from sanity_callbacks.introspect.torch_internals import without_compilation
from sanity_callbacks.plugin import Crash, Finding, Kind, Phase, Step, on_crash, register
from sanity_callbacks.rules.common.wording import (
    ENCODE_NAMES,
    is_in_a_pipeline,
    non_finite_advice,
    not_a_tensor,
    not_floating,
)

FORWARD_ARGUMENTS = register(
    "forward-arguments",
    "skorch passed keywords that `forward` does not take.",
    "skorch turns the columns of a DataFrame, and the keys of a dict, into keyword arguments of `forward`.",
    ("TypeError: forward() got an unexpected keyword argument",),
    setup="net = NeuralNetClassifier(model, criterion=nn.CrossEntropyLoss, callbacks=[SanityCallback()])\n"
    'frame = pd.DataFrame(x.numpy(), columns=list("abcdef"))',
    failing="net.fit(frame, y)",
    fixed="net.fit(frame.to_numpy(np.float32), y)",
)

_DATA_CODES = ("target-dtype", "input-dtype", "non-finite", "target-shape", "one-hot-target")
_NOT_CONVERTIBLE = ("default_collate", "can't convert", "cannot convert", "invalid data type", "must be real number")
_NOT_SPLITTABLE = (
    *("stratified", "supported target types", "contains nan", "1-dimensional", "label type"),
    *("na is ambiguous", "not supported between"),  # a missing label cannot be sorted
)


def _signature_of(module: Any) -> inspect.Signature:
    return inspect.signature(without_compilation(module).forward)


def _takes(signature: inspect.Signature, keywords: Iterable[Any]) -> bool:
    try:
        signature.bind(**dict.fromkeys(map(str, keywords)))
    except TypeError:
        return False
    return True


@on_crash(kind=Kind.PYTHON, raised=TypeError, codes=FORWARD_ARGUMENTS)
def explain_keywords(step: Step, crash: Crash) -> Iterator[Finding]:
    keywords, module = step.adapter.framework_state(crash.error).keywords, step.info.roots.get("")
    if keywords is None or module is None:
        return
    signature = _signature_of(module)
    if not _takes(signature, keywords):
        is_frame = hasattr(step.info.data[0], "columns")
        names = ", ".join(f"`{key}`" for key in list(keywords)[:8]) + (", ..." if len(keywords) > 8 else "")
        takes = ", ".join(f"`{name}`" for name in signature.parameters) or "nothing"
        given = "the DataFrame's columns" if is_frame else "the keys of `X`"
        to_array = step.advice("frame-to-array", "pass `X.to_numpy(np.float32)`")
        if is_in_a_pipeline(crash.frame):
            to_array = 'put `FunctionTransformer(np.asarray, kw_args={"dtype": np.float32})` before the net'
        yield step.finding(
            FORWARD_ARGUMENTS,
            crash.site,
            f"{step.adapter.name} passed {given} as the keywords {names}, but `forward` takes {takes}",
            to_array if is_frame else "name the parameters of `forward` after the keys",
        )


@on_crash(kind=Kind.PYTHON, codes=("prediction-dtype", "num-classes"))
def explain_module_output(step: Step, crash: Crash) -> Iterator[Finding]:
    state = step.adapter.framework_state(crash.error)
    output = state.output
    if output is None:
        return
    if not isinstance(output, Tensor):
        yield not_a_tensor(step, crash.site, "the criterion", output)
    elif not output.is_floating_point():
        yield not_floating(step, crash.site, "the criterion", step.origins.of(output))
    elif state.needs_one_score and crash.mentions("shape"):
        message = f"the module's output has shape {tuple(output.shape)}, but a binary classifier needs 1 score a row"
        yield step.finding("num-classes", crash.site, message, step.advice("one-output", "give the head 1 output"))


@on_refused_data(codes=_DATA_CODES)
@on_crash(codes=_DATA_CODES, hides=("unreadable-row", "uneven-rows"))
def explain_data(step: Step, crash: Crash) -> Iterator[Finding]:
    (features, labels), state = step.info.data, step.adapter.framework_state(crash.error)
    not_convertible = crash.mentions(*_NOT_CONVERTIBLE) or (
        crash.call is not None and crash.call.name == "as_tensor" and state.is_making_tensors
    )
    not_convertible |= hasattr(features, "columns") and crash.phase in Phase.LOAD | Phase.COLLATE
    if features is None or not (state.is_checking_data or not_convertible):
        return
    y = labels.detach().cpu().numpy() if isinstance(labels, Tensor) else labels
    y = np.asarray(y if hasattr(y, "dtype") or hasattr(y, "columns") or isinstance(y, list | tuple) else [], order="K")
    if crash.mentions("to a numpy array") and y.dtype.kind in "biuf" and y.size:
        message = f"`y` is a {type(labels).__name__}, but this net needs an array"
        yield step.finding("target-dtype", crash.site, message, "fit on `np.asarray(y)`")
    elif crash.mentions("pandas") and hasattr(labels, "columns") and y.dtype.kind in "biuf":
        message = f"`y` is a DataFrame, whose rows {step.adapter.name} cannot batch"
        advice = "fit on `y.to_numpy()`, or on `y[column]` if that column holds the classes"
        yield step.finding("target-dtype", crash.site, message, advice)
    elif not_convertible:
        yield from _unconvertible(step, crash, features, y)
    elif crash.mentions(*_NOT_SPLITTABLE):
        yield from _unsplittable(step, crash, y)


class _NonNumber(NamedTuple):
    """The first entry of an array that is no number."""

    row: int
    column: Any  # its name or number; None if there is only one
    is_missing: bool
    is_text: bool

    @property
    def kind(self) -> str:
        return "missing values" if self.is_missing else "strings" if self.is_text else "Python objects"

    @property
    def place(self) -> str:
        column = f"`{self.column}`" if isinstance(self.column, str) else self.column
        return f"the first is in row {self.row}" + ("" if column is None else f", column {column}")


def _first_non_number(table: Any) -> _NonNumber | None:
    if hasattr(table, "columns"):
        found = (
            (name, _first_non_number(column.to_numpy(object))) for name, column in table.items() if _is_mixed(column)
        )
        return next((entry._replace(column=name) for name, entry in found if entry), None)
    if getattr(getattr(table, "dtype", None), "kind", "") not in tuple("OUSTMm") or not table.size:
        return None
    entries = table.ravel() if table.dtype.kind == "O" else table.ravel()[:1]
    odd_kinds = {kind for kind in set(map(type, entries)) if not issubclass(kind, numbers.Number)}
    if not odd_kinds:
        return None
    odd = [(at, entry) for at, entry in enumerate(entries) if type(entry) in odd_kinds or entry != entry]
    at, entry = next((found for found in odd if _is_missing(found[1])), odd[0])
    row, column = divmod(at, table.size // len(table))
    return _NonNumber(row, column if table.ndim == 2 else None, _is_missing(entry), isinstance(entry, str | bytes))


def _is_missing(entry: Any) -> bool:
    return type(entry).__name__ in ("NoneType", "NAType", "NaTType") or (isinstance(entry, float) and math.isnan(entry))


def _is_mixed(column: Any) -> bool:
    """Whether the column is not a plain numeric array. pandas' nullable dtypes can hold missing values."""
    return column.dtype.kind not in "biuf" or hasattr(column.dtype, "na_value")


def _unconvertible(step: Step, crash: Crash, features: Any, y: Any) -> Iterator[Finding]:
    if entry := _first_non_number(y):
        message = f"`y` holds {entry.kind}, but the loss needs {'int64 class indices' if entry.is_text else 'numbers'}"
        advice = non_finite_advice(True, is_target=True) if entry.is_missing else ENCODE_NAMES if entry.is_text else ""
        if entry.is_text and re.fullmatch(r"-?\d*\.\d+", str(y.ravel()[0])):
            message, advice = "`y` holds numbers as strings", "fit on `np.asarray(y, np.float32)`"
        yield step.finding("target-dtype", crash.site, message, advice, [None if entry.is_text else entry.place])
    cast = step.advice("to-numbers", "pass `X.astype(np.float32)`")
    module = step.info.roots.get("")
    if hasattr(features, "columns") and module is not None and not _takes(_signature_of(module), features.columns):
        cast = step.advice("frame-to-array", "pass `X.to_numpy(np.float32)`")
    if entry := _first_non_number(features):
        first = "fill or drop the missing values" if entry.is_missing else "encode each such column as numbers"
        message = f"`X` holds {entry.kind}, but tensors hold numbers"
        yield step.finding("input-dtype", crash.site, message, f"{first}, then {cast}", [entry.place])
    elif hasattr(features, "columns"):
        if (name := next((name for name, column in features.items() if _is_mixed(column)), None)) is not None:
            message = f"column `{name}` of `X` has the dtype {features[name].dtype}, which no tensor has"
            yield step.finding("input-dtype", crash.site, message, cast)
    elif getattr(getattr(features, "dtype", None), "kind", "") == "O":
        yield step.finding("input-dtype", crash.site, "`X` holds Python objects, but tensors hold numbers", cast)


def _unsplittable(step: Step, crash: Crash, y: Any) -> Iterator[Finding]:
    needs = "but the net needs one class index for each row"
    entry = _first_non_number(y)
    if entry and entry.is_missing:
        yield from _unconvertible(step, crash, None, y)
    elif y.dtype.kind == "O" and entry is None:
        message = f"`y` holds Python objects, {needs}"
        yield step.finding("target-dtype", crash.site, message, "fit on `y.astype(np.int64)`")
    elif y.dtype.kind not in "biuf" or not y.size:
        return
    elif (y != y).any():
        message = f"`y` holds NaN in {int((y != y).sum())} of its {y.size} values"
        message += f", first in row {(y != y).nonzero()[0][0]}"
        yield step.finding("non-finite", crash.site, message, non_finite_advice(True, is_target=True))
    elif y.ndim == 2 and y.shape[1] == 1 and crash.mentions("1-dimensional"):
        yield step.finding("target-shape", crash.site, f"`y` has shape {y.shape}, {needs}", "fit on `y.squeeze(1)`")
    elif y.ndim == 2 and y.shape[1] > 1 and ((y == 0) | (y == 1)).all() and (y.sum(1) == 1).all():
        message = f"`y` holds one-hot rows of shape {y.shape}, {needs}"
        yield step.finding(
            "one-hot-target", crash.site, message, step.advice("target-indices", "fit on the indices", dim=1)
        )
    elif y.size != len(y):
        message = f"`y` has shape {y.shape}, but the stratified split needs one class for each row"
        advice = f"if the target is right, {step.advice('split-plainly', 'split without stratifying')}"
        yield step.finding("target-shape", crash.site, message, advice)
    elif y.dtype.kind == "f" and (y % 1).any():
        message = f"`y` holds {y.dtype} fractions, but a classifier needs int64 class indices"
        advice = f"if these are measurements and not classes, {step.advice('use-regressor', 'use a regressor')}"
        yield step.finding("target-dtype", crash.site, message, advice)
