"""Mistakes that skorch trips over in its own code, before torch sees a tensor."""

import inspect
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from sanity_callbacks.observe.calls import Call
from sanity_callbacks.observe.failures import LAYER, PYTHON
from sanity_callbacks.observe.sites import module_of, outward
from sanity_callbacks.report import Finding
from sanity_callbacks.rules.classes import NUM_CLASSES
from sanity_callbacks.rules.finite import FILL_OR_DROP, NON_FINITE
from sanity_callbacks.rules.layers import INPUT_DTYPE
from sanity_callbacks.rules.loss_arguments import ENCODE_NAMES, ONE_HOT_TARGET, TARGET_DTYPE, not_a_tensor, not_floating
from sanity_callbacks.rules.registry import Rule, When, on_call, register
from sanity_callbacks.rules.step import SKORCH, Step
from sanity_callbacks.rules.target_shapes import TARGET_SHAPE

FORWARD_ARGUMENTS = register(
    Rule(
        "forward-arguments",
        "skorch passed keywords that `forward` does not take.",
        "skorch turns the columns of a DataFrame, and the keys of a dict, into keyword arguments of `forward`.",
        ("TypeError: forward() got an unexpected keyword argument",),
        setup="net = NeuralNetClassifier(model, criterion=nn.CrossEntropyLoss, callbacks=[SanityCallback()])\n"
        'frame = pd.DataFrame(x.numpy(), columns=list("abcdef"))',
        failing="net.fit(frame, y)",
        fixed="net.fit(frame.to_numpy(np.float32), y)",
    )
)

_NOT_CONVERTIBLE = ("default_collate", "can't convert", "cannot convert", "invalid data type", "must be real number")


def _skorch_variables(call: Call, function: str) -> dict[str, Any] | None:
    """The variables of the innermost running function of skorch's with this name."""
    frames = (frame for frame in outward(call.frame) if module_of(frame).startswith("skorch."))
    return next((frame.f_locals for frame in frames if frame.f_code.co_name == function), None)


@on_call(When.FAILED, (PYTHON, LAYER))
def explain_keywords(step: Step, call: Call) -> Iterator[Finding]:
    variables = _skorch_variables(call, "infer") if isinstance(call.error, TypeError) else None
    module = step.scene.roots.get("")
    if not variables or not isinstance(variables.get("x"), Mapping) or module is None:
        return
    keywords = variables.get("x_dict", variables["x"])
    signature = inspect.signature(getattr(module, "_orig_mod", module).forward)
    try:
        signature.bind(**{str(key): value for key, value in keywords.items()})
    except TypeError:
        is_frame = hasattr(step.scene.data[0], "columns")
        names = ", ".join(f"`{key}`" for key in list(keywords)[:8]) + (", ..." if len(keywords) > 8 else "")
        takes = ", ".join(f"`{name}`" for name in signature.parameters) or "nothing"
        given = "the DataFrame's columns" if is_frame else "the keys of `X`"
        yield step.finding(
            FORWARD_ARGUMENTS,
            call.site,
            f"skorch passed {given} as the keywords {names}, but `forward` takes {takes}",
            "fit on `X.to_numpy(np.float32)`" if is_frame else "name the parameters of `forward` after the keys",
        )


@on_call(When.FAILED, (PYTHON,))
def explain_module_output(step: Step, call: Call) -> Iterator[Finding]:
    if call.frame is None or not module_of(call.frame).startswith("skorch."):
        return
    function, variables = call.frame.f_code.co_name, call.frame.f_locals
    output = variables.get("y_pred" if function == "get_loss" else "y_infer")
    if output is None:
        return
    if not isinstance(output, Tensor):
        yield not_a_tensor(step, call.site, "the criterion", output)
    elif not output.is_floating_point():
        yield not_floating(step, call.site, "the criterion", step.origins.of(output))
    elif function == "infer" and call.error_mentions("shape"):
        message = f"the module's output has shape {tuple(output.shape)}, but a binary classifier needs 1 score a row"
        yield step.finding(NUM_CLASSES, call.site, message, "give the head 1 output, or use `NeuralNetClassifier`")


