"""Whether the step could swallow an error of the call that it is making. Where that cannot be told, it could."""

import ast
import contextlib
import dis
import inspect
from collections.abc import Collection
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from sanity_callbacks.observe.best_effort import best_effort
from sanity_callbacks.observe.branches import frames_of_step
from sanity_callbacks.observe.expressions import Scope, syntax_of
from sanity_callbacks.observe.sites import Author, FrameKey, author_of, is_frameworks, module_of

_ERRORS = (IndexError, RuntimeError, ValueError)  # what a bad value makes torch raise
_LEAVES_A_HANDLER = (ast.Return, ast.Continue, ast.Break)


@best_effort(True)
def may_be_caught(frame: FrameType | None, outside: Collection[FrameKey]) -> bool:
    """`outside` are the frames that were running before the step. The innermost holds the loop."""
    for caller in frames_of_step(frame, outside):
        is_the_loop = (id(caller), caller.f_code) in outside
        is_foreign = author_of(caller) in (Author.USER, Author.LIBRARY) or module_of(caller) == "contextlib"
        if is_foreign and _has_handler(caller.f_code, caller.f_lasti) and _may_swallow(caller, is_the_loop):
            return True
    return False


@lru_cache(maxsize=256)
def _has_handler(code: CodeType, offset: int) -> bool:
    """Whether a `try` or a `with` is around this instruction. The code itself says so, with no need of its source."""
    if not code.co_exceptiontable:
        return False
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    for _ in entries:
        target = next((entry.target for entry in entries if entry.start <= offset < entry.end), None)
        if target is None:
            break
        if dis.opname[code.co_code[target]] == "PUSH_EXC_INFO":
            return True
        offset = target  # Python's own clean-up, which raises again
    return False


def _may_swallow(frame: FrameType, is_the_loop: bool) -> bool:
    tree, line = syntax_of(frame.f_code), frame.f_lineno
    blocks = ast.walk(tree) if tree else ()
    around = [node for node in blocks if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)]
    if not any(isinstance(node, ast.Try | ast.TryStar | ast.With) for node in around):
        return True  # the source is gone, or is no longer the code that runs
    if is_the_loop:  # a handler around the loop ends the training as well
        loops = [at for at, node in enumerate(around) if isinstance(node, ast.For | ast.While)]
        around = around[loops[-1] :] if loops else []
    scope = Scope(frame)
    for node in around:
        if isinstance(node, ast.With) and not all(_lets_errors_out(item.context_expr, scope) for item in node.items):
            return True
        if isinstance(node, ast.Try | ast.TryStar) and _try_swallows(node, scope):
            return True
    return False


def _lets_errors_out(context: ast.expr, scope: Scope) -> bool:
    """Only torch's and the frameworks' context managers are known to."""
    maker: Any = scope.value(context.func if isinstance(context, ast.Call) else context)
    maker = maker if inspect.isroutine(maker) or inspect.isclass(maker) else type(maker)
    return maker is contextlib.nullcontext or is_frameworks(maker) or maker.__module__.partition(".")[0] == "torch"


def _try_swallows(block: ast.Try | ast.TryStar, scope: Scope) -> bool:
    for handler in block.handlers:
        caught = scope.value(handler.type) if handler.type else BaseException
        raises_again = isinstance(handler.body[-1], ast.Raise) and not _leaves(handler.body)
        if not raises_again and any(issubclass(error, caught) for error in _ERRORS):
            return True
    return _leaves(block.finalbody)


def _leaves(statements: list[ast.stmt]) -> bool:
    return any(isinstance(node, _LEAVES_A_HANDLER) for statement in statements for node in ast.walk(statement))
