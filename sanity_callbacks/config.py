"""Settles the options of one audit from the code, the command line, the environment and the config file."""

import difflib
import json
import os
import re
import tomllib
from typing import Any, NamedTuple

from sanity_callbacks import config_search
from sanity_callbacks.config_search import CONFIG_VARIABLE, SHARED_FILE, SIZE_LIMIT, SWITCH_VARIABLE
from sanity_callbacks.options import DEFINITIONS, ConfigError, Options, checked_options, given_options

# How the command's flags reach the script and its child processes.
FLAGS_VARIABLE = "SANITY_CALLBACKS_FLAGS"

_TABLE = "sanity_callbacks"
_SWITCH_WORDS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


class Settings(NamedTuple):
    """Every option with its final value."""

    num_classes: int | None
    target: str | None
    ignore_index: int | None
    fail_on: str
    ignore: tuple[str, ...]
    batches: int
    scan_labels: bool
    rehearse_gpu: bool
    eager_audit: bool
    report_path: str | None
    enabled: bool


def settle(options: Options) -> Settings:
    defaults = {name: definition.default for name, definition in DEFINITIONS.items()}
    in_code = {} if switch() is False else given_options(options)
    return Settings(**defaults | outside_options() | in_code)


def outside_options() -> dict[str, Any]:
    """The options that are set outside the code."""
    switched = switch()
    if switched is False:  # the way out must work even when the config file is broken
        return {"enabled": False}
    flags = checked_options(json.loads(os.environ.get(FLAGS_VARIABLE) or "{}"), "command line: ")
    return file_options(find_file()) | ({"enabled": True} if switched else {}) | flags


def switch() -> bool | None:
    word = os.environ.get(SWITCH_VARIABLE, "").strip()
    if word and word.lower() not in _SWITCH_WORDS:
        raise ConfigError(f"the environment variable {SWITCH_VARIABLE} must be 0 or 1, not {word!r}")
    return _SWITCH_WORDS.get(word.lower())


def file_options(found: tuple[str, dict[str, Any]] | None) -> dict[str, Any]:
    path, table = found or ("", {})
    options = checked_options(table, f"{path}: ")
    if "report_path" in options:
        options["report_path"] = os.path.join(os.path.dirname(path), options["report_path"])
    return options


def find_file() -> tuple[str, dict[str, Any]] | None:
    for path in config_search.candidates():
        if (table := _our_table(path)) is not None:
            return path, table
        if os.environ.get(CONFIG_VARIABLE):
            raise ConfigError(f"{path}: named by {CONFIG_VARIABLE}, but has no [tool.{_TABLE}] table")
    return None


def _our_table(path: str) -> dict[str, Any] | None:
    document = _parse(path)
    shared = os.path.basename(path) == SHARED_FILE
    nested = []
    for key, tools in document.items():
        if key.lower() in ("tool", "tools") and isinstance(tools, dict):
            nested += (found := _named_tables(tools, path, f"{key}."))
            if found and key.lower() == "tools":
                raise ConfigError(f"{path}: unknown table [{key}.{_TABLE}]; did you mean [tool.{_TABLE}]?")
    bare = _named_tables(document, path, "")
    if shared and bare:
        raise ConfigError(f"{path}: the table [{_TABLE}] must be named [tool.{_TABLE}]")
    tables = nested + bare
    if len(tables) > 1:
        raise ConfigError(f"{path}: the options are in more than one table; keep one")
    if not tables:
        return None if shared else document
    if not shared and (stray := [key for key, value in document.items() if not isinstance(value, dict)]):
        raise ConfigError(f"{path}: {stray[0]!r} is outside the table that holds the other options")
    return tables[0]


def _named_tables(parent: dict[str, Any], path: str, prefix: str) -> list[dict[str, Any]]:
    tables = []
    for key, value in parent.items():
        name = key.lower().replace("-", "_")
        if name == _TABLE:
            if not isinstance(value, dict):
                raise ConfigError(f"{path}: {prefix}{key} must be a table, [{prefix}{key}]")
            tables.append(value)
        elif name.startswith("sanity") and difflib.SequenceMatcher(None, name, _TABLE).ratio() > 0.9:
            raise ConfigError(f"{path}: unknown table [{prefix}{key}]; did you mean [{prefix}{_TABLE}]?")
    return tables


def _parse(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            raw = file.read(SIZE_LIMIT + 1)
    except OSError as error:
        named = f" (named by {CONFIG_VARIABLE})" if os.environ.get(CONFIG_VARIABLE) else ""
        raise ConfigError(f"{path}{named}: cannot be read: {error.strerror}") from None
    if len(raw) > SIZE_LIMIT:
        raise ConfigError(f"{path}: refused, because it is larger than 1 MB")
    try:
        text = config_search.decode(raw)
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise ConfigError(f"{path}: line {line} is neither UTF-8 nor UTF-16; save the file as UTF-8") from None
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ConfigError(f"{path}: not valid TOML: it is nested too deeply") from None
    except ValueError as error:
        at = re.search(r"at line (\d+)", str(error))
        line_text = text.split("\n")[int(at[1]) - 1] if at else text.rstrip().rpartition("\n")[2]
        raise ConfigError(f"{path}: not valid TOML: {error}: {line_text.strip()[:120]!r}") from None
