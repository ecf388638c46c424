"""Writes reports as JSON."""

import hashlib
import json
import os
import shutil
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from multiprocessing import current_process
from pathlib import Path
from typing import Any

from sanity_callbacks.outputs.base import Output
from sanity_callbacks.outputs.console import warn
from sanity_callbacks.report import Report

_RUNS_KEPT = 50  # beyond these, only runs with a finding that no other has
_LOCK_SECONDS = 5  # after which its holder is taken to have been killed
_LOADED_AT = time.time()
_run_numbers = count()

_Runs = dict[str, dict[str, Any]]  # what each run has last written to one file, by its id, oldest first
_runs_by_file: dict[tuple[int, Path], _Runs] = {}  # a forked worker starts with none of its parent's


def new_run_id() -> str:
    return f"{_job()}-{os.getpid()}-{next(_run_numbers)}"


def _job() -> str:
    """An id shared by a script and the workers that multiprocessing or joblib starts, which inherit its key."""
    return hashlib.sha256(bytes(current_process().authkey)).hexdigest()[:8]


def path_for_rank(path: str, rank: int | None) -> Path:
    """The path for this rank: as given for rank 0, and `report.rank1.json` beside it for rank 1."""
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
    draft = path.parent / f".{path.name}.{os.getpid()}.{threading.get_ident()}.tmp"
    try:
        draft.write_text(text, encoding="ascii")
        with suppress(OSError):  # there is no earlier file, whose permissions would be kept
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Lock the report against other processes and threads that write it."""
    from filelock import SoftFileLock, Timeout  # it leaves no file behind

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = SoftFileLock(path.parent / f".{path.name}.lock")
    try:
        lock.acquire(_LOCK_SECONDS, poll_interval=0.005)
    except Timeout:
        Path(lock.lock_file).unlink(missing_ok=True)
    try:
        yield
    finally:
        lock.release()


def _runs_beside_ours(path: Path) -> _Runs:
    """The file's runs from other processes of the same job, or from any running at the same time, by their id."""
    try:
        latest, is_recent = json.loads(path.read_bytes()), path.stat().st_mtime > _LOADED_AT
        by_id = {run["run"]["id"]: run for run in (*latest.pop("earlier_runs", ()), latest)}
        others = {key: run for key, run in by_id.items() if not key.startswith(f"{_job()}-{os.getpid()}-")}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):  # there is no report of ours
        return {}
    return {key: run for key, run in others.items() if is_recent or key.startswith(_job())}


def _merged(runs: _Runs, latest: dict[str, Any], others: _Runs) -> dict[str, Any]:
    """Store the latest run and the others in `runs`, and return the file's new content."""
    key, count_before = latest["run"]["id"], len(runs)
    if key not in runs:
        for run_id in (run_id for run_id in runs if run_id.rpartition("-")[0] == key.rpartition("-")[0]):
            _mark_as_survived(runs[run_id])
    for run_id, run in (others | {key: latest}).items():
        runs[run_id] = {name: value for name, value in run.items() if name not in ("class_counts", "class_names")}
    if len(runs) > count_before:
        _drop_repeats(runs)
    earlier = [stored for other, stored in runs.items() if other != key]
    return latest | {"earlier_runs": earlier} if earlier else latest


def _mark_as_survived(stored: dict[str, Any]) -> None:
    """Make a remark of a run's lack of memory, since its process has caught the error and begun another run."""
    if refusals := [found for found in stored["findings"] if found["code"] == "out-of-memory"]:
        stored["findings"] = [found for found in stored["findings"] if found not in refusals]
        stored["remarks"] = [*stored.get("remarks", ()), *(found | {"severity": "remark"} for found in refusals)]


def _drop_repeats(runs: _Runs) -> None:
    """Drop the old runs whose findings other runs have too, so that a long sweep keeps the file small."""
    found = {run: _findings_in(stored) for run, stored in runs.items()}
    runs_with = Counter(finding for findings in found.values() for finding in findings)
    for run in list(found)[: -_RUNS_KEPT - 1]:
        if all(runs_with[finding] > 1 for finding in found[run]):
            runs_with.subtract(found[run])
            runs.pop(run, None)


def _findings_in(stored: dict[str, Any]) -> set[tuple[Any, ...]]:
    reported = (*stored["findings"], *stored.get("remarks", ()))
    crashes = {(crash["error"], crash["file"], crash["line"]) for crash in filter(None, [stored.get("evidence")])}
    return {(found["code"], found["file"], found["line"], found["message"]) for found in reported} | crashes


class ReportFile(Output):
    """Keeps `report_path` up to date, without losing what earlier and parallel runs of the job wrote there."""

    def __init__(self, path: str) -> None:
        self._path = os.path.abspath(path)  # the run may change its directory
        self._has_warned = False

    def changed(self, report: Report) -> None:
        try:
            path, content = path_for_rank(self._path, report.rank), report.to_dict()
            if _stream_behind(path) is not None:  # a stream has the earlier runs already
                write_json(path, content)
                return
            with _locked(path := Path(os.path.realpath(path))):
                runs = _runs_by_file.setdefault((os.getpid(), path), {})
                write_json(path, _merged(runs, content, _runs_beside_ours(path)))
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                warn(f"could not write the report to {self._path}: {error.strerror or error}")
