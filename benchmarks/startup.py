"""What a fresh process pays once: the import of an adapter, and the first audit, which loads the engine and rules."""

import compileall
import gc
import json
import shutil
import subprocess
import sys
import tempfile
import time
import venv
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from statistics import median

PROCESSES = 3


def import_seconds(name):
    start = time.process_time()
    import_module(name)
    return time.process_time() - start


def probe(framework):
    """Runs in a process that has imported nothing yet."""
    seconds = {"framework": import_seconds(framework), "adapter": import_seconds(f"sanity_callbacks.{framework}")}
    from workloads import cpu_seconds, our_callbacks, step_times, tiny_mlp

    def fit(callbacks):
        start = cpu_seconds()
        step_times(framework, tiny_mlp, 2, callbacks)
        return cpu_seconds() - start

    fit([])  # what torch and the framework load on first use is not ours
    gc.freeze()
    plain = median(fit([]) for _ in range(9))
    seconds["first audit"] = fit(our_callbacks(framework)) - plain
    gc.freeze()
    seconds["warm audit"] = median(fit(our_callbacks(framework)) - fit([]) for _ in range(15))
    print(json.dumps(seconds))


def start_up_hook():
    from workloads import cpu_seconds, interleaved, ratios, show

    with tempfile.TemporaryDirectory() as folder:
        pythons = {}
        for name in ("plain", "hooked"):
            venv.create(Path(folder, name), symlinks=True)
            pythons[name] = Path(folder, name, "bin/python")
        (site,) = Path(folder).glob("hooked/lib/*/site-packages")
        for file in ("sanity_callbacks.pth", "_sanity_callbacks_hook.py"):
            shutil.copy(Path(__file__).parent.parent / file, site)
        compileall.compile_dir(site, quiet=1)

        def start(python):
            began = cpu_seconds()
            subprocess.run([python, "-I", "-c", "pass"], check=True)
            return cpu_seconds() - began

        times = interleaved({name: partial(start, python) for name, python in pythons.items()}, rounds=400)
    print(f"`python -c pass` in an empty environment ({median(times['plain']) * 1e3:.1f} ms)")
    show("with the start-up hook", ratios(times["hooked"], times["plain"]), target=1.10)


def compare():
    from workloads import FRAMEWORKS, show

    start_up_hook()

    compileall.compile_dir(find_spec("sanity_callbacks").submodule_search_locations[0], quiet=1)  # as pip does
    for framework in FRAMEWORKS:
        runs = [json.loads(subprocess.check_output([sys.executable, __file__, framework])) for _ in range(PROCESSES)]
        print(f"{framework}: a fresh process, which imports it in {median(run['framework'] for run in runs):.1f} s")
        shares = [100 * run["adapter"] / run["framework"] for run in runs]
        show("importing the adapter, in % of that", shares, target=2 if framework == "lightning" else None, digits=2)
        for name in ("first audit", "warm audit"):
            show(f"ms that the {name} adds to a tiny fit", [run[name] * 1e3 for run in runs], digits=1)


if __name__ == "__main__":
    probe(sys.argv[1]) if len(sys.argv) > 1 else compare()
