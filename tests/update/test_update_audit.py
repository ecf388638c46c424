"""What the audit of the first updates costs, counts and leaves."""

import pytest
import torch
from support.runs import (
    BATCH,
    FEATURES,
    Job,
    Net,
    Task,
    audited,
    audited_block,
    callback_for,
    fitted,
    loader,
    mlp,
    table,
)
from support.updating import plain, sgd
from torch import nn
from torch.optim.optimizer import _global_optimizer_pre_hooks

from sanity_callbacks.update.audit import MOST_BATCHES


def noting_hooks():
    hooked = []

    def forward(m, x):
        hooked.append(bool(_global_optimizer_pre_hooks))
        return m.head(x)

    return Net(forward, head=mlp()), hooked


def test_the_hooks_go_after_the_second_step(adapter):
    model, hooked = noting_hooks()
    audited(Job(model, *table()), adapter)
    assert hooked == [True, True, False, False, False, False]


def test_if_no_step_comes_only_a_hook_for_the_first_one_stays():
    patched = []

    def forward(m, x):
        patched.append((hasattr(torch.autograd.backward, "__wrapped__"), bool(_global_optimizer_pre_hooks)))
        return m.head(x)

    rows = BATCH * (MOST_BATCHES + 6)
    outcome = fitted(Task(Net(forward, head=mlp())), loader(*table(rows)), accumulate_grad_batches=MOST_BATCHES + 3)
    assert patched == [(True, True)] * MOST_BATCHES + [(False, True)] * 2 + [(False, False)] * 4
    assert outcome.skipped == "the checks of the first update (it came after the audit had stopped waiting)"


@pytest.mark.parametrize("layers", [1, 40])
def test_device_reads_do_not_grow_with_the_parameters(adapter, sim, layers):
    reads = []
    for callbacks in ([], [callback_for(adapter)]):
        model, before = nn.Sequential(*(mlp(FEATURES) for _ in range(layers)), mlp()), sim.host_reads
        Job(model, *table()).fit(adapter, callbacks, "sim:0")
        reads.append(sim.host_reads - before)
    assert 0 < reads[1] - reads[0] <= 6


def test_the_report_counts_the_parameters():
    class HeadOnly(Task):
        def configure_optimizers(self):
            return sgd(nn.ModuleList([self.net.head, self.net.old]))

    parts = {"frozen": nn.Linear(6, 6).requires_grad_(False), "body": nn.Linear(6, 5), "head": nn.Linear(5, 4)}
    model = Net(lambda m, x: m.head(m.body(m.frozen(x))), **parts, old=nn.Linear(2, 1))
    outcome = fitted(HeadOnly(model), loader(*table()))
    counted = outcome.report.first_step.model
    assert (counted.trainable, counted.frozen, counted.without_gradient, counted.in_no_optimizer) == (62, 42, 3, 35)
    assert outcome.codes == []


def test_no_weight_or_gradient_is_copied():
    copies = []
    for enabled in (False, True):
        training = plain(mlp(5000))
        with torch.profiler.profile(profile_memory=True) as profile:
            audited_block(lambda training=training: training.fit("audit"), training.model, enabled=enabled)
        copies.append(sum(event.self_cpu_memory_usage == 5000 * 10 * 4 for event in profile.events()))
    assert copies[0] == copies[1] > 0
