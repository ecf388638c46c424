"""`sanity-callbacks check`: waits for the reports of the script's first fit, ends the script, and gives the verdict."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from sanity_callbacks import gate
from sanity_callbacks.report import Report

CLEAN, FINDINGS, NOT_AUDITED = 0, 1, 2


def check(command: list[str], environment: dict[str, str]) -> int:
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="sanity-callbacks-", ignore_cleanup_errors=True) as folder:
        # In a session of its own, so that its ranks and loader workers can be ended with it.
        script = subprocess.Popen(command, env=environment | {gate.FOLDER_VARIABLE: folder}, start_new_session=True)
        try:
            while script.poll() is None and not _is_settled(_entries(folder)):
                time.sleep(0.05)
        except KeyboardInterrupt:
            return 128 + signal.SIGINT
        finally:
            exit_code = script.poll()
            entries = _entries(folder)
            _end(script)
    return _verdict(entries, exit_code)


def _entries(folder: str) -> list[dict[str, Any]]:
    entries = []
    for path in sorted(Path(folder).glob("*.json")):
        with suppress(FileNotFoundError):  # it has just been withdrawn
            entries.append(json.loads(path.read_text()))
    return entries


def _is_settled(entries: list[dict[str, Any]]) -> bool:
    fits = {entry["state"] for entry in entries if entry["task"] == "fit"}
    return fits == {gate.FINISHED} or any(entry["state"] == gate.FAILED for entry in entries)


def _end(script: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        if sys.platform == "win32":
            script.kill()
        else:
            os.killpg(script.pid, signal.SIGKILL)
    script.wait()


def _verdict(entries: list[dict[str, Any]], exit_code: int | None) -> int:
    reports = sorted((Report.from_dict(entry["report"]) for entry in entries), key=lambda report: report.rank or 0)
    if texts := dict.fromkeys(str(report) for report in reports if report.findings):
        print("\n\n".join(texts), file=sys.stderr)
        return FINDINGS
    audited = [report for report in reports if report.batches]
    if exit_code or any(entry["state"] == gate.FAILED for entry in entries):
        problem = "the audit could not be completed, for the reason above"
    elif not audited:
        problem = "nothing was audited: no Trainer or skorch net ran a batch with the audit enabled"
    else:
        print(max(audited, key=lambda report: "train" in report.batches))
        return CLEAN
    print(f"sanity-callbacks: {problem}", file=sys.stderr)
    return NOT_AUDITED
