"""What the look for a later NaN adds to the start of a pass, and how long the account of memory takes."""

import gc
import statistics
import time
from contextlib import suppress

import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from workloads import Watching, interleaved, quietly, show, tiny_mlp

from sanity_callbacks import watch

PASSES, ROUNDS = 200, 5


def start_of_a_pass(blocks):
    """The lower decile of the time that `iter(loader)` takes."""
    model, x, y = tiny_mlp()
    optimizer, batches, times = torch.optim.SGD(model.parameters(), lr=0.01), DataLoader(TensorDataset(x, y), 16), []
    with quietly(blocks):
        for _ in range(PASSES):
            start = time.process_time()
            iterator = iter(batches)
            times.append(time.process_time() - start)
            for inputs, labels in iterator:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(inputs), labels).backward()
                optimizer.step()
    return statistics.quantiles(times[10:], n=10)[0]


def looks():
    def without_the_look():
        return start_of_a_pass([watch(ignore="non-finite")])

    measures = {"plain": lambda: start_of_a_pass([]), "unlooked": without_the_look}
    times = interleaved(measures | {"ours": lambda: start_of_a_pass([Watching()])}, rounds=20)
    print(f"the start of a pass, which takes {statistics.median(times['plain']) * 1e6:.0f} us with no audit")
    for name, baseline in (("us added by the look", "unlooked"), ("us added by the audit in all", "plain")):
        show(name, [(ours - other) * 1e6 for ours, other in zip(times["ours"], times[baseline], strict=True)], digits=0)


def seconds_to_account(count, is_garbage):
    """The error is raised by hand, with the figures of `count` tensors of 4 KiB. Garbage takes a search of the heap."""
    size = f"{count * 4}.00 KiB"
    figures = f"GPU 0 has a total capacity of {size} of which 0 bytes is free. Of the allocated memory {size} is"

    def fill():
        results = [torch.ones(1024) for _ in range(count)]
        if is_garbage:
            results.append(results)
            del results
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate 4.00 KiB. {figures} allocated by PyTorch.")

    gc.collect()
    with suppress(torch.OutOfMemoryError), watch() as report:
        try:
            fill()
        finally:
            raised_at = time.perf_counter()
    assert ("garbage" if is_garbage else "`results`") in report.findings[0].message, report
    return time.perf_counter() - raised_at


def accounts():
    assert transformers.Trainer  # so that the heap is as large as in a real run
    gc.disable()
    for count in (1000, 10_000):
        for is_garbage in (False, True):
            times = [seconds_to_account(count, is_garbage) for _ in range(ROUNDS)]
            name = f"the account of {count:,} tensors {'that are garbage' if is_garbage else 'in a list'}"
            print(f"{name:<52} {1000 * statistics.median(times):6.0f} ms (at most {1000 * max(times):.0f})")
    gc.enable()


if __name__ == "__main__":
    accounts()  # first, since `interleaved` hides the heap from the collector
    looks()
