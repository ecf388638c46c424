import pytest
import torch
from support.crashing import TestCrashes as TestCrashes
from support.crashing import assert_explained, crash
from support.jobs import with_model
from support.runs import audited_block, mlp

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")


@crash("tensor-device", "puts a tensor on CUDA", ".cuda()", "x.device")
def noise_sent_to_cuda(mend):
    return with_model(lambda m, x: m.head(x + (torch.ones(1).to(x.device) if mend else torch.ones(1).cuda())))


@crash("tensor-device", "CUDA")
def device_spelt_out(mend):
    return with_model(lambda m, x: m.head(x + torch.ones(1, device=x.device if mend else "cuda")))


@crash("model-device", "puts a layer on CUDA")
def layer_sent_to_cuda(mend):
    return with_model(lambda m, x: (m.head if mend else m.head.cuda())(x))


def refuse_the_index():
    raise getattr(torch, "AcceleratorError", RuntimeError)(
        "CUDA error: invalid device ordinal\nGPU device may be out of range, do you have enough GPUs?\n"
        "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."
    )


@pytest.mark.parametrize(
    ("move", "variables", "code", "mentions"),
    [
        (lambda: torch.ones(1).to("cuda:2"), {}, "tensor-device", ["cuda:2", "only 2 GPUs", "an index below 2"]),
        (lambda: torch.ones(1).cuda("cuda:3"), {"CUDA_VISIBLE_DEVICES": "2,3"}, "tensor-device", ["cuda:3", "is 2,3"]),
        (lambda: mlp().cuda("cuda:2"), {"LOCAL_RANK": "2", "RANK": "2"}, "model-device", ["no more processes"]),
        (lambda: mlp().to("cuda:5"), {"LOCAL_RANK": "1", "RANK": "5"}, "model-device", ["by `LOCAL_RANK`"]),
    ],
)
def test_a_gpu_that_this_process_does_not_have(monkeypatch, move, variables, code, mentions):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "_lazy_init", refuse_the_index)  # each move to CUDA calls it
    assert_explained(audited_block(move), code, *mentions)
