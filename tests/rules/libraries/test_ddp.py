import json
import os
import re
from unittest import mock

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from support.crashing import assert_explained, ending_of
from support.evidence import ending
from support.late import Run, Stepping, batches
from support.loops import update
from support.runs import (
    FEATURES,
    ROOT,
    Net,
    audited_block,
    callback_for,
    loopback,
    mlp,
    python,
    table,
)
from torch import nn

from sanity_callbacks import watch


@pytest.fixture
def one_rank():
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):  # Lightning writes the ranks there too
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def under_ddp(step, **settings):
    strategy = DDPStrategy(process_group_backend="gloo", **settings)
    task = Stepping(step, head=mlp(), side=nn.Linear(FEATURES, 1))
    return Run(task, batches(*table()), {"strategy": strategy, "use_distributed_sampler": False})


def first_three_batches_only(m, batch):
    return m.head(batch[0]).sum() + (m.side(batch[0]).sum() if m.global_step < 3 else 0)


@pytest.mark.parametrize(
    ("step", "advice"),
    [(lambda m, batch: m.head(batch[0]).sum(), "requires_grad_(False)"), (first_three_batches_only, "every batch")],
)
def test_the_parameters_are_named(one_rank, step, advice):
    outcome = ending_of(lambda callbacks: under_ddp(step).fit(*callbacks), callback_for("lightning"))
    assert_explained(outcome, "unused-parameter", "`side.weight`, `side.bias`", advice, "find_unused_parameters")


def test_the_advice_mends_it(one_rank):
    assert under_ddp(first_three_batches_only, find_unused_parameters=True).audited().codes == []


def test_a_setting_that_is_on_is_not_advised(one_rank):
    net = nn.parallel.DistributedDataParallel(mlp(), find_unused_parameters=True)

    def work():
        for x, _ in batches(*table()):
            net(x).sum().backward(inputs=list(net.module[2].parameters()))

    outcome = audited_block(work, net)
    assert_explained(outcome, "unused-parameter", "0.weight")
    assert outcome.finding.help == ""


@pytest.mark.parametrize("is_one_wrapper", [True, False])
def test_two_networks_under_one_wrapper(one_rank, is_one_wrapper):
    both = Net(lambda m, given: getattr(m, given[0])(given[1]), maker=mlp(), critic=mlp())
    wrap = nn.parallel.DistributedDataParallel
    whole = wrap(both) if is_one_wrapper else Net(both.compute, maker=wrap(both.maker), critic=wrap(both.critic))
    optimizers = {name: torch.optim.SGD(network.parameters(), 0.1) for name, network in both.named_children()}

    def work():
        for x, _ in batches(*table()):
            for name, optimizer in optimizers.items():
                update(optimizer, whole((name, x)).square().mean())

    if is_one_wrapper:
        assert_explained(ending(work), "unused-parameter", "two networks", "`critic`", "wrap each network")
    else:
        with watch() as report:
            work()
        assert report.codes == []


def test_ranks_that_pass_their_wrapper_by():
    ranks = loopback()
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", ranks["MASTER_ADDR"]]
    done = python(*launcher, "--master-port", ranks["MASTER_PORT"], ROOT / "tests/support/bypassing.py", env=ranks)
    printed = [json.loads(codes) for codes in re.findall(r"codes (\{.*})", done.stdout)]
    found = [{job: codes for job, codes in rank.items() if codes} for rank in printed]
    assert found == [{"unwrapped": ["unshared-gradient"], "failing example": ["unshared-gradient"]}] * 2, done.stdout
