"""Keeps torch's compiler out of our frames. Between the graphs of a compiled function, it takes up every call."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
_frames: Any = torch._C._dynamo.eval_frame

# Sets what the compiler does with this thread's new frames, and gives what it did before. None is nothing.
set_frame_hook: Callable[[Any], Any] = _frames.set_eval_frame


def never_compiled(function: _Function) -> _Function:
    """Leave it to Python, with all that it calls. A graph that is being traced still takes it in."""
    return _skipped(function, with_callees=True)


def not_compiled_itself(function: _Function) -> _Function:
    """The same for a wrapper, whose callee may be the user's, and has to be compiled as without us."""
    return _skipped(function, with_callees=False)


def _skipped(function: _Function, with_callees: bool) -> _Function:
    if hasattr(_frames, "set_code_exec_strategy"):
        action = _frames._FrameAction
        strategy = _frames._FrameExecStrategy(action.SKIP, action.SKIP if with_callees else action.DEFAULT)
        _frames.set_code_exec_strategy(function.__code__, strategy)
    else:  # torch 2.6 skips only the frame itself
        _frames.skip_code(function.__code__)
    return function


@not_compiled_itself
def with_frame_hook(hook: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    earlier = set_frame_hook(hook)
    try:
        return function(*args, **kwargs)
    finally:
        set_frame_hook(earlier)
