"""What only a real GPU can show. The tests that take `device`, the founding reports among them, run there too."""

import pytest
import torch
import torch.nn.functional as F
from faults import FAULTS
from support import Job, Net, Task, assert_same_weights, audited, callback_for, loader, mlp, seed, table, trainer
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from sanity_callbacks import SanityError, audit

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]


@pytest.mark.parametrize(
    "fault", [f for f in FAULTS if f.code in ("label-range", "index-range")], ids=lambda fault: fault.make.__name__
)
def test_the_context_survives(fault, framework):
    assert audited(fault.make(mend=False), framework, "cuda:0").codes == [fault.code]
    torch.cuda.synchronize()
    job = Job(mlp(), *table())
    before = job.model[0].weight.detach().clone()
    assert audited(job, framework, "cuda:0").codes == []
    assert not torch.equal(job.model[0].weight.cpu(), before)


def test_later_steps_never_synchronise(framework):
    """The frameworks themselves copy each batch and read each loss, so the window is the step between those."""
    windows = []

    def forward(m, x):
        windows.append(len(windows) > 0)
        torch.cuda.set_sync_debug_mode("error" if windows[-1] else "default")
        return m.head(x)

    for callbacks in ([], [callback_for(framework)]):
        windows.clear()
        model = Net(forward, head=mlp())
        try:
            with register_optimizer_step_post_hook(lambda *_: torch.cuda.set_sync_debug_mode("default")):
                x, y = table()
                Job(model, x.cuda(), y.cuda()).fit(framework, callbacks, "cuda:0")
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert sum(windows) == 5


def test_16_mixed():
    def fitted(*callbacks, shift=0):
        seed()
        task, (x, y) = Task(mlp()), table()
        trainer(*callbacks, device="cuda:0", precision="16-mixed").fit(task, loader(x, y + shift))
        return task

    assert_same_weights(fitted(callback_for("lightning")), fitted())
    with pytest.raises(SanityError, match="label-range"):
        fitted(callback_for("lightning"), shift=1)


def test_plain_bce_under_autocast():
    model, x, y = mlp(1).cuda(), table()[0].cuda(), torch.ones(48, 1).cuda()
    with pytest.raises(SanityError, match="BCEWithLogitsLoss"), audit(model), torch.autocast("cuda"):
        F.binary_cross_entropy(model(x).sigmoid(), y)
    with audit(model) as report, torch.autocast("cuda"):
        nn.BCEWithLogitsLoss()(model(x), y)
    assert report.findings == []