@on_call(When.FAILED)
def explain_data(step: Step, call: Call) -> Iterator[Finding]:
    if step.scene.framework != SKORCH:
        return
    features, labels = step.scene.data
    failed_in_split = _skorch_variables(call, "get_split_datasets") is not None
    not_convertible = call.error_mentions(*_NOT_CONVERTIBLE) or (
        call.name == "as_tensor" and _skorch_variables(call, "to_tensor") is not None
    )
    if not (failed_in_split or not_convertible or _skorch_variables(call, "check_data")):
        return
    import numpy  # skorch has brought it

    y = labels.detach().cpu().numpy() if isinstance(labels, Tensor) else labels
    y = numpy.asarray(
        y if hasattr(y, "dtype") or hasattr(y, "columns") or isinstance(y, list | tuple) else [], order="K"
    )
    if call.error_mentions("to a numpy array") and y.dtype.kind in "biuf" and y.size:
        message = f"`y` is a {type(labels).__name__}, but this net needs an array"
        yield step.finding(TARGET_DTYPE, call.site, message, "fit on `np.asarray(y)`")
    elif call.error_mentions("pandas") and hasattr(labels, "columns") and y.dtype.kind in "biuf":
        advice = "fit on `y.to_numpy()`, or on `y[column]` if that column holds the classes"
        yield step.finding(TARGET_DTYPE, call.site, "`y` is a DataFrame, whose rows skorch cannot batch", advice)
    elif not_convertible:
        yield from _unconvertible(step, call, features, y)
    elif call.error_mentions("stratified", "supported target types", "contains nan", "1-dimensional", "label type"):
        yield from _unsplittable(step, call, y)


def _first_text(column: Any) -> str | None:
    is_objects = getattr(column.dtype, "kind", "O") in "OUST"
    entries = column.ravel()[:1000].tolist() if is_objects else ()
    return next((str(entry) for entry in entries if not isinstance(entry, numbers.Number)), None)


def _unconvertible(step: Step, call: Call, features: Any, y: Any) -> Iterator[Finding]:
    if (text := _first_text(y)) is not None:
        message = f"`y` holds strings such as {text[:40]!r}, but the loss needs int64 class indices"
        yield step.finding(TARGET_DTYPE, call.site, message, ENCODE_NAMES)
    table = features.head(1000).to_numpy() if hasattr(features, "columns") else features
    if getattr(getattr(table, "dtype", None), "kind", "") in ("O", "U", "S"):
        text = _first_text(table)
        kind = "Python objects" if text is None else f"strings such as {text[:40]!r}"
        message = f"`X` holds {kind}, but tensors hold numbers"
        advice = "encode any text columns, then fit on `X.astype(np.float32)`"
        yield step.finding(INPUT_DTYPE, call.site, message, advice)


def _unsplittable(step: Step, call: Call, y: Any) -> Iterator[Finding]:
    needs = "but the net needs one class index for each row"
    if y.dtype.kind == "O" and _first_text(y) is None:
        message = f"`y` holds Python objects, {needs}"
        yield step.finding(TARGET_DTYPE, call.site, message, "fit on `y.astype(np.int64)`")
    elif y.dtype.kind not in "biuf" or not y.size:
        return
    elif (y != y).any():
        message = f"`y` holds NaN in {int((y != y).sum())} of its {y.size} values"
        yield step.finding(NON_FINITE, call.site, message, FILL_OR_DROP)
    elif y.ndim == 2 and y.shape[1] == 1 and call.error_mentions("1-dimensional"):
        yield step.finding(TARGET_SHAPE, call.site, f"`y` has shape {y.shape}, {needs}", "fit on `y.squeeze(1)`")
    elif y.ndim == 2 and y.shape[1] > 1 and ((y == 0) | (y == 1)).all() and (y.sum(1) == 1).all():
        message = f"`y` holds one-hot rows of shape {y.shape}, {needs}"
        yield step.finding(ONE_HOT_TARGET, call.site, message, "fit on the indices: `y.argmax(1)`")
    elif y.size != len(y):
        message = f"`y` has shape {y.shape}, but the stratified split needs one class for each row"
        advice = "if the target is right, split without stratifying: `train_split=ValidSplit(5, stratified=False)`"
        yield step.finding(TARGET_SHAPE, call.site, message, advice)
    elif y.dtype.kind == "f" and (y % 1).any():
        message = f"`y` holds {y.dtype} fractions, but a classifier needs int64 class indices"
        advice = "if these are measurements and not classes, use `NeuralNetRegressor`"
        yield step.finding(TARGET_DTYPE, call.site, message, advice)
