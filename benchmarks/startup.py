"""What the entry point adds to `Trainer()`, imports included, when it is not enabled."""

import compileall
import subprocess
import sys
import tempfile
from pathlib import Path

from workloads import spread

import sanity_callbacks

PROBE = """
import time, lightning
from importlib.metadata import entry_points
(entry,) = entry_points(group="lightning.pytorch.callbacks_factory", name="sanity_callbacks")
for _ in range(2):
    start = time.perf_counter()
    assert entry.load()() == []
    print((time.perf_counter() - start) * 1e3)
"""
PROJECTS = {
    "a pyproject.toml without our table": '[project]\nname = "x"\ndependencies = ["sanity-callbacks"]\n',
    "our table, not enabled": "[tool.sanity_callbacks]\nbatches = 2\n",
}

if __name__ == "__main__":
    compileall.compile_dir(sanity_callbacks.__path__[0], quiet=1)  # as pip does when it installs
    for name, text in PROJECTS.items():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "pyproject.toml").write_text(text)
            runs = [subprocess.check_output([sys.executable, "-c", PROBE], cwd=folder).split() for _ in range(5)]
        first, later = (spread(list(map(float, times)), 1) for times in zip(*runs, strict=True))
        print(f"{name}: {first} ms for a process's first Trainer, {later} ms for the next")
