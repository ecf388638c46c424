"""Small pieces of text that messages share."""

import math
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

NOTHING_AUDITED = "nothing was audited"
NO_RUN_SEEN = f"{NOTHING_AUDITED}: no Trainer, skorch net or training loop ran a batch with the audit enabled"

_SECRET_NAME = r"(\b|auth_|access_|hf_|hub_|api_)token|password|secret|(api|secret|access)_?key"
_SECRETS = [  # each matches what goes before the secret as a group, and then the secret
    re.compile(r"(\w:/+)[^\s/@]+(?=@)"),
    re.compile(r"(\S\?)[\w%.-]+=[^\s'\"`),;]*"),
    re.compile(rf"""((?:{_SECRET_NAME})['"]?\s*[=:]=?\s*[bfr]?['"])[^'"]+""", re.IGNORECASE),
]


def printable(text: str) -> str:
    """Escape control characters, so that a key or a file name can neither forge a line nor drive the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def without_secrets(text: str) -> str:
    """Mask an address's user, password and query, and a string that is given to a name such as `token`."""
    for secret in _SECRETS:
        text = secret.sub(r"\1...", text)
    return text


def remark(text: str) -> None:
    """Print a line to stderr, since a script's stdout may be its result."""
    with suppress(OSError, ValueError, AttributeError):  # the stream is closed, or there is none
        sys.stderr.write(f"{text}\n")


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def joined(words: Sequence[str], conjunction: str = "and") -> str:
    """Join words as a sentence does, as in "a, b and c"."""
    return f"{', '.join(words[:-1])} {conjunction} {words[-1]}" if len(words) > 1 else "".join(words)


def number(value: float) -> str:
    return str(int(value)) if math.isfinite(value) and value == int(value) and abs(value) < 1e15 else f"{value:.4g}"


def amount(size: float) -> str:
    """A number of bytes, as in "1.5 GiB"."""
    power = min(max(int(size).bit_length() - 1, 0) // 10, 6)
    value = size / 1024**power
    return f"{value:.{3 if value < 999.5 else 4}g} {('bytes', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB', 'EiB')[power]}"


def ipython_shell() -> Any:
    """The running shell or notebook kernel, if there is one."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython() if get_ipython else None


def cell_name(file: str) -> str | None:
    """The name of a notebook cell, as in "Cell In[3]", if IPython made up this file name for one."""
    name_of = getattr(getattr(ipython_shell(), "compile", None), "format_code_name", None)  # since IPython 8.5
    return " ".join(words) if name_of and (words := name_of(file)) else None


def short_path(file: str) -> str:
    """The path from the working directory, or from the folder of installed packages, or the name of the cell."""
    installed = file.rpartition(f"-packages{os.sep}")[2]
    try:
        return cell_name(file) or installed.removeprefix(os.getcwd() + os.sep)
    except OSError:
        return installed


def place(file: str, line: int | None) -> str:
    """A source location, as in "train.py:42" or "Cell In[3], line 5"."""
    return f"{cell}, line {line}" if (cell := cell_name(file)) else f"{short_path(file)}:{line}"


def split_name(stage: str) -> str:
    """The word for a stage's data, such as "training" in "the training data"."""
    return {"train": "training", "predict": "prediction"}.get(stage, stage)


def missing_framework(extra: str, name: str, packages: str) -> ImportError:
    advice = f"install this package with its `{extra}` extra (sanity-callbacks[{extra}]), or `pip install {packages}`"
    return ImportError(f"sanity_callbacks.{extra} needs {name}: {advice}")


def affected(count: int, among: str) -> str:
    """A count of bad entries, as in "3 of 32 labels are affected"."""
    return f"{count} of {among} {'is' if count == 1 else 'are'} affected"
