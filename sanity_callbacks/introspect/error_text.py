"""What an error's text and type say, and the part that a report may repeat, since an error may quote a row."""

import dis
import re
from collections.abc import Collection
from itertools import takewhile
from types import TracebackType

from torch import Tensor

from sanity_callbacks.authors import comes_from, is_users, module_of
from sanity_callbacks.introspect.containers import has_type
from sanity_callbacks.introspect.paths import DATA_SUFFIX, is_like_a_path, path_in
from sanity_callbacks.introspect.sites import entries_of
from sanity_callbacks.render import without_secrets

_LONGEST, _MOST_READ = 200, 20_000
_STEERING = re.compile(
    r"(Prun(e|ed|ing)|Stop(ped|ping)?|Exit|Quit|Skip(ped)?|Abort(ed)?|Cancel+ed|Interrupt(ed)?|Signal|Preempt(ed|ion)?"
    r"|Terminated?|Finished|Done|Reached|Converged)(?![a-z])"
)
_SUGGESTED_FIX = re.compile(
    r"\b[Pp]lease\b|(?:[.:]\s+|\()(?:Use|Try|Consider|Make sure|Call|Pass|Set|Install|You (?:should|can|need|must))\b"
)
_QUOTED_WORDS = re.compile(r"""(['"]).*[^\W\d].*""")  # from a quote on, unless only numbers follow
_QUOTED = re.compile(r"""(?<!\w)(['"])(.*?)(?:\1(?!\w)|$)""")

# One of these is in each of torch's shape errors.
SHAPE_WORDS = (
    *("shape", "size", "dimension", " dim", "0-d", "too many indices", "non-empty", "numel", "must be a matrix"),
    *("must be a 3d", "converted to scalar", "only one element", "more than one value", "with no values"),
    *("k out of range", "length of all samples"),
)
DTYPE_WORDS = (
    *("dtype", "scalar type", "not implemented for", "input type", "result type", "same type", "have the type"),
    "floating point",
)


def words_of_torch(error: BaseException) -> str | None:
    """The error's first line if torch or Python wrote it, else None. It is cut where it may quote the user's data."""
    *_, last = (None, *entries_of(error.__traceback__))
    if last is None:
        return None
    code = last.tb_frame.f_code
    is_from_a_library = not comes_from(type(error), "builtins", "torch")
    if is_from_a_library or code.co_filename.endswith((".pyx", ".pxi")):  # Cython's frames have no instructions
        return None
    if _is_raise_statement(last) and not module_of(last.tb_frame).startswith(
        "torch."
    ):  # `torch._check` quotes its caller
        return None
    line = text_of(error).strip().partition("\n")[0]
    if not isinstance(error, RuntimeError | OSError):
        return _QUOTED_WORDS.sub("...", line)[:_LONGEST]
    return without_secrets(_QUOTED.sub(_unless_free_text, line))[:_LONGEST]


def _unless_free_text(quotation: re.Match[str]) -> str:
    """Keep a quoted name, shape or path. An `OSError` quotes whatever was taken for a path."""
    quote, text = quotation.groups()
    is_plain = (
        re.fullmatch(r"[\w.:/\\<>-]*|[^a-zA-Z]*", text)
        or (is_like_a_path(text) and DATA_SUFFIX.search(text))
        or path_in(text)
    )
    return quotation[0] if is_plain else f"{quote}...{quote}"


def quoted(error: BaseException) -> str:
    """The error's type and any text that is safe to repeat, as in "IndexError: list index out of range"."""
    return ": ".join(filter(None, (type(error).__name__, words_of_torch(error))))


def contradicts(text: str, advice: str) -> bool:
    """Whether an error's text suggests a fix of its own, and the advice names none of the code in that fix."""
    if (edit := _SUGGESTED_FIX.search(text)) is None:
        return False
    named = {word for code in re.findall(r"`([^`]*)`", advice) for word in re.findall(r"[a-z_]\w{3,}", code)}
    return (named - {"torch", "tensor"}).isdisjoint(re.findall(r"\w+", text[edit.start() :]))


def explains_itself(error: BaseException) -> bool:
    """Whether a library has raised the error on purpose, with a fix of its own."""
    *_, last = (None, *entries_of(error.__traceback__))
    is_on_purpose = last is not None and _is_raise_statement(last) and not is_users(last.tb_frame)
    return is_on_purpose and _SUGGESTED_FIX.search(text_of(error)) is not None


def _is_raise_statement(entry: TracebackType) -> bool:
    return dis.opname[entry.tb_frame.f_code.co_code[entry.tb_lasti]] == "RAISE_VARARGS"


def steers_the_run(error: BaseException) -> bool:
    """Whether the exception is no failure: an interrupt, an exit, or a signal such as that of a pruned trial."""
    classes = type(error).__mro__
    names = [kind.__name__ for kind in takewhile(lambda kind: not comes_from(kind, "builtins"), classes)]
    base = classes[len(names)]
    is_generic = base in (Exception, StopIteration) or (
        base is RuntimeError and not classes[0].__name__.endswith("Error")
    )
    return not has_type(error, Exception) or (is_generic and any(map(_STEERING.search, names)))


def text_of(error: BaseException | None) -> str:
    """The start of the error's text, without any part that the user's own `__str__` or `__repr__` would write."""
    args = () if error is None else vars(BaseException)["args"].__get__(error)
    parts = [part for arg in args for part in (arg[:100] if type(arg) is tuple else [arg])]
    if is_users(type(error).__str__) or not all(map(_prints_plainly, parts)):
        return " ".join(arg for arg in args if type(arg) is str)[:_MOST_READ]
    try:
        return str(error)[:_MOST_READ]
    except Exception:  # a library's own `__str__`
        return ""


def _prints_plainly(value: object) -> bool:
    return not (is_users(type(value)) or (has_type(value, Collection) and not has_type(value, str | bytes | Tensor)))


def mentions(error: BaseException, *words: str) -> bool:
    """Whether the error's text holds one of these lower-case words."""
    text = text_of(error).lower()
    return any(word in text for word in words)
