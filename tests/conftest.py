import functools
import gc
import importlib.metadata
import logging
import os
import sys

import pytest
import torch

# Each Trainer would read every package's metadata again.
importlib.metadata.entry_points = functools.cache(importlib.metadata.entry_points)
pytest.register_assert_rewrite("support")

from support.conformance import KINDS, cases_of  # noqa: E402
from support.runs import ACCELERATOR, ADAPTERS, FRAMEWORKS, assert_nothing_left, reset_device, table  # noqa: E402

for variable in [name for name in os.environ if name.startswith("SANITY_CALLBACKS")]:
    del os.environ[variable]
os.environ["SANITY_CALLBACKS_RAISE_BUGS"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 0.5  # torch waits this long for each worker of a loader that crashed
for name in ("lightning", "lightning.pytorch", "lightning.fabric", "pytorch_lightning"):
    logging.getLogger(name).setLevel(logging.ERROR)


def pytest_ignore_collect(collection_path, config):
    """A machine with a GPU may have nothing but torch and Lightning, which most files need more than."""
    is_for_the_gpu = collection_path.name == "test_gpu.py" or collection_path.is_dir()
    return True if config.option.markexpr == "gpu" and not is_for_the_gpu else None


def pytest_generate_tests(metafunc):
    for argument in set(KINDS).intersection(metafunc.fixturenames):
        cases = cases_of(metafunc.module.__name__, argument)
        metafunc.parametrize(argument, cases.values() or [None], ids=list(cases) or ["none"])


def pytest_collection_modifyitems(items):
    """A file need not have cases of every kind."""
    given = [getattr(getattr(item, "callspec", None), "params", {}) for item in items]
    items[:] = [item for item, values in zip(items, given, strict=True) if all(values.get(kind, 1) for kind in KINDS)]


def pytest_runtest_setup():
    freeze_the_heap(len(sys.modules) // 100)  # cached, so it runs again only once another library has loaded


@functools.cache
def freeze_the_heap(hundreds_of_modules):
    """Collections and searches of the heap then pass over the libraries imported so far."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def clean_slate(tmp_path, monkeypatch):
    """Each test starts seeded in an empty folder, and must leave no trace of an audit in torch."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    reset_device()
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()
    assert_nothing_left()


@pytest.fixture(params=FRAMEWORKS)
def framework(request):
    return request.param


@pytest.fixture(params=ADAPTERS)
def adapter(request):
    return request.param


@pytest.fixture
def device():
    """CUDA where there is one, and otherwise the simulated device."""
    if ACCELERATOR is None:
        pytest.skip("no GPU, and this torch cannot host the simulated device")
    return ACCELERATOR


@pytest.fixture
def sim():
    """The simulated device's counters."""
    if ACCELERATOR != "sim:0":
        pytest.skip("needs the simulated device")
    from support import simdevice

    return simdevice.stats


@pytest.fixture
def X():
    return table()[0].numpy()


@pytest.fixture
def y():
    return table()[1].numpy()
