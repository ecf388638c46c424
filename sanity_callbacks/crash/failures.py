"""Works out which call or layer raised the exception that ended a step."""

import ast
from collections.abc import Iterator
from itertools import takewhile
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from sanity_callbacks.authors import comes_from, is_users, module_of
from sanity_callbacks.crash import failed_load
from sanity_callbacks.introspect.device_errors import is_device_error, is_out_of_memory
from sanity_callbacks.introspect.expressions import expression_at
from sanity_callbacks.introspect.sites import entries_of, frames_of, locate_in, traceback_lines, variables
from sanity_callbacks.introspect.torch_internals import MODULE_CALL_CODE
from sanity_callbacks.observe.calls import Call
from sanity_callbacks.observe.observer import BLIND_SPOT_CODE, OBSERVE_CODE
from sanity_callbacks.observe.ops import Op

# A layer of torch's that raised before it made a call, or code that ran out of sight.
LAYER = "<layer>"
# Anything else: the user's own code, a library or the framework.
PYTHON = "<python>"
# A kernel that has asserted, out of sight and some time ago.
DEVICE = "<device>"

# One of these is in each of torch's complaints about a shape.
SHAPE_WORDS = (
    *("shape", "size", "dimension", " dim", "0-d", "too many indices", "non-empty", "numel", "must be a matrix"),
    *("must be a 3d", "converted to scalar", "only one element", "more than one value", "with no values"),
    *("k out of range", "length of all samples"),
)
DTYPE_WORDS = (
    *("dtype", "scalar type", "not implemented for", "input type", "result type", "same type", "have the type"),
    "floating point",
)


def is_no_mistake(error: BaseException) -> bool:
    """An interrupt, or exhausted memory."""
    return is_out_of_memory(error) or not isinstance(error, Exception)


def passes_untouched(error: BaseException) -> bool:
    """Such an error says nothing about the call that happened to be running."""
    return is_no_mistake(error) or isinstance(error, StopIteration) or is_device_error(error)


def failed_expression(error: BaseException) -> tuple[FrameType, ast.AST | None]:
    """The frame in which a raised error began, and the piece of its source that was running."""
    *_, last = entries_of(error.__traceback__)
    return last.tb_frame, expression_at(last.tb_frame.f_code, last.tb_lasti)


def users_expression(error: BaseException) -> tuple[FrameType, ast.AST | None] | None:
    """The user's innermost frame that the error has left, and the piece of its source that was running."""
    entries = [entry for entry in entries_of(error.__traceback__) if is_users(entry.tb_frame)]
    return next(((last.tb_frame, expression_at(last.tb_frame.f_code, last.tb_lasti)) for last in entries[-1:]), None)


def variables_on_the_way(error: BaseException) -> Iterator[tuple[str, Any]]:
    """Those of the frames that the error has passed through and of their callers, innermost first."""
    for frame in frames_of(error):
        if not comes_from(frame, "sanity_callbacks"):
            yield from variables(frame).items()


def is_of_a_backward(error: BaseException) -> bool:
    return any(module_of(frame) == "torch.autograd" for frame in frames_of(error))


def reworded_cause(error: BaseException) -> BaseException | None:
    """The error that a library has raised this one for. A loader's is judged by the rows, which only it leads to."""
    is_the_users = any(map(is_users, frames_of(error)[:1]))
    return None if is_the_users or failed_load.batch_number(error) is not None else error.__cause__


def failed_call(error: BaseException) -> Call:
    """As an observer saw it, or else the layer or the Python code that raised."""
    lines = traceback_lines(error.__traceback__)
    frames = list(lines)
    call: Call | None = next((f.f_locals.get("call") for f in frames if f.f_code is OBSERVE_CODE), None)
    if call is None and (cause := reworded_cause(error)):
        underlying = failed_call(cause)
        if underlying.name not in (LAYER, PYTHON):
            return underlying
    if call is None:
        call = Call(Op(PYTHON, "Python code"), (), {}, locate_in(frames, lines), frames[0] if frames else None)
        if frames and isinstance(tensor := frames[0].f_locals.get("self"), Tensor):  # a tensor subclass's own method
            method = frames[0].f_code.co_name
            call = Call(Op(method, method, ("input",)), (tensor,), {}, locate_in(frames[1:], lines), frames[1])
        elif layer_frame := _failed_layer(frames):
            call = _as_call(layer_frame, call)
        elif in_torch := [
            frame for frame in takewhile(_is_torchs, frames) if not comes_from(frame, "sanity_callbacks")
        ]:
            # a check in torch's Python, as distributions make
            entry = in_torch[-1]
            call = Call(Op(PYTHON, entry.f_code.co_qualname), (), dict(entry.f_locals), call.site, call.frame)
    call.error = error
    return call


def _is_torchs(frame: FrameType) -> bool:
    return comes_from(frame, "torch", "sanity_callbacks")


def _failed_layer(frames: list[FrameType]) -> FrameType | None:
    """The innermost module call, if only torch's code or code that we could not watch ran inside it."""
    blind_spot = next((depth for depth, frame in enumerate(frames) if frame.f_code is BLIND_SPOT_CODE), None)
    for depth, frame in enumerate(frames):
        if frame.f_code is MODULE_CALL_CODE:
            return frame
        if not _is_torchs(frame) and (blind_spot is None or depth > blind_spot):
            return None
    return None


def _as_call(frame: FrameType, escaped: Call) -> Call:
    layer: nn.Module = frame.f_locals["self"]
    given = tuple(value.data if isinstance(value, PackedSequence) else value for value in frame.f_locals["args"])
    names = ("input", "hx") if isinstance(layer, nn.RNNBase | nn.RNNCellBase) else ("input",)
    arguments = frame.f_locals["kwargs"] | {"weight": list(layer.parameters())}
    op = Op(LAYER, f"{type(layer).__name__}.forward", names)
    return Call(op, given, arguments, escaped.site.in_layer(layer), escaped.frame)
