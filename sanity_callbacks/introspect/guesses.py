"""Guesses from source text and bytecode at what code may do in a later batch. None is ever a proof."""

import ast
import contextlib
import dis
import inspect
import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from types import CodeType, FrameType, FunctionType
from typing import Any

from sanity_callbacks.authors import Author, author_of, is_users, module_of
from sanity_callbacks.introspect.best_effort import best_effort
from sanity_callbacks.introspect.expressions import Scope, syntax_of, syntax_of_file
from sanity_callbacks.introspect.sites import FrameKey, frames_of_step, outward, variables
from sanity_callbacks.introspect.source import spans

_NAN_WORD = re.compile(r"is_?(nan|inf|finite)|nan_to_num_?")
_LAST_BATCH_WORD = re.compile(r"is_last_batch|num_training_batches|end_of_dataloader")
_ERRORS = (IndexError, RuntimeError, ValueError)  # what a bad value makes torch raise
_JUMPS = (ast.Return, ast.Continue, ast.Break)
_SETS_A_RATE = re.compile(r"^(?!o\.|.*(opt|scaler|env))\S+\.step(_update)?$|(^|[._])(lr|learning_rate|warm_?up)$")


@best_effort(True)
def tests_a_size(code: CodeType, only_rows: bool) -> bool:
    """Whether the function may branch on a tensor's size, other than to raise. `only_rows` means the batch size."""
    tree = syntax_of(code)
    if tree is None or (only_rows and any(map(_LAST_BATCH_WORD.fullmatch, code.co_names))):
        return True
    scope = _own_scope(tree, code)
    sizes = _Sizes(scope, only_rows)
    return any(sizes.is_in(operand) for node in _nodes_outside_guards(scope) for operand in _tested_by(node))


def _own_scope(tree: ast.AST, code: CodeType) -> ast.AST:
    """The code's own node in `tree`, which for a lambda or a comprehension is the whole file."""
    if code.co_name == "<module>" or not code.co_name.startswith("<"):
        return tree
    kinds = ast.Lambda if code.co_name == "<lambda>" else ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
    found = [node for node in ast.walk(tree) if isinstance(node, kinds) and node.lineno == code.co_firstlineno]
    return found[0] if len(found) == 1 else tree


def _nodes_outside_guards(node: ast.AST) -> Iterator[ast.AST]:
    """This node and all below it, except asserts and `if` tests that only raise."""
    if isinstance(node, ast.Assert):
        return
    yield node
    is_guard = isinstance(node, ast.If) and len(node.body) == 1 and isinstance(node.body[0], ast.Raise)
    for child in node.orelse if isinstance(node, ast.If) and is_guard else ast.iter_child_nodes(node):
        yield from _nodes_outside_guards(child)


def _tested_by(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.Compare) and not isinstance(node.ops[0], ast.Is | ast.IsNot):
        return [node.left, *node.comparators]
    if isinstance(node, ast.If | ast.IfExp | ast.While):
        return [node.test]
    if isinstance(node, ast.Match):
        return [node.subject]
    if isinstance(node, ast.Return) and node.value:  # for the caller to test
        return [node.value]
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub | ast.Mod):  # how much is missing, or left over
        return [node.right] if isinstance(node.op, ast.Sub) else [node.left]
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        is_a_test = node.func.id in ("min", "max", "divmod") or (node.func.id == "range" and len(node.args) == 3)
        return node.args if is_a_test else []
    return []


class _Sizes:
    """Tells which expressions of one function are a tensor's size, or a sum or a product of one."""

    def __init__(self, scope: ast.AST, only_rows: bool) -> None:
        self._only_rows = only_rows
        self._names: set[str] = set()
        assignments = [node for node in ast.walk(scope) if isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr)]
        for node in sorted(assignments, key=lambda node: node.lineno):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                if node.value:
                    self._assign(target, node.value)

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        if not isinstance(target, ast.Tuple):
            self._names.update([ast.unparse(target)] if self.is_in(value) else [])
        elif isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts):
            for name, part in zip(target.elts, value.elts, strict=True):
                self._assign(name, part)
        else:
            for name in target.elts[: 1 if self._only_rows else None]:
                self._assign(name.value if isinstance(name, ast.Starred) else name, value)

    def is_in(self, node: ast.expr) -> bool:
        match node:
            case ast.Call(func=ast.Name("len"), args=[counted]):
                return not self.is_in(counted)  # the length of a shape is a rank
            case ast.Call(func=ast.Attribute(attr="size"), args=[ast.Constant(dim)]):
                return not (self._only_rows and dim)
            case ast.Subscript(value=whole, slice=ast.Constant(dim)):
                return self.is_in(whole) and not (self._only_rows and dim)
            case ast.Call(func=ast.Attribute(attr="size" | "numel" | "nelement")) | ast.Attribute(attr="shape"):
                return True
            case ast.Subscript(value=inner) | ast.UnaryOp(operand=inner) | ast.NamedExpr(value=inner):
                return self.is_in(inner)
            case ast.Call(func=ast.Name("int"), args=parts) | ast.BoolOp(values=parts) | ast.Tuple(elts=parts):
                return any(map(self.is_in, parts))
            case ast.BinOp(left=first, right=second, op=operator) if not isinstance(operator, ast.Div | ast.Pow):
                return self.is_in(first) or self.is_in(second)
            case ast.IfExp(body=first, orelse=second):
                return self.is_in(first) or self.is_in(second)
        return isinstance(node, ast.Name | ast.Attribute) and ast.unparse(node) in self._names


