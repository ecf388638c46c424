"""The options, each defined once for the callbacks, `audit()`, the config file and the command line."""

import difflib
import functools
import inspect
import operator
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, TypeVar

from sanity_callbacks.config.search import SWITCH_VARIABLE, SWITCH_WORDS

_Holder = TypeVar("_Holder", bound="type[Options]")
RuleCodes = Callable[[], Iterable[str]]  # called only if a code is given, since the rules import torch
ALL_CODES = "all"  # in `per_file_ignores`
SEVERITY_LIMITS = ("warning", "error", "never")


class ConfigError(ValueError):
    """An option has an unknown name or a value that it cannot take."""


def nearest(word: str, known: Iterable[str]) -> str:
    """The hint that ends an error message: the closest valid spelling, or else all of them."""
    choices = list(known)
    close = difflib.get_close_matches(word.lower(), choices, n=1, cutoff=0.55)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(choices)}"


def option_name(spelling: str) -> str:
    return spelling.strip().lower().replace("-", "_")


def rule_code(spelling: str) -> str:
    return spelling.strip().lower().replace("_", "-")


def codes_listed_in(text: str) -> list[str]:
    return [rule_code(word) for word in re.findall(r"[^,\s]+", text)]


def _integer(value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ConfigError(f"must be a whole number, not {value!r}")
    return operator.index(value)


def _class_count(value: Any) -> int:
    if (count := _integer(value)) < 1:
        raise ConfigError(f"must be at least 1, not {count}")
    return count


def _batch_count(value: Any) -> int:
    if (count := _integer(value)) < 1 and count != -1:
        raise ConfigError(f"must be at least 1, or -1 for every batch, not {count}")
    return count


def _batch_numbers(value: Any) -> str:
    text = value.strip() if isinstance(value, str) else str(_integer(value))
    if not (found := re.fullmatch(r"([0-9]{1,15})(?:-([0-9]{1,15}))?", text)) or int(found[2] or text) < int(found[1]):
        raise ConfigError(f"must be a batch's number from 0, or a range such as '12-13', not {value!r}")
    return text


def _switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ConfigError(f"must be true or false, not {value!r}")
    return value


def _dotted_path(value: Any) -> str:
    path = str(value) if type(value) is int else value
    if not isinstance(path, str) or not all(path.split(".")):
        raise ConfigError(f"must be a dotted path into the batch, such as '1', 'labels' or '1.mask', not {value!r}")
    return path


def _severity_limit(value: Any) -> str:
    if (limit := str(value).strip().lower()) not in SEVERITY_LIMITS:
        raise ConfigError(f"cannot be {value!r}; {nearest(limit, SEVERITY_LIMITS)}")
    return limit


def _codes(value: Any) -> tuple[str, ...]:
    entries = list(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]
    if not all(isinstance(entry, str) for entry in entries):
        raise ConfigError(f"must be a rule code or a list of them, not {value!r}")
    return tuple(code for entry in entries for code in codes_listed_in(entry))


def _codes_by_pattern(value: Any) -> dict[str, tuple[str, ...]]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str | os.PathLike) and key for key in value):
        raise ConfigError(f"must map file patterns to rule codes, as in \"legacy/*\" = ['wrong-mode'], not {value!r}")
    for pattern, codes in value.items():
        if isinstance(codes, Mapping):  # TOML has split a bare `train.py` at its dot
            raise ConfigError(f"has a table under {pattern!r}; put a pattern that has a dot in quotes")
        if str(pattern).replace("-", "_") in DEFINITIONS:
            raise ConfigError(f"has the option {pattern!r} among its patterns; move it above that table's header")
    return {os.fspath(pattern): _codes(codes) for pattern, codes in value.items()}


def _file_path(value: Any) -> str:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or not path.strip() or "\0" in path:
        raise ConfigError(f"must be a file's path, not {value!r}")
    return os.path.expanduser(path)


class Definition(NamedTuple):
    """One option's default, validator, command-line type and help."""

    default: Any
    check: Callable[[Any], Any]
    kind: type  # how the command line reads it: bool, int, str or list. A dict has no flag.
    help: str
    short_flag: str | None = None


def _option(*definition: Any) -> Any:
    return field(default=None, metadata={"definition": Definition(*definition)})


def spell_checked(holder: _Holder) -> _Holder:
    """Make a misspelt keyword argument name the nearest option."""
    construct = holder.__init__

    @functools.wraps(construct)
    def checked(self: Any, *args: Any, **given: Any) -> None:
        known = [known.name for known in fields(holder)]
        for name in given:
            if name not in known:
                raise TypeError(f"{type(self).__name__} has no option {name!r}; {nearest(name, known)}")
        construct(self, *args, **given)

    holder.__init__ = checked  # type: ignore[method-assign]
    return holder


