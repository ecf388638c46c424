import pytest
import torch
from crashing import TestCrashes as TestCrashes
from crashing import crash
from jobs import with_model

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
