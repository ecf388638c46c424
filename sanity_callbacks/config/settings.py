"""Settles the options of one audit from the code, the command line, the environment and the config file."""

import difflib
import json
import os
import re
import tomllib
from typing import Any, NamedTuple

from sanity_callbacks.config import search
from sanity_callbacks.config.file_ignores import FileIgnore
from sanity_callbacks.config.options import (
    DEFINITIONS,
    ConfigError,
    Options,
    RuleCodes,
    canonical_names,
    checked_options,
    given_options,
    is_off,
    option_name,
)
from sanity_callbacks.config.search import CONFIG_VARIABLE, SHARED_FILE, SIZE_LIMIT, SWITCH_VARIABLE, SWITCH_WORDS

# How the command's flags reach the script and its child processes.
FLAGS_VARIABLE = "SANITY_CALLBACKS_FLAGS"

_TABLE = "sanity_callbacks"
_OUR_HEADER = r"""(?im)^[ \t]*(\[|[\[ \t"']*tools?[ \t"']*\.)[ \t"']*sanity[-_]?call"""


class Settings(NamedTuple):
    """Every option with its final value."""

    num_classes: int | None
    target: str | None
    ignore_index: int | None
    fail_on: str
    ignore: tuple[str, ...]
    per_file_ignores: tuple[FileIgnore, ...]
    batches: int
    audit_batch: str | None
    scan_labels: bool
    rehearse_gpu: bool
    eager_audit: bool
    report_path: str | None
    print_table: bool
    enabled: bool


def settle(options: Options, rule_codes: RuleCodes) -> Settings:
    defaults: dict[str, Any] = {name: definition.default for name, definition in DEFINITIONS.items()}
    off = Settings(**defaults)._replace(enabled=False)
    if is_off(options):  # the way out must work even when the config file is broken
        return off
    switched, found = switch(), find_file()
    if not (options.enabled or switched) and _says_enabled(found) is False:
        return off
    flags = checked_options(json.loads(os.environ.get(FLAGS_VARIABLE) or "{}"), rule_codes, "command line: ")
    outside: dict[str, Any] = file_options(found, rule_codes) | ({"enabled": True} if switched else {}) | flags
    values = defaults | outside | given_options(options, rule_codes)
    root = os.path.dirname(found[0]) if found and options.per_file_ignores is None else os.curdir
    by_pattern = dict(values.pop("per_file_ignores")).items()
    ignores = tuple(FileIgnore(pattern, codes, os.path.abspath(root)) for pattern, codes in by_pattern)
    return Settings(**values, per_file_ignores=ignores)


def is_enabled_outside() -> bool:
    """Whether the environment or the config file turns the audit on. Other values are checked once it starts."""
    switched = switch()
    return bool(_says_enabled(find_file())) if switched is None else switched


def _says_enabled(found: tuple[str, dict[str, Any]] | None) -> bool | None:
    """The file's `enabled`, or None. Unless it is false, an unknown key raises, since it may be this one misspelt."""
    path, table = found or ("", {})
    switches = {key: value for key, value in table.items() if key.strip().lower() == "enabled"}
    is_enabled: bool | None = checked_options(switches, tuple, f"{path}: ").get("enabled")
    if is_enabled is not False:
        canonical_names(table, f"{path}: ")
    return is_enabled


def switch() -> bool | None:
    word = os.environ.get(SWITCH_VARIABLE, "").strip()
    if word and word.lower() not in SWITCH_WORDS:
        raise ConfigError(f"the environment variable {SWITCH_VARIABLE} must be 0 or 1, not {word!r}")
    return SWITCH_WORDS.get(word.lower())


def file_options(found: tuple[str, dict[str, Any]] | None, rule_codes: RuleCodes) -> dict[str, Any]:
    path, table = found or ("", {})
    options = checked_options(table, rule_codes, f"{path}: ")
    if "report_path" in options:
        options["report_path"] = os.path.join(os.path.dirname(path), options["report_path"])
    return options


def find_file() -> tuple[str, dict[str, Any]] | None:
    for path in search.candidates():
        if (table := _our_table(path)) is not None:
            return path, table
        if os.environ.get(CONFIG_VARIABLE):
            raise ConfigError(f"{path}: named by {CONFIG_VARIABLE}, but has no [tool.{_TABLE}] table")
    return None


def _our_table(path: str) -> dict[str, Any] | None:
    shared = os.path.basename(path) == SHARED_FILE
    try:
        document = _parse(path)
    except ConfigError:
        if shared and not os.environ.get(CONFIG_VARIABLE) and not re.search(_OUR_HEADER, search.rough_text(path)):
            return None  # a broken file that only mentions us is somebody else's to complain of
        raise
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
    stray = [key for key, value in document.items() if not isinstance(value, dict) or option_name(key) in DEFINITIONS]
    if stray and not shared:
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
        text = search.decode(raw)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ConfigError(f"{path}: line {line} is neither UTF-8 nor UTF-16; save the file as UTF-8") from None
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ConfigError(f"{path}: not valid TOML: it is nested too deeply") from None
    except ValueError as error:
        at = re.search(r"at line (\d+)", str(error))
        line_text = text.split("\n")[int(at[1]) - 1] if at else text.rstrip().rpartition("\n")[2]
        raise ConfigError(f"{path}: not valid TOML: {error}: {line_text.strip()[:120]!r}") from None
