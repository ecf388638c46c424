"""Finds the config file. Every `Trainer()` runs this, enabled or not, so it imports and parses nothing."""

import codecs
import os
import re

CONFIG_VARIABLE = "SANITY_CALLBACKS_CONFIG"
SWITCH_VARIABLE = "SANITY_CALLBACKS"
OWN_FILE = "sanity_callbacks.toml"
SHARED_FILE = "pyproject.toml"
SIZE_LIMIT = 1_000_000

_NAMES = (OWN_FILE, "sanity-callbacks.toml", SHARED_FILE)
# A header or a dotted key that may be ours. A mention in a comment or among the dependencies is neither.
_OUR_TABLE = r"""(?imx) ^[ \t]* (
    (\[+ | \[*[ \t]*["']?tools?["']?[ \t]*\.) [ \t]*["']? sanity[-_]?call
    | \[[ \t]*tool[ \t]*] [^[]* sanity[-_]?call
    | tool[ \t]*= .* sanity[-_]?call
)"""


def decode(raw: bytes, errors: str = "strict") -> str:
    """Text as editors and shells save it: UTF-8 or UTF-16, with or without a byte order mark, any line ending."""
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0" in raw[:2]:
        encoding = "utf-16-be" if raw[0] == 0 else "utf-16-le"
    else:
        encoding = "utf-8"
    return raw.decode(encoding, errors).lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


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
            if os.path.isfile(path) and (name != SHARED_FILE or _mentions_our_table(path)):
                found.append(path)
        folder, below = os.path.dirname(folder), folder
        if folder == below:
            return found


def _mentions_our_table(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            text = decode(file.read(16 * SIZE_LIMIT), errors="replace")
    except OSError:
        return False
    return "sanity" in text.lower() and re.search(_OUR_TABLE, text) is not None
