"""Writes reports as JSON."""

import json
import os
import threading
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from sanity_callbacks.engine.outputs import Output, warn
from sanity_callbacks.report import Report

_RUNS_KEPT = 50  # beyond these, only runs with a finding that no other has


def path_for_rank(path: str, rank: int | None) -> Path:
    """Rank 0 writes to the path as given, and rank 1 to `report.rank1.json` beside it."""
    given = Path(path)
    return given.parent / f"{given.stem}.rank{rank}{given.suffix}" if rank and _stream_behind(given) is None else given


def _stream_behind(path: Path) -> int | Path | None:
    """An open descriptor or a device, if the path leads to one. Renaming over it would lose the log, or the device."""
    for descriptor in (1, 2, *([int(path.name)] if path.name.isdecimal() and path.parent.name == "fd" else [])):
        with suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return descriptor
    return path if path.is_char_device() or path.is_fifo() else None


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Replace the file in one move, so that a reader never sees half of it."""
    text = json.dumps(content, indent=2) + "\n"
    if (stream := _stream_behind(path)) is not None:
        with open(stream, "a", encoding="ascii", closefd=stream is path) as file:
            file.write(text)
        return
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.parent / f".{path.name}.{os.getpid()}.{threading.get_ident()}.tmp"
    try:
        draft.write_text(text, encoding="ascii")
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


class _Runs:
    """What each run of this process has last written to one file."""

    def __init__(self) -> None:
        self._stored: dict[object, dict[str, Any]] = {}  # oldest first; read from copies, as threads may share it

    def beside(self, run: object, latest: dict[str, Any]) -> dict[str, Any]:
        """The file's content, now that this run has this to say."""
        is_new = run not in self._stored
        self._stored[run] = {name: value for name, value in latest.items() if name != "class_counts"}
        if is_new:
            self._drop_repeats()
        earlier = [stored for other, stored in self._stored.copy().items() if other is not run]
        return latest | {"earlier_runs": earlier} if earlier else latest

    def _drop_repeats(self) -> None:
        """Otherwise a long sweep would write an ever longer file."""
        found = {run: _findings_in(stored) for run, stored in self._stored.copy().items()}
        runs_with = Counter(finding for findings in found.values() for finding in findings)
        for run in list(found)[: -_RUNS_KEPT - 1]:
            if all(runs_with[finding] > 1 for finding in found[run]):
                runs_with.subtract(found[run])
                self._stored.pop(run, None)


def _findings_in(stored: dict[str, Any]) -> set[tuple[Any, ...]]:
    told = (*stored["findings"], *stored.get("remarks", ()))
    return {(found["code"], found["file"], found["line"], found["message"]) for found in told}


_runs_by_file: dict[str, _Runs] = {}


class ReportFile(Output):
    """Keeps `report_path` up to date, without losing what the process's earlier runs wrote there."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._has_warned = False

    def changed(self, report: Report) -> None:
        try:
            path, content = path_for_rank(self._path, report.rank), report.to_dict()
            if _stream_behind(path) is None:  # a stream has the earlier runs already
                content = _runs_by_file.setdefault(os.path.realpath(path), _Runs()).beside(self, content)
            write_json(path, content)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                warn(f"could not write the report to {self._path}: {error.strerror or error}")
