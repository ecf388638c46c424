"""Jobs for two ranks that may pass their DDP wrapper by. Each rank prints the codes of each job's findings."""

import json
import os
import warnings

import torch
import torch.nn.functional as F
from torch import distributed, nn
from torch.distributed import all_reduce

from sanity_callbacks import audit, watch
from sanity_callbacks.rules import RULES


def train(call=lambda wrapped, index: wrapped.module, before_step=None, after_step=None):
    wrapped = nn.parallel.DistributedDataParallel(nn.Linear(6, 4))
    optimizer = torch.optim.SGD(wrapped.parameters(), lr=0.1)
    with watch() as report:
        for index in range(8):
            optimizer.zero_grad()
            loss = F.cross_entropy(call(wrapped, index)(torch.randn(8, 6)), torch.arange(8) % 4)
            loss.backward()
            all_reduce(loss.detach())
            for weight in wrapped.parameters() if before_step else ():
                before_step(weight)
            optimizer.step()
            for weight in wrapped.parameters() if after_step and index % 4 == 3 else ():
                after_step(weight)
    return report.codes


def unsynchronized(wrapped, index):
    def call(x):
        with wrapped.no_sync():
            return wrapped(x)

    return call


def example(part):
    rule = RULES["unshared-gradient"]
    names = {
        "torch": torch,
        "nn": nn,
        "F": F,
        "model": nn.Linear(6, 4),
        "x": torch.randn(8, 6),
        "y": torch.arange(8) % 4,
    }
    exec(rule.setup, names)
    with audit(names["model"]) as report:
        exec(getattr(rule, part), names)
    return report.codes


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    distributed.init_process_group("gloo")
    codes = {
        "unwrapped": train(),
        "failing example": example("failing"),
        "fixed example": example("fixed"),
        "wrapped": train(lambda wrapped, index: wrapped),
        "forward called directly": train(lambda wrapped, index: wrapped.forward),
        "no_sync": train(unsynchronized),
        "gradients by hand": train(before_step=lambda weight: all_reduce(weight.grad)),
        "weights by hand": train(after_step=lambda weight: distributed.broadcast(weight.data, 0)),
    }
    os.write(1, f"codes {json.dumps(codes)}\n".encode())
    distributed.barrier()
    os._exit(0)  # gloo's threads can abort an ordinary exit
