import logging
import os

import pytest
import torch
from support import ACCELERATOR, FRAMEWORKS, assert_nothing_left

for variable in [name for name in os.environ if name.startswith("SANITY_CALLBACKS")]:
    del os.environ[variable]
os.environ["SANITY_CALLBACKS_RAISE_BUGS"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
for name in ("lightning", "lightning.pytorch", "lightning.fabric", "pytorch_lightning"):
    logging.getLogger(name).setLevel(logging.ERROR)


@pytest.fixture(autouse=True)
def clean_slate(tmp_path, monkeypatch):
    """Each test starts seeded in an empty folder, and must leave no trace of an audit in torch."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    yield
    assert_nothing_left()


@pytest.fixture(params=FRAMEWORKS)
def framework(request):
    return request.param


@pytest.fixture(params=[pytest.param(ACCELERATOR, marks=[pytest.mark.gpu] if ACCELERATOR == "cuda:0" else [])])
def device(request):
    """CUDA where there is one, and otherwise the simulated device."""
    if request.param is None:
        pytest.skip("no GPU, and this torch cannot host the simulated device")
    return request.param


@pytest.fixture
def sim():
    """The simulated device's counters."""
    if ACCELERATOR != "sim:0":
        pytest.skip("needs the simulated device")
    import simdevice

    return simdevice.stats