def has_branch_after_call(frame: FrameType | None) -> bool:
    """Whether the function has a branch after the call that it is making, or a caller that may have one."""
    if frame is None:
        return True
    is_a_users_helper = frame.f_back is not None and is_users(frame.f_back)
    return frame.f_lasti < _last_branch(frame.f_code) or (is_a_users_helper and has_branch_after_call(frame.f_back))


@lru_cache(maxsize=256)
def _last_branch(code: CodeType) -> int:
    return max(
        (at.offset for at in dis.get_instructions(code) if "JUMP" in at.opname and "_IF_" in at.opname), default=0
    )


def mentions_nan(frame: FrameType) -> bool:
    """Whether the user's function, or a function or method of theirs that it names, checks for NaN or inf."""
    if not is_users(frame):
        return False
    owner, names = type(variables(frame).get("self")), frame.f_code.co_names
    named = [*map(frame.f_globals.get, names), *(inspect.getattr_static(owner, name, None) for name in names)]
    helpers = [value.__code__ for value in named if type(value) is FunctionType and is_users(value)]
    return any(_NAN_WORD.fullmatch(name) for code in (frame.f_code, *helpers) for name in code.co_names)


@best_effort(True)
def may_be_caught(frame: FrameType | None, outside: Collection[FrameKey]) -> bool:
    """Whether a handler in the step may swallow an error from `frame`. `outside` are the frames from before it."""
    for caller in frames_of_step(frame, outside):
        is_the_loop = (id(caller), caller.f_code) in outside
        is_foreign = author_of(caller) in (Author.USER, Author.LIBRARY) or module_of(caller) == "contextlib"
        if is_foreign and _has_handler(caller.f_code, caller.f_lasti) and _may_swallow(caller, is_the_loop):
            return True
    return False


@lru_cache(maxsize=256)
def _has_handler(code: CodeType, offset: int) -> bool:
    """Whether a `try` or a `with` encloses this instruction. The exception table tells, so no source is needed."""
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
    around = [node for node in blocks if isinstance(node, ast.stmt) and spans(node, line)]
    if not any(isinstance(node, ast.Try | ast.TryStar | ast.With) for node in around):
        return True  # the source is gone, or is no longer the code that runs
    if is_the_loop:  # a handler around the loop ends the training as well
        loops = [at for at, node in enumerate(around) if isinstance(node, ast.For | ast.While)]
        around = around[loops[-1] :] if loops else []
    scope = Scope(frame)
    for node in around:
        if isinstance(node, ast.With) and any(_may_suppress(item.context_expr, scope) for item in node.items):
            return True
        if isinstance(node, ast.Try | ast.TryStar) and _try_swallows(node, scope):
            return True
    return False


def _may_suppress(context: ast.expr, scope: Scope) -> bool:
    maker: Any = scope.value(context.func if isinstance(context, ast.Call) else context)
    maker = maker if inspect.isroutine(maker) or inspect.isclass(maker) else type(maker)
    return maker is contextlib.suppress or is_users(maker)


def _try_swallows(block: ast.Try | ast.TryStar, scope: Scope) -> bool:
    for handler in block.handlers:
        caught = scope.value(handler.type) if handler.type else BaseException
        raises_again = isinstance(handler.body[-1], ast.Raise) and not _jumps_out(handler.body)
        if not raises_again and any(issubclass(error, caught) for error in _ERRORS):
            return True
    return _jumps_out(block.finalbody)


def _jumps_out(statements: list[ast.stmt]) -> bool:
    return any(isinstance(node, _JUMPS) for statement in statements for node in ast.walk(statement))


@best_effort(True)
def touches_argument(method: Any, position: int, name: str) -> bool:
    """Whether a hook's body may use the argument that it gets at this position, or under this name."""
    if (code := getattr(method, "__code__", None)) is None:  # a partial, or an object that can be called
        return True
    declared = code.co_varnames[inspect.ismethod(method) : code.co_argcount + code.co_kwonlyargcount]
    starred = bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    rest = code.co_varnames[code.co_argcount + code.co_kwonlyargcount :][:starred]
    carriers = {name} if name in declared else {*declared[position : position + 1], *rest}
    for instruction in dis.get_instructions(code):
        used = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        is_variable = any(kind in instruction.opname for kind in ("FAST", "DEREF", "CELL"))
        if is_variable and carriers.intersection(used):
            return True
    return "locals" in code.co_names


def may_return_minus_one(hook: Any) -> bool:
    return -1 in getattr(getattr(hook, "__code__", None), "co_consts", ())


@best_effort(True)
def may_set_a_rate(frame: FrameType, anywhere_in_file: bool) -> bool:
    """Whether a running function of the user's sets a learning rate, or steps something besides its optimizer.

    For a whole file, handing a scheduler to a function counts too, and so does a file with no source.
    """
    for code in (caller.f_code for caller in outward(frame) if is_users(caller)):
        nodes = list(ast.walk(syntax_of_file(code.co_filename) if anywhere_in_file else syntax_of(code) or ast.Pass()))
        calls = [(ast.unparse(node.func), node) for node in nodes if isinstance(node, ast.Call)]
        stored = (node.slice for node in nodes if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store))
        if any(getattr(key, "value", None) == "lr" for key in stored) or any(_SETS_A_RATE.search(n) for n, _ in calls):
            return True
        given = (part for name, call in calls if not name.endswith("prepare") for part in (*call.args, *call.keywords))
        if anywhere_in_file and (not calls or any(ast.unparse(part).endswith("scheduler") for part in given)):
            return True
    return False
