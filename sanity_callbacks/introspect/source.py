"""Questions that only the user's source can answer. An answer may reword a finding or withhold one, never make one."""

import ast
import dis
import inspect
import itertools
import linecache
import re
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

from torch import nn

from sanity_callbacks.authors import is_users
from sanity_callbacks.introspect.best_effort import best_effort
from sanity_callbacks.introspect.expressions import syntax_of, syntax_of_file
from sanity_callbacks.introspect.sites import Site

_UNOBSERVED_CONSTRUCTOR = re.compile(r"(from_numpy|Tensor)\(")
_DEVICE_WORD = re.compile(r"(n|use|num|multi|on|is)?(devices?|cuda|gpus?|mps|cpu)")
_LOGGING = re.compile(r"^[\w.]*\b(log\w*|print|info|debug|add_scalar|set_postfix)\(")
_REGULARIZER = re.compile(r"drop|checkpoint|cache|jitter", re.IGNORECASE)
_MOVE = re.compile(r"\.(to|cuda|cpu|type_as|type)\(|device=")


def line_text(file: str | None, line: int | None) -> str:
    return linecache.getline(file, line).strip() if file and line else ""


def line_of_call(site: Site) -> str:
    """The text of the line that made the call, even if it is in a library."""
    place = site.library_frame or site
    return line_text(place.file, place.line)


def words_of(text: str) -> list[str]:
    """The words of the text in lower case, with `snake_case` and `camelCase` split."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", text)]


def spans(node: ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def _function_around(tree: ast.AST, line: int) -> ast.AST:
    around = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and spans(node, line)]
    return around[-1] if around else tree


@best_effort(None)
def constructor_before(site: Site, anywhere_in_file: bool) -> Site | None:
    """The nearest call of `from_numpy` or a legacy constructor, neither of which reaches a torch function mode."""
    if not site.file or not site.line:
        return None
    first = getattr(_function_around(syntax_of_file(site.file), site.line), "lineno", 1)
    calls = [at for at, text in enumerate(linecache.getlines(site.file), 1) if _UNOBSERVED_CONSTRUCTOR.search(text)]
    nearby = [at for at in calls if first <= at <= site.line] or (calls if anywhere_in_file and len(calls) == 1 else [])
    return Site(site.file, nearby[-1]) if nearby else None


@best_effort(())
def edits_in_place_after(site: Site) -> tuple[Site, ...]:
    """The later lines of the same function that may overwrite a tensor."""
    if not site.file or not site.line:
        return ()
    nodes = ast.walk(_function_around(syntax_of_file(site.file), site.line))
    lines = {node.lineno for node in nodes if isinstance(node, ast.stmt | ast.expr) and _may_edit_in_place(node)}
    return tuple(Site(site.file, line) for line in sorted(lines) if line > site.line)


def _may_edit_in_place(node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute):
        return node.attr.endswith("_") and not node.attr.startswith("_")
    return isinstance(node, ast.AugAssign) or (isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store))


@best_effort(None)
def assignment_of(owner: nn.Module | None, attribute: str) -> Site | None:
    """The first line of the owner's class that assigns `self.name`."""
    for cls in type(owner).__mro__:
        for function in filter(inspect.isfunction, vars(cls).values()):
            code = getattr(inspect.unwrap(function), "__code__", function.__code__)
            for instruction in dis.get_instructions(code) if attribute in code.co_names else ():
                if instruction.opname == "STORE_ATTR" and instruction.argval == attribute and instruction.positions:
                    return Site(code.co_filename, instruction.positions.lineno)
    return None


@best_effort(True)
def moved_behind_device_test(sites: Iterable[Site], attribute: str | None) -> bool:
    """Whether code that runs only on a GPU moves the attribute, or a variable that one of these lines names."""
    for file, line in {(site.file, site.line) for site in sites}:
        if not file or not line:
            continue
        tree, text = syntax_of_file(file), line_text(file, line)
        if "Tensor" in text and re.search(r"cuda\.\w*Tensor", ast.unparse(tree)):
            return True
        if attribute and attribute in set(_guarded_names(tree)):
            return True
        if set(re.findall(r"\w+", text)) & set(_guarded_names(_function_around(tree, line))):
            return True
    return False


