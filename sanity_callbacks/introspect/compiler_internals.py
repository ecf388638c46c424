"""Keeps `torch.compile` out of our frames. After a graph break, it tries to compile every function that is called."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
_frames: Any = torch._C._dynamo.eval_frame

# Sets the compiler's callback for this thread's new frames, and returns the previous one. None turns it off.
set_frame_hook: Callable[[Any], Any] = _frames.set_eval_frame


def never_compiled(function: _Function) -> _Function:
    """Keep the compiler from compiling this function or its callees. A graph being traced still inlines it."""
    return _skipped(function, with_callees=True)


def not_compiled_itself(function: _Function) -> _Function:
    """Keep the compiler from compiling this wrapper, but not its callees, which may be the user's."""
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
