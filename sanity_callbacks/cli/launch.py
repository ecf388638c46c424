"""Starts the script in a Python of its own. All that it needs is in the environment, which its children inherit."""

import os
import subprocess
import sys
from pathlib import Path

from sanity_callbacks.config import FLAGS_VARIABLE
from sanity_callbacks.config_search import SWITCH_VARIABLE


def auditing_environment(flags: str) -> dict[str, str]:
    startup = str(Path(__file__).with_name("startup"))
    path = os.pathsep.join(filter(None, (startup, os.environ.get("PYTHONPATH"))))
    return {**os.environ, SWITCH_VARIABLE: "1", FLAGS_VARIABLE: flags, "PYTHONPATH": path}


def replace_process(command: list[str], environment: dict[str, str]) -> int:
    """Signals and the exit code are then the script's own."""
    if sys.platform == "win32":  # where exec returns to the shell at once
        return subprocess.call(command, env=environment)
    os.execve(command[0], command, environment)
