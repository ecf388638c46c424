"""What the audited step and the later steps cost, beside the tools that stay attached."""

from functools import partial
from statistics import median

import lightning
import skorch
import torch
import torch_audit
import torcheck
from skorch.helper import SkorchDoctor
from workloads import interleaved, ratios, spread, step_times, tiny_mlp, transformer

import sanity_callbacks.lightning
import sanity_callbacks.skorch

EMPTY = {"lightning": lightning.Callback, "skorch": skorch.callbacks.Callback}


def ours(framework):
    return [getattr(sanity_callbacks, framework).SanityCallback()]


def attach_torcheck(model, optimizer):
    registry = torcheck.Registry()
    registry.register(optimizer)
    registry.add_module(model, module_name="model", check_nan=True, check_inf=True)


def later_steps(framework):
    def later(**settings):
        return median(step_times(framework, tiny_mlp, 100, **settings)[10:])

    def with_anomaly_detection():
        with torch.autograd.set_detect_anomaly(True):
            return later()

    def attach_torch_audit(every):
        return lambda model, optimizer: torch_audit.autopatch(
            model, optimizer=optimizer, every_n_steps=every, reporters=[]
        )

    measures = {
        "no callback": later,
        "no callback, again": later,
        "empty callback": lambda: later(callbacks=[EMPTY[framework]()]),
        "sanity_callbacks": lambda: later(callbacks=ours(framework)),
        "torch-audit, its default of every 1000th step": partial(later, attach=attach_torch_audit(1000)),
        "torch-audit, every step": partial(later, attach=attach_torch_audit(1)),
        "torcheck, NaN and inf": partial(later, attach=attach_torcheck),
        "detect_anomaly": with_anomaly_detection,
    }
    if framework == "skorch":
        measures["SkorchDoctor"] = partial(later, wrap=SkorchDoctor)
    results = interleaved(measures, rounds=40)
    plain = results.pop("no callback")
    print(f"  later steps of a tiny MLP, as a multiple of the plain step ({median(plain) * 1e6:.0f} us):")
    for name, times in results.items():
        print(f"    {name:<48}{spread(ratios(times, plain), 3)}")


def first_steps(framework, workloads, rounds, ready=True):
    """For each workload, the first step's time without the audit and with it."""

    def first(workload, audited):
        return step_times(framework, workload, 1, callbacks=ours(framework) if audited else (), ready=ready)[0]

    measures = {(at, audited): partial(first, load, audited) for at, load in enumerate(workloads) for audited in (0, 1)}
    results = interleaved(measures, rounds)
    return [(results[at, 0], results[at, 1]) for at in range(len(workloads))]


def added(plain, audited):
    return [b - a for a, b in zip(plain, audited, strict=True)]


def audited_step(framework):
    for ready, loading in ((False, "loaded row by row"), (True, "ready batches")):
        ((plain, audited),) = first_steps(framework, [tiny_mlp], rounds=60, ready=ready)
        extra = spread(ratios(added(plain, audited), plain))
        print(f"  tiny MLP, {loading}: first steps ({median(plain) * 1e6:.0f} us each) that the audit adds: {extra}")
    deep, deeper = first_steps(framework, [partial(tiny_mlp, 20), partial(tiny_mlp, 200)], rounds=20)
    print(f"  the audit's cost at 200 layers over that at 20: {spread(ratios(added(*deeper), added(*deep)), 1)}")
    ((plain, audited),) = first_steps(framework, [transformer], rounds=25)
    print(f"  transformer: audited over plain step ({median(plain) * 1e3:.0f} ms): {spread(ratios(audited, plain), 3)}")


if __name__ == "__main__":
    for name in EMPTY:
        print(name)
        later_steps(name)
        audited_step(name)
