"""Marks the user's line in a pull request, through the workflow commands of GitHub Actions."""

import os
from collections.abc import Iterable
from pathlib import Path

from sanity_callbacks.render import printable
from sanity_callbacks.report import Finding

_IN_TEXT = str.maketrans({"%": "%25", "\n": "%0A"})
_IN_PROPERTIES = str.maketrans({"%": "%25", ":": "%3A", ",": "%2C"})


def annotate(findings: Iterable[Finding]) -> None:
    """Print an annotation for each finding, under GitHub Actions only. What several ranks found is printed once."""
    if os.environ.get("GITHUB_ACTIONS") == "true":
        for command in dict.fromkeys(map(_command, findings)):
            print(f"\n{command}")  # it has to begin a line, and the script may have left half of one


def _command(finding: Finding) -> str:
    properties = {"file": finding.file and _from_workspace(finding.file), "line": finding.line, "title": finding.code}
    known = {name: printable(str(value)) for name, value in properties.items() if value}
    listed = ",".join(f"{name}={value.translate(_IN_PROPERTIES)}" for name, value in known.items())
    lines = [finding.message, *(f"note: {note}" for note in finding.notes)]
    lines += [f"help: {finding.help}"] if finding.help else []
    text = "\n".join(map(printable, lines))
    return f"::{finding.severity} {listed}::{text.translate(_IN_TEXT)}"


def _from_workspace(file: str) -> str:
    """The file's path from the repository's root, which is how GitHub finds it."""
    path, workspace = Path(file).resolve(), Path(os.environ.get("GITHUB_WORKSPACE", ".")).resolve()
    return (path.relative_to(workspace) if path.is_relative_to(workspace) else path).as_posix()
