"""Turns findings and reports into text."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sanity_callbacks.report import Finding, Report


def printable(text: str) -> str:
    """Escape control characters, so that a key or a file name can neither forge a line nor drive the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def short_path(file: str) -> str:
    """The path from the working directory, or from the folder of installed packages."""
    installed = file.rpartition(f"-packages{os.sep}")[2]
    try:
        return installed.removeprefix(os.getcwd() + os.sep)
    except OSError:
        return installed


def finding(found: Finding) -> str:
    lines = [f"{found.severity}[{found.code}]: {found.message}"]
    place = f"{short_path(found.file)}:{found.line}" if found.file else ""
    if where := " ".join(filter(None, (place, _moment(found)))):
        lines.append(f"  --> {where}")
    if found.source:
        lines.append(f"   | {found.source}")
    lines += [f"   = note: {note}" for note in found.notes]
    lines.append(f"   = help: {found.help}")
    return "\n".join(map(printable, lines))


def summary(audited: Report) -> str:
    """The one line that a healthy run prints."""
    done = [counted(count, f"{stage} batch", f"{stage} batches") for stage, count in audited.batches.items()]
    if audited.scanned_rows:
        done.append(f"the stored labels of {counted(audited.scanned_rows, 'row')}")
    if not done and not audited.findings:
        outcome = "nothing was audited"
    else:
        outcome = counted(len(audited.findings), "finding") if audited.findings else "no findings"
        outcome += f" in {counted(audited.checks, 'check')}" + (f" of {', '.join(done)}" if done else "")
    skipped = f"; skipped: {'; '.join(map(str, audited.skipped))}" if audited.skipped else ""
    return printable(f"sanity_callbacks: {outcome}{skipped}")


def report(audited: Report) -> str:
    return "\n\n".join([*map(finding, audited.findings), summary(audited)])


def _moment(found: Finding) -> str:
    parts = [
        found.stage and (found.stage if found.batch is None else f"{found.stage} batch {found.batch}"),
        found.dataloader and f"dataloader {found.dataloader}",
        found.rank is not None and f"rank {found.rank}",
    ]
    known = [part for part in parts if isinstance(part, str)]
    return f"({', '.join(known)})" if known else ""
