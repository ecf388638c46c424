"""Peak resident memory of a short fit of the transformer, each in a process of its own. Importing us counts."""

import os
import resource
import subprocess
import sys
from functools import partial

from workloads import WAYS_IN, interleaved, our_callbacks, ratios, show, step_times, transformer

# Left alone, glibc moves this threshold and keeps freed tensors: the peak then varies by several percent.
STEADY_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": "131072"}


def peak(framework, variant):
    command = [sys.executable, __file__, framework, variant]
    return int(subprocess.check_output(command, env=os.environ | STEADY_ALLOCATOR))


def compare(framework):
    measures = {variant: partial(peak, framework, variant) for variant in ("plain", "audited")}
    peaks = interleaved(measures, rounds=2, warm_up_rounds=0)
    show(framework, ratios(peaks["audited"], peaks["plain"]), target=1.02)


def fit(framework, variant):
    step_times(framework, transformer, 2, our_callbacks(framework) if variant == "audited" else [])
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


if __name__ == "__main__" and len(sys.argv) > 1:
    fit(*sys.argv[1:])
elif __name__ == "__main__":
    print("peak memory of the transformer's fit, over the plain fit's")
    for name in WAYS_IN:
        compare(name)
