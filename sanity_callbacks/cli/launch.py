"""Starts the script in a Python of its own. All that it needs is in the environment, which its children inherit."""

import os
import subprocess
import sys
import tempfile
from contextlib import suppress

from sanity_callbacks.outputs.run_marker import MARKER_VARIABLE
from sanity_callbacks.render import NO_RUN_SEEN

_HOOK = "_sanity_callbacks_hook"


def auditing_python() -> list[str]:
    """The command for a Python with our start-up hook. A .pth file is not read from a folder on PYTHONPATH."""
    return [sys.executable] if _HOOK in sys.modules else [sys.executable, "-m", "sanity_callbacks.cli.with_hook"]


def run(command: list[str], environment: dict[str, str]) -> int:
    """Run the script with a marker file, from which its process tells at exit whether anything was audited."""
    with suppress(OSError):  # no place for the file is no reason not to train
        descriptor, marker = tempfile.mkstemp(prefix="sanity-callbacks-")
        os.close(descriptor)
        environment = environment | {MARKER_VARIABLE: f"{os.getpid()}:{marker}"}
    try:
        return replace_process(command, environment)
    finally:  # reached only where the script got a process of its own
        with suppress(OSError, KeyError):
            os.unlink(environment[MARKER_VARIABLE].partition(":")[2])
            print(f"sanity-callbacks: {NO_RUN_SEEN}", file=sys.stderr)


def replace_process(command: list[str], environment: dict[str, str]) -> int:
    """Replace this process with the command, so that signals and the exit code are the script's own."""
    if sys.platform == "win32":  # where exec returns to the shell at once
        return subprocess.call(command, env=environment)
    os.execve(command[0], command, environment)
