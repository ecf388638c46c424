"""A device with no room for anything of ours."""

import sys

import pytest
import torch
import torch.nn.functional as F
from support.late import with_late
from support.runs import FEATURES, Job, Net, assert_same_weights, audited, mlp, seed, table
from torch import nn

ERRORS = [
    torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB"),
    getattr(torch, "AcceleratorError", RuntimeError)("CUDA error: out of memory"),
]
_HANDING_ON = ("observer", "patches", "hooks", "adapter", "compiler_internals", "loss_log")


def is_ours(frame):
    """Whether the innermost caller outside torch is a part of the audit that makes calls of its own."""
    while frame.f_globals["__name__"].startswith(("torch", "support.simdevice", __name__)):
        frame = frame.f_back
    module = frame.f_globals["__name__"]
    return module.startswith("sanity_callbacks.") and not module.endswith(_HANDING_ON)


def job():
    def forward(m, x):
        return m.head(x.abs().add(1).sqrt() + m.table(torch.zeros(len(x), dtype=torch.int64).to(x.device)))

    x, y = table()
    model = Net(forward, head=mlp(), table=nn.Embedding(2, FEATURES))
    return Job(model, x, with_late(y, 9), lambda out, y: F.cross_entropy(out, y.clamp(max=3)))


@pytest.mark.parametrize("error", ERRORS, ids=["allocator", "runtime"])
@pytest.mark.parametrize("room", [0, 3, 7, 12])
def test_the_run_goes_on_unchanged_and_the_report_says_what_was_left_out(adapter, sim, monkeypatch, error, room):
    simdevice, refused = sys.modules["support.simdevice"], []
    run = simdevice._run

    def run_if_there_is_room(op, *args, **kwargs):
        is_in_backward = torch._C._current_graph_task_id() != -1  # where an exception would abort this device
        if not op.is_view and not is_in_backward and is_ours(sys._getframe(1)):
            refused.append(len(refused) >= room)
            if refused[-1]:
                raise type(error)(*error.args)
        return run(op, *args, **kwargs)

    seed()
    (bare := job()).fit(adapter, [], "sim:0")
    monkeypatch.setattr(simdevice, "_run", run_if_there_is_room)
    seed()
    outcome = audited(tight := job(), adapter, "sim:0")
    assert any(refused) and (outcome.codes, outcome.error) == ([], None)
    assert "no memory left" in outcome.skipped and "bug" not in outcome.skipped
    assert_same_weights(tight.model, bare.model)
