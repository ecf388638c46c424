"""Reads the command line. Only `explain` and `--ignore` load the rules, and torch with them."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from sanity_callbacks import __version__
from sanity_callbacks.cli import launch
from sanity_callbacks.config import settings
from sanity_callbacks.config.options import DEFINITIONS, ConfigError, checked_options, nearest, rule_code
from sanity_callbacks.config.search import CONFIG_VARIABLE, SWITCH_VARIABLE
from sanity_callbacks.render import printable, remark
from sanity_callbacks.session.callback import rule_codes

_COMMANDS = {
    "run": "run a script as Python would, with the audit in every Trainer and skorch net, or in its own loop",
    "check": "audit the first batches of the script's first fit, and stop; "
    "exits 0 if clean, 1 on findings, 2 if the audit could not be done",
}
_FLAGS = [name for name, option in DEFINITIONS.items() if name != "enabled" and option.kind is not dict]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sanity-callbacks", description="Audit the first batch of a training run.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        usage = "%(prog)s [options] (SCRIPT | -m MODULE) [ARGS ...]"
        command = commands.add_parser(name, help=summary, description=summary, usage=usage, allow_abbrev=False)
        for option in _FLAGS:
            _add_flag(command, option)
        command.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does")
        command.add_argument("script", nargs=argparse.REMAINDER, help="the script, and its own arguments")
    explain = commands.add_parser("explain", help="print a rule's page, or list the rules")
    explain.add_argument("--import", dest="module", help="a module with rules of your own, to import first")
    explain.add_argument("code", nargs="?")
    return parser


def _add_flag(command: argparse.ArgumentParser, name: str) -> None:
    definition = DEFINITIONS[name]
    flags = [f"--{name.replace('_', '-')}", *filter(None, [definition.short_flag])]
    reading: dict[type, dict[str, Any]] = {
        bool: {"action": argparse.BooleanOptionalAction},
        list: {"action": "append", "metavar": "CODES"},
    }
    command.add_argument(
        *flags, dest=name, help=definition.help, **reading.get(definition.kind, {"type": definition.kind})
    )


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    words = list(sys.argv[1:] if argv is None else argv)
    given, unknown = parser.parse_known_args(words)
    if unknown:
        spellings = [f"--{name.replace('_', '-')}" for name in _FLAGS]
        parser.error(f"unknown argument {unknown[0]!r}; {nearest(unknown[0].partition('=')[0], spellings)}")
    try:
        return _explain(given.code, given.module) if given.command == "explain" else _launch(given, words)
    except ConfigError as error:
        print(f"sanity-callbacks: error: {error}", file=sys.stderr)
        return 2


def _explain(code: str | None, module: str | None) -> int:
    from sanity_callbacks.rules import RULES, UNLOADED, pages

    for entry in UNLOADED:
        remark(printable(f"sanity-callbacks: skipped {entry}"))
    if module:
        sys.path.insert(0, os.getcwd())  # as `python -m` does
        try:
            import_module(module)
        except ImportError as error:
            raise ConfigError(f"cannot import {module!r}: {error}") from None
    if code is not None and rule_code(code) not in RULES:
        hint = "; for a rule that no entry point names, pass `--import MODULE`" * ("/" in code)
        raise ConfigError(f"unknown rule code {code!r}; {nearest(rule_code(code), RULES)}{hint}")
    print(pages.listing() if code is None else pages.page(RULES[rule_code(code)]))
    return 0


def _launch(given: argparse.Namespace, words: list[str]) -> int:
    if given.module is not None:
        program = words[words.index("-m") :] if given.module and "-m" in words else ["-m", *given.module, *given.script]
    else:
        program = given.script[1:] if given.script[:1] == ["--"] else given.script
    if program in ([], ["-m"]):
        raise ConfigError(f"`{given.command}` needs a script, or -m and a module")
    if program[0] != "-m" and not os.path.exists(program[0]):
        raise ConfigError(f"there is no script {program[0]!r}")
    flags = checked_options({name: value for name in _FLAGS if (value := getattr(given, name)) is not None}, rule_codes)
    if "report_path" in flags:  # the script may change its directory
        flags["report_path"] = os.path.abspath(flags["report_path"])
    if settings.switch() is False:
        if given.command == "check":
            raise ConfigError("nothing would be audited, because SANITY_CALLBACKS=0 is set")
        return launch.replace_process([sys.executable, *program], dict(os.environ))
    found = settings.find_file()
    settings.file_options(found, rule_codes)  # a bad file is reported before the script starts
    command = [*launch.auditing_python(), *program]
    environment = {**os.environ, SWITCH_VARIABLE: "1", settings.FLAGS_VARIABLE: json.dumps(flags)}
    if found:  # it still holds if the script changes its directory
        environment[CONFIG_VARIABLE] = found[0]
    if given.command == "run":
        return launch.run(command, environment)
    from sanity_callbacks.cli.check import check

    return check(command, environment)
