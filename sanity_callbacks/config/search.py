"""Looks for the config file. Every `Trainer()` runs this, so it loads neither tomllib nor the options."""

import io
import json
import os

CONFIG_VARIABLE = "SANITY_CALLBACKS_CONFIG"
SWITCH_VARIABLE = "SANITY_CALLBACKS"
SWITCH_WORDS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
OWN_FILE = "sanity_callbacks.toml"
SHARED_FILE = "pyproject.toml"
SIZE_LIMIT = 1_000_000

_NAMES = (OWN_FILE, "sanity-callbacks.toml", SHARED_FILE)


def decode(raw: bytes, errors: str = "strict") -> str:
    """Decode text as editors and shells save it: UTF-8 or UTF-16, with or without a byte order mark, any newline."""
    return io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw), errors).read()


def candidates() -> list[str]:
    """The files that may hold our options, nearest first."""
    if named := os.environ.get(CONFIG_VARIABLE):
        return [os.path.abspath(os.path.expanduser(named))]
    try:
        folder = os.getcwd()
    except OSError:
        return []
    found = []
    while True:
        for name in _NAMES:
            path = os.path.join(folder, name)
            if os.path.isfile(path) and (name != SHARED_FILE or "sanity" in rough_text(path).lower()):
                found.append(path)
        folder, below = os.path.dirname(folder), folder
        if folder == below:
            return found


def rough_text(path: str) -> str:
    """The file's text, good enough to search for a word: bad bytes are replaced, and an unreadable file is empty."""
    try:
        with open(path, "rb") as file:
            return decode(file.read(16 * SIZE_LIMIT), errors="replace")
    except OSError:
        return ""