@spell_checked
@dataclass(kw_only=True, eq=False)
class Options:
    """Options as they were given. `None` means unset, which leaves the choice to the config file or the default."""

    num_classes: int | None = _option(None, _class_count, int, "require that a head has this many classes")
    target: str | int | None = _option(None, _dotted_path, str, "where the labels are in the batch: 1, labels, 1.mask")
    ignore_index: int | None = _option(None, _integer, int, "a label that the check of declared labels accepts")
    fail_on: str | None = _option("error", _severity_limit, str, "least severity that raises: warning, error or never")
    ignore: Sequence[str] | str | None = _option((), _codes, list, "rule codes to leave out")
    per_file_ignores: Mapping[str, Sequence[str] | str] | None = _option(
        (), _codes_by_pattern, dict, "rule codes to leave out in the files that match a pattern"
    )
    batches: int | None = _option(1, _batch_count, int, "batches to audit for each stage and dataloader; -1 for all")
    audit_batch: int | str | None = _option(
        None, _batch_numbers, str, "also audit this training batch, or a range: 12-13"
    )
    scan_labels: bool | None = _option(True, _switch, bool, "check the dataset's stored labels, ids and values too")
    rehearse_gpu: bool | None = _option(False, _switch, bool, "experimental: on a CPU, foresee GPU placement faults")
    eager_audit: bool | None = _option(False, _switch, bool, "run compiled code eagerly in the audited step")
    report_path: str | os.PathLike[str] | None = _option(None, _file_path, str, "write the report as JSON", "--report")
    print_table: bool | None = _option(False, _switch, bool, "print the table of the first batch, model and loss")
    enabled: bool | None = _option(True, _switch, bool, "whether to audit at all")

    def __post_init__(self) -> None:
        """Do nothing. A subclass that knows the rules checks the values here."""


DEFINITIONS: dict[str, Definition] = {option.name: option.metadata["definition"] for option in fields(Options)}


def lists_options(holder: _Holder) -> _Holder:
    """Add the options to the class's docstring."""
    rows = [f"    {name}: {option.help} (default: {option.default!r})" for name, option in DEFINITIONS.items()]
    heading = "Keyword Args:"
    holder.__doc__ = "\n".join([inspect.cleandoc(holder.__doc__ or ""), "", heading, *rows])
    return holder


def canonical_names(values: Mapping[str, Any], where: str = "") -> dict[str, str]:
    """Map each option's name to the key that spelt it. Raises for an unknown or repeated option."""
    names: dict[str, str] = {}
    for key in values:
        name = option_name(key)
        if name not in DEFINITIONS:
            raise ConfigError(f"{where}unknown option {key!r}; {nearest(name, DEFINITIONS)}")
        if names.setdefault(name, key) != key:
            raise ConfigError(f"{where}option {name!r} is given twice, in two spellings")
    return names


def checked_options(values: Mapping[str, Any], rule_codes: RuleCodes, where: str = "") -> dict[str, Any]:
    """Validate the values, and return them in their canonical form. `where` opens an error message."""
    checked = {}
    for name, key in canonical_names(values, where).items():
        try:
            checked[name] = DEFINITIONS[name].check(values[key])
            for code in _codes_in(name, checked[name]):
                if is_unknown_code(code, rule_codes()):
                    raise ConfigError(f"has the unknown rule code {code!r}; {nearest(code, rule_codes())}")
        except ConfigError as error:
            raise ConfigError(f"{where}option {key!r} {error}") from None
    return checked


def _codes_in(name: str, value: Any) -> Iterable[str]:
    if name == "per_file_ignores":
        return (code for codes in value.values() for code in codes if code != ALL_CODES)
    return value if name == "ignore" else ()


def is_unknown_code(code: str, known: Iterable[str]) -> bool:
    return code not in known and not _may_be_imported_later(code, known)


def _may_be_imported_later(code: str, known: Iterable[str]) -> bool:
    """Whether this is a plugin's `prefix/name` code, and no misspelling of one that is loaded."""
    prefix, slash, name = code.partition("/")
    names = [other.partition("/")[2] for other in known if other.startswith(prefix + slash)]
    return bool(slash) and not difflib.get_close_matches(name, names, cutoff=0.85)


def given_options(options: Options, rule_codes: RuleCodes) -> dict[str, Any]:
    given = {name: value for name in DEFINITIONS if (value := getattr(options, name)) is not None}
    return checked_options(given, rule_codes)


def is_off(options: Options) -> bool:
    """Whether the audit is off whatever else is set. Nothing is then read or checked, so nothing can raise."""
    return options.enabled is False or SWITCH_WORDS.get(os.environ.get(SWITCH_VARIABLE, "").strip().lower()) is False
