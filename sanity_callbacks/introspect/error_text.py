"""The part of an error's text that a report may repeat. Reports are shared, and an error may quote a row."""

import dis
import re

from sanity_callbacks.authors import comes_from, module_of
from sanity_callbacks.introspect.sites import entries_of

_LONGEST = 200
_SUGGESTED_FIX = re.compile(
    r"\b[Pp]lease\b|(?:[.:]\s+|\()(?:Use|Try|Consider|Make sure|Call|Pass|Set|Install|You (?:should|can|need|must))\b"
)
_QUOTED_WORDS = re.compile(r"""(['"]).*[^\W\d].*""")  # from a quote on, unless only numbers follow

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
    is_raise_statement = dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    is_from_a_library = not comes_from(type(error), "builtins", "torch")
    if is_from_a_library or code.co_filename.endswith((".pyx", ".pxi")):  # Cython's frames have no instructions
        return None
    if is_raise_statement and not module_of(last.tb_frame).startswith("torch."):  # `torch._check` quotes its caller
        return None
    line = str(error).strip().partition("\n")[0]
    return (line if isinstance(error, RuntimeError | OSError) else _QUOTED_WORDS.sub("...", line))[:_LONGEST]


def quoted(error: BaseException) -> str:
    """The error's type and any text that is safe to repeat, as in "IndexError: list index out of range"."""
    return ": ".join(filter(None, (type(error).__name__, words_of_torch(error))))


def contradicts(text: str, advice: str) -> bool:
    """Whether an error's text suggests a fix of its own, and the advice names none of the code in that fix."""
    if (edit := _SUGGESTED_FIX.search(text)) is None:
        return False
    named = {word for code in re.findall(r"`([^`]*)`", advice) for word in re.findall(r"[a-z_]\w{3,}", code)}
    return (named - {"torch", "tensor"}).isdisjoint(re.findall(r"\w+", text[edit.start() :]))


def mentions(error: BaseException, *words: str) -> bool:
    """Whether the error's text holds one of these lower-case words."""
    try:
        text = str(error).lower()
    except Exception:  # the user's own `__str__`
        return False
    return any(word in text for word in words)
