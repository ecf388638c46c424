"""Peak resident memory of a short fit of the transformer, each in a process of its own. Importing us counts."""

import resource
import subprocess
import sys
from functools import partial
from importlib import import_module

from workloads import interleaved, ratios, spread, step_times, transformer


def peak(framework, variant):
    return int(subprocess.check_output([sys.executable, __file__, framework, variant]))


if __name__ == "__main__" and len(sys.argv) > 1:
    name, audited = sys.argv[1], sys.argv[2] == "audited"
    step_times(name, transformer, 3, [import_module(f"sanity_callbacks.{name}").SanityCallback()] if audited else [])
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
elif __name__ == "__main__":
    for name in ("lightning", "skorch"):
        peaks = interleaved({variant: partial(peak, name, variant) for variant in ("plain", "audited")}, rounds=3)
        print(f"{name}: peak memory over the plain run's: {spread(ratios(peaks['audited'], peaks['plain']), 3)}")
