"""What the audited step and the later steps cost, beside the tools that stay attached.

Arguments pick some of the parts: later, peers, audited.
"""

import sys
from functools import partial
from statistics import median, quantiles
from unittest import mock

import torch
from skorch.helper import SkorchDoctor
from workloads import (
    FRAMEWORKS,
    WAYS_IN,
    interleaved,
    our_callbacks,
    ratios,
    show,
    step_times,
    tiny_calls,
    tiny_mlp,
    transformer,
)

from sanity_callbacks.crash import explainer
from sanity_callbacks.crash.asserts import host_batches


def later_step(framework, **settings):
    """The lower decile: other work on the machine only ever adds time, and a cost of ours is in every step."""
    return quantiles(step_times(framework, tiny_mlp, 400, **settings)[10:], n=10)[0]


def assert_audited(callbacks):
    """An audit that is switched off, or that has given up, would look cheap."""
    report = callbacks[0].report
    assert report.checks and not report.findings, report
    assert not any("a bug" in entry.why for entry in report.skipped), report


def later_steps(framework):
    plain = partial(later_step, framework)

    def ours():
        callbacks = our_callbacks(framework)
        seconds = later_step(framework, callbacks=callbacks)
        assert_audited(callbacks)
        return seconds

    def keeping_host_batches():
        """As on an accelerator."""
        with mock.patch.object(explainer, "_is_on_an_accelerator", lambda step: True):
            return ours()

    def copying_host_batches():
        """As where they are pinned, or come from workers."""
        with mock.patch.object(host_batches, "_needs_a_copy", lambda tensor: True):
            return keeping_host_batches()

    measures = {
        "no callback": plain,
        "no callback, again": plain,
        "sanity_callbacks": ours,
        "sanity_callbacks, keeping host batches": keeping_host_batches,
        "sanity_callbacks, copying host batches": copying_host_batches,
    }
    results = interleaved(measures, rounds=120)
    baseline = results.pop("no callback")
    print(f"{framework}: later steps of a tiny MLP, over the plain step ({median(baseline) * 1e6:.0f} us)")
    for name, times in results.items():
        show(name, ratios(times, baseline), target=1.03 if name.startswith("sanity") else None)


def peers(framework):
    import torch_audit
    import torcheck

    later = partial(later_step, framework)

    def attach_torcheck(model, optimizer):
        registry = torcheck.Registry()
        registry.register(optimizer)
        registry.add_module(model, module_name="model", check_nan=True, check_inf=True)

    def attach_torch_audit(every, model, optimizer):
        torch_audit.autopatch(model, optimizer=optimizer, every_n_steps=every, reporters=[])

    def with_anomaly_detection():
        with torch.autograd.set_detect_anomaly(True):
            return later()

    measures = {
        "no callback": later,
        "torch-audit, its default of every 1000th step": partial(later, attach=partial(attach_torch_audit, 1000)),
        "torch-audit, every step": partial(later, attach=partial(attach_torch_audit, 1)),
        "torcheck, NaN and inf": partial(later, attach=attach_torcheck),
        "detect_anomaly": with_anomaly_detection,
    }
    if framework == "skorch":
        measures["SkorchDoctor"] = partial(later, wrap=SkorchDoctor)
    results = interleaved(measures, rounds=10)
    baseline = results.pop("no callback")
    print(f"{framework}: the same under the tools that stay attached")
    for name, times in results.items():
        show(name, ratios(times, baseline), digits=2)


def first_steps(framework, workload, rounds, steps=1):
    """For each of the first steps, its times without the audit and with it."""

    def audited():
        callbacks = our_callbacks(framework)
        times = step_times(framework, workload, steps, callbacks)
        assert_audited(callbacks)
        return times

    results = interleaved({"plain": partial(step_times, framework, workload, steps), "audited": audited}, rounds)
    return list(zip(zip(*results["plain"], strict=True), zip(*results["audited"], strict=True), strict=True))


def added_milliseconds(framework, hidden_layers):
    ((plain, audited),) = first_steps(framework, partial(tiny_mlp, hidden_layers), rounds=10)
    return [(ours - theirs) * 1e3 for theirs, ours in zip(plain, audited, strict=True)]


def audited_steps(framework):
    print(f"{framework}: the audited steps, over the plain ones")
    steps = first_steps(framework, transformer, rounds=60, steps=2)
    for name, (plain, audited) in zip(("first", "second"), steps, strict=True):
        show(f"transformer, {name} step ({median(plain) * 1e3:.0f} ms)", ratios(audited, plain), target=1.10)
    ((plain, audited),) = first_steps(framework, tiny_calls, rounds=7)
    show(f"40,000 tiny calls ({median(plain) * 1e3:.0f} ms)", ratios(audited, plain), target=2, digits=2)
    for layers in (1, 20, 200):
        show(
            f"ms added to an MLP's first step, hidden layers: {layers}", added_milliseconds(framework, layers), digits=1
        )


PARTS = {"later": later_steps, "peers": peers, "audited": audited_steps}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]).difference(PARTS):
        sys.exit(f"no such part: {', '.join(sorted(unknown))}; choose among {', '.join(PARTS)}")
    for part in sys.argv[1:] or PARTS:
        for name in FRAMEWORKS if part == "peers" else WAYS_IN:
            PARTS[part](name)