def _guarded_names(scope: ast.AST) -> Iterator[str]:
    """The last name in each `name.to(...)` or `name = ...` under a test of the device."""
    for branch in ast.walk(scope):
        test = ast.unparse(branch.test) if isinstance(branch, ast.If | ast.IfExp) else ""
        if any(map(_DEVICE_WORD.fullmatch, words_of(test))):
            for node in ast.walk(branch):
                if isinstance(node, ast.Assign) and _MOVE.search(ast.unparse(node.value)):
                    yield from (name for target in node.targets for name in re.findall(r"\w+$", ast.unparse(target)))
                elif isinstance(node, ast.Attribute) and _MOVE.fullmatch(f".{node.attr}("):
                    yield from re.findall(r"\w+$", ast.unparse(node.value))


def _code_behind(owner: Any, method: str) -> list[CodeType]:
    """The method's code, and that of the user's methods and function attributes that it names."""
    names, found, own = [method], [], getattr(owner, "__dict__", {})
    for name in names:
        function = own[name] if name in own else getattr(type(owner), name, None)
        code = getattr(inspect.unwrap(function), "__code__", None) if inspect.isfunction(function) else None
        if code is not None and (name == method or is_users(function)):
            found.append(code)
            names += [used for used in code.co_names if used not in names]
    return found


@best_effort(())
def words_in(owner: Any, method: str) -> tuple[str, ...]:
    """The attribute names and string constants that a method uses."""
    words = (word for code in _code_behind(owner, method) for word in (*code.co_names, *code.co_consts))
    return tuple(word for word in words if isinstance(word, str))


@best_effort(True)
def is_used_under_a_condition(site: Site) -> bool:
    """Whether a branch of the same function adds, returns or backpropagates the variable that this line assigns."""
    if not site.file or not site.line:
        return False
    function = _function_around(syntax_of_file(site.file), site.line)
    assignments = (node for node in ast.walk(function) if isinstance(node, ast.Assign) and spans(node, site.line))
    names = {name for node in assignments for target in node.targets for name in _names_in(target)} - {"self"}
    for branch in ast.walk(function):
        if isinstance(branch, ast.IfExp | ast.BoolOp) and names & _names_in(branch):
            return True
        if isinstance(branch, ast.If) and not spans(branch, site.line):
            uses = (
                node
                for node in ast.walk(branch)
                if isinstance(node, ast.Assign | ast.AugAssign | ast.Return | ast.Expr)
            )
            if any(names & _names_in(use) and not _LOGGING.search(ast.unparse(use)) for use in uses):
                return True
    return False


def _names_in(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


@best_effort(True)
def branches_on_training(module: nn.Module) -> bool:
    """Whether the module's `forward` branches on `self.training`, as opposed to passing it to a dropout."""
    return bool(_training_tests(module))


@best_effort(True)
def computes_otherwise_in_training(module: nn.Module) -> bool:
    """Whether it has such a branch for more than dropout or checkpointing, as a detector has for its loss."""
    for code, line in [] if "Drop" in type(module).__name__ else _training_tests(module):
        nodes = ast.walk(syntax_of(code) or ast.parse(""))
        statements = [node for node in nodes if isinstance(node, ast.stmt) and spans(node, line)]
        text = ast.unparse(max(statements, key=lambda node: node.lineno)) if statements else ""
        if "loss" in text.lower() or not _REGULARIZER.search(text):
            return True
    return False


def _training_tests(module: nn.Module) -> list[tuple[CodeType, int]]:
    """The code and the lines at which the module's `forward` tests `self.training`."""
    found = []
    for code in _code_behind(module, "forward"):
        instructions = dis.get_instructions(code) if "training" in code.co_names else ()
        for load, following in itertools.pairwise(one for one in instructions if one.opname != "EXTENDED_ARG"):
            is_test = any(word in following.opname for word in ("JUMP", "TO_BOOL", "UNARY_NOT", "COPY"))
            if load.argval == "training" and load.opname == "LOAD_ATTR" and is_test:
                found.append((code, (load.positions and load.positions.lineno) or 0))
    return found
