"""Works out which call or layer raised the exception that ended a step."""

from itertools import takewhile
from types import FrameType

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from sanity_callbacks.observe.calls import Call, Op
from sanity_callbacks.observe.observer import DETOUR_CODE, OBSERVE_CODE
from sanity_callbacks.observe.sites import Author, author_of, locate, module_of, traceback_lines
from sanity_callbacks.torch_internals import MODULE_CALL_CODE

# A layer of torch's that raised before it made a call, or code that ran out of sight.
LAYER = "<layer>"
# Anything else: the user's own code, a library or the framework.
PYTHON = "<python>"

_BEYOND_HELP = ("out of memory", "can't allocate memory", "device-side assert", "cuda error", "hip error")


def passes_untouched(error: BaseException) -> bool:
    """Interrupts, exhausted memory and a broken CUDA context say nothing about the call that happened to be running."""
    if not isinstance(error, Exception) or isinstance(error, StopIteration | MemoryError | torch.OutOfMemoryError):
        return True
    return any(words in str(error).lower() for words in _BEYOND_HELP)


def failed_call(error: BaseException) -> Call:
    lines = traceback_lines(error.__traceback__)
    frames = list(lines)
    raised_by_user = bool(frames) and author_of(frames[0]) is Author.USER
    call: Call | None = next((f.f_locals["call"] for f in frames if f.f_code is OBSERVE_CODE), None)
    if call is None and error.__cause__ is not None and not raised_by_user:  # a library has reworded torch's error
        underlying = failed_call(error.__cause__)
        if underlying.name not in (LAYER, PYTHON):
            return underlying
    if call is None:
        call = Call(Op(PYTHON, "Python code"), (), {}, locate(frames, lines), frames[0] if frames else None)
        if frames and isinstance(tensor := frames[0].f_locals.get("self"), Tensor):  # a tensor subclass's own method
            method = frames[0].f_code.co_name
            call = Call(Op(method, method, ("input",)), (tensor,), {}, locate(frames[1:], lines), frames[1])
        elif layer_frame := _failed_layer(frames):
            call = _as_call(layer_frame, call)
        elif in_torch := list(takewhile(_is_torchs, frames)):  # a check in torch's Python, as distributions make
            entry = in_torch[-1]
            call = Call(Op(PYTHON, entry.f_code.co_qualname), (), dict(entry.f_locals), call.site, call.frame)
    call.error = error
    return call


def _is_torchs(frame: FrameType) -> bool:
    return module_of(frame).partition(".")[0] in ("torch", "sanity_callbacks")


def _failed_layer(frames: list[FrameType]) -> FrameType | None:
    """The innermost module call, if only torch's code or code that we could not watch ran inside it."""
    detour = next((depth for depth, frame in enumerate(frames) if frame.f_code is DETOUR_CODE), None)
    for depth, frame in enumerate(frames):
        if frame.f_code is MODULE_CALL_CODE:
            return frame
        if not _is_torchs(frame) and (detour is None or depth > detour):
            return None
    return None


def _as_call(frame: FrameType, escaped: Call) -> Call:
    layer: nn.Module = frame.f_locals["self"]
    given = tuple(value.data if isinstance(value, PackedSequence) else value for value in frame.f_locals["args"])
    names = ("input", "hx") if isinstance(layer, nn.RNNBase | nn.RNNCellBase) else ("input",)
    arguments = frame.f_locals["kwargs"] | {"weight": list(layer.parameters())}
    op = Op(LAYER, f"{type(layer).__name__}.forward", names)
    return Call(op, given, arguments, escaped.site._replace(layer=layer), escaped.frame)
