"""Questions that only the user's source can answer. Each gives "no" where the source cannot be had."""

import ast
import dis
import inspect
import linecache
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import CodeType
from typing import Any

from torch import nn

from sanity_callbacks.observe.sites import Site, is_users
from sanity_callbacks.options import rule_code

_IGNORE_COMMENT = re.compile(r"#\s*sanity:\s*ignore\s*\[([^]]*)]", re.IGNORECASE)
_UNSEEN_CONSTRUCTOR = re.compile(r"(from_numpy|Tensor)\(")
_DEVICE_TEST = re.compile(r"device|cuda|gpu|is_cpu|mps", re.IGNORECASE)
_IN_PLACE = re.compile(r"\w*[a-z]_|shuffle|pop|setdefault|next")
_MOVE = re.compile(r"\.(to|cuda|cpu|type_as|type)\(|device=")


def line_text(file: str | None, line: int | None) -> str:
    return linecache.getline(file, line).strip() if file and line else ""


def ignored_codes(text: str) -> set[str]:
    return {rule_code(code) for listed in _IGNORE_COMMENT.findall(text) for code in listed.split(",")}


def _tree(file: str) -> ast.AST:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return ast.parse("")


def _spans(node: ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def _function_around(tree: ast.AST, line: int) -> ast.AST:
    around = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and _spans(node, line)]
    return around[-1] if around else tree


def catches_errors(file: str, line: int) -> bool:
    """Whether the line is in the body of a `try` with a handler that could swallow an index error."""
    for node in ast.walk(_tree(file)):
        if isinstance(node, ast.Try) and any(_spans(statement, line) for statement in node.body):
            for handler in node.handlers:
                caught = ast.unparse(handler.type) if handler.type else "Exception"
                rethrows = isinstance(handler.body[-1], ast.Raise)
                if not rethrows and re.search(r"IndexError|LookupError|RuntimeError|Exception", caught):
                    return True
    return False


def constructor_before(site: Site, anywhere_in_file: bool) -> Site | None:
    """The nearest call of `from_numpy` or a legacy constructor, neither of which reaches a torch function mode."""
    if not site.file or not site.line:
        return None
    first = getattr(_function_around(_tree(site.file), site.line), "lineno", 1)
    calls = [at for at, text in enumerate(linecache.getlines(site.file), 1) if _UNSEEN_CONSTRUCTOR.search(text)]
    nearby = [at for at in calls if first <= at <= site.line] or (calls if anywhere_in_file and len(calls) == 1 else [])
    return Site(site.file, nearby[-1]) if nearby else None


def assignment_of(owner: nn.Module | None, attribute: str) -> Site | None:
    """The first line of the owner's class that assigns `self.name`."""
    for cls in type(owner).__mro__:
        for function in filter(inspect.isfunction, vars(cls).values()):
            code = getattr(inspect.unwrap(function), "__code__", function.__code__)
            for instruction in dis.get_instructions(code) if attribute in code.co_names else ():
                if instruction.opname == "STORE_ATTR" and instruction.argval == attribute and instruction.positions:
                    return Site(code.co_filename, instruction.positions.lineno)
    return None


def moved_behind_device_test(sites: Iterable[Site], attribute: str | None) -> bool:
    """Whether code that runs only on a GPU moves the attribute, or a variable that one of these lines names."""
    for file, line in {(site.file, site.line) for site in sites}:
        if not file or not line:
            continue
        tree, text = _tree(file), line_text(file, line)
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
        if isinstance(branch, ast.If | ast.IfExp) and _DEVICE_TEST.search(ast.unparse(branch.test)):
            for node in ast.walk(branch):
                if isinstance(node, ast.Assign) and _MOVE.search(ast.unparse(node.value)):
                    yield from (name for target in node.targets for name in re.findall(r"\w+$", ast.unparse(target)))
                elif isinstance(node, ast.Attribute) and _MOVE.fullmatch(f".{node.attr}("):
                    yield from re.findall(r"\w+$", ast.unparse(node.value))


def passes_keyword(function: Any, keyword: str) -> bool:
    def within(code: CodeType) -> bool:
        return any(
            within(constant) if isinstance(constant, CodeType) else isinstance(constant, tuple) and keyword in constant
            for constant in code.co_consts
        )

    code = getattr(inspect.unwrap(function), "__code__", None) if inspect.isfunction(function) else None
    return code is not None and is_users(function) and within(code)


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


def words_in(owner: Any, method: str) -> tuple[str, ...]:
    """The attribute names and string constants that a method uses."""
    words = (word for code in _code_behind(owner, method) for word in (*code.co_names, *code.co_consts))
    return tuple(word for word in words if isinstance(word, str))


def changes_state(owner: Any, method: str) -> bool:
    """Whether a method of the user's assigns to an attribute or an item, or works in place."""
    return is_users(type(owner)) and any(
        instruction.opname in ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE")
        or (instruction.opname == "BINARY_OP" and instruction.argrepr.endswith("="))
        or (instruction.opcode in dis.hasname and _IN_PLACE.fullmatch(instruction.argval))
        for code in _code_behind(owner, method)
        for instruction in dis.get_instructions(code)
    )


def touches_argument(method: Callable[..., Any], position: int, name: str) -> bool:
    """Whether a hook's body uses the argument that it gets at this position, or under this name."""
    with suppress(TypeError, ValueError, AttributeError):
        parameters = list(inspect.signature(method).parameters.values())
        named = [p for p in parameters if p.name == name] or parameters[position : position + 1]
        carriers = {p.name for p in named or parameters if named or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        for instruction in dis.get_instructions(inspect.unwrap(method).__code__):
            used = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
            is_variable = any(kind in instruction.opname for kind in ("FAST", "DEREF", "CELL"))
            if is_variable and carriers.intersection(used):
                return True
        return False
    return True
