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

from sanity_callbacks.cli import github
from sanity_callbacks.outputs import check_channel
from sanity_callbacks.render import NO_RUN_SEEN, printable
from sanity_callbacks.report import BUG_IN, Report

CLEAN, FINDINGS, NOT_AUDITED = 0, 1, 2

_GRACE_SECONDS = 10
# The signals that end a process by default and can be caught.
_ENDING_SIGNALS = ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "VTALRM", "PROF", "XCPU", "ABRT", "BREAK")


def check(command: list[str], environment: dict[str, str]) -> int:
    received: list[int] = []
    for number in filter(None, (getattr(signal, f"SIG{name}", None) for name in _ENDING_SIGNALS)):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, frame: received.append(number))
    with tempfile.TemporaryDirectory(prefix="sanity-callbacks-", ignore_cleanup_errors=True) as parent:
        os.mkdir(folder := os.path.join(parent, "reports"))
        # In a group of its own, so that its ranks and loader workers can be ended with it.
        script = subprocess.Popen(
            command,
            env=environment | {check_channel.FOLDER_VARIABLE: folder},
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        try:
            while not received and script.poll() is None and not _is_settled(_entries(folder)):
                time.sleep(0.05)
        finally:
            exit_code = script.poll()
            entries = _entries(folder)
            _end(script)
            with suppress(OSError):  # in one move, so that a rank which is still writing cannot keep it there
                os.rename(folder, f"{folder}.read")
    return 128 + received[0] if received else _verdict(entries, exit_code)


def _entries(folder: str) -> list[dict[str, Any]]:
    entries = []
    for path in sorted(Path(folder).glob("*.json")):
        with suppress(FileNotFoundError):  # it has just been withdrawn
            entries.append(json.loads(path.read_text()))
    return entries


def _is_settled(entries: list[dict[str, Any]]) -> bool:
    fits = {entry["state"] for entry in entries if entry["task"] == "fit"}
    ends_all = any(entry["state"] in (check_channel.FAILED, check_channel.INTERRUPTED) for entry in entries)
    return fits == {check_channel.FINISHED} or ends_all


def _end(script: subprocess.Popen[bytes]) -> None:
    """End the script's process group, gently at first: a launcher such as torchrun has to end its ranks itself."""
    with suppress(OSError, subprocess.TimeoutExpired):
        if sys.platform == "win32":
            script.send_signal(signal.CTRL_BREAK_EVENT)
        else:
            os.killpg(script.pid, signal.SIGTERM)
        deadline = time.monotonic() + _GRACE_SECONDS
        script.wait(_GRACE_SECONDS)
        while sys.platform != "win32" and time.monotonic() < deadline:
            os.killpg(script.pid, 0)  # raises once the last child is gone
            time.sleep(0.02)
    with suppress(OSError):
        if sys.platform == "win32":
            subprocess.run(["taskkill", "/T", "/F", "/PID", str(script.pid)], capture_output=True)
        else:
            os.killpg(script.pid, signal.SIGKILL)
    script.wait()


def _verdict(entries: list[dict[str, Any]], exit_code: int | None) -> int:
    reports = sorted((Report.from_dict(entry["report"]) for entry in entries), key=lambda report: report.rank or 0)
    if texts := dict.fromkeys(str(report) for report in reports if report.findings):
        print("\n\n".join(texts), file=sys.stderr)
        github.annotate(finding for report in reports for finding in report.findings)
        return FINDINGS
    audited = [report for report in reports if report.batches]
    if exit_code or any(entry["state"] == check_channel.FAILED for entry in entries):
        problem = "the audit could not be completed, for the reason above"
    elif harms := [entry["harm"] for entry in entries if entry.get("harm")]:
        problem = printable(f"the audit could not be completed: before its second update, the script would {harms[0]}")
    elif bugs := [entry for report in reports for entry in report.skipped if entry.why.startswith(BUG_IN)]:
        problem = printable(f"the audit could not be completed: {bugs[0]}")
    elif any(entry.what == "audit_batch" for report in reports for entry in report.skipped):
        problem = "`check` ended the script before the batch that `audit_batch` names; use `sanity-callbacks run`"
    elif any(report.lacks_an_update for report in reports) and not any("train" in one.batches for one in reports):
        problem = "no training step was audited: the script computes a loss in train mode, and never backpropagates it"
    elif not audited:
        problem = NO_RUN_SEEN
    else:
        print(max(audited, key=lambda report: "train" in report.batches))
        if exit_code is None:  # the script was ended, and may have had more to do
            print("sanity-callbacks: audited the first fit only; `sanity-callbacks run` audits the whole script")
        return CLEAN
    print(f"sanity-callbacks: {problem}", file=sys.stderr)
    return NOT_AUDITED
