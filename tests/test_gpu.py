"""What only an accelerator shows: `python3 -m pytest -m gpu`, which needs nothing but torch, Lightning and pytest.

Without CUDA the same tests run on the simulated device, but for those about CUDA's own libraries.
"""

import functools
import importlib
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from asserting import CALLS, synchronize
from conformance import ASSERTING, FAULTS, HEALTHY, assert_named_and_mended
from jobs import feeding, recurrent, with_model
from support import (
    ACCELERATOR,
    FEATURES,
    ROWS,
    Job,
    Net,
    Task,
    assert_same_weights,
    assert_unchanged,
    audited,
    audited_block,
    callback_for,
    loader,
    mlp,
    seed,
    table,
    trainer,
)
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.checkpoint import checkpoint

from sanity_callbacks import SanityError, audit

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(ACCELERATOR is None, reason="needs an accelerator")]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="about CUDA itself")

for path in sorted(Path(__file__).with_name("rules").glob("test_*.py")):
    if "from conformance import" in path.read_text():
        importlib.import_module(path.stem)
CATALOGUE = {fault.make.__name__: fault for fault in FAULTS}
ON_ANY_DEVICE = {make.__name__: make for make in HEALTHY if make.__module__ != "test_observer"}


@functools.cache
def starter():
    """A fork of a server that has imported the frameworks saves seconds a test, if the device works in one."""
    preloaded = ["torch._dynamo", "lightning", "skorch", "pytest", *(["test_gpu"] * (ACCELERATOR == "sim:0"))]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(preloaded)
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    with mock.patch.dict(os.environ, variables), ProcessPoolExecutor(1, context) as process:
        is_usable = process.submit(use_the_device).result(timeout=300) == ""
    return context if is_usable else multiprocessing.get_context("spawn")


def use_the_device():
    return error_of(lambda: torch.ones(2, device=ACCELERATOR, requires_grad=True).sum().backward())


def apart(function, *arguments):
    """In a process of its own, since an assert ends the device's context for good."""
    with ProcessPoolExecutor(1, starter()) as process:
        return process.submit(function, *arguments).result(timeout=300)


def error_of(work):
    try:
        work()
        synchronize()
    except Exception as error:
        return str(error)
    return ""


def bare_call(name):
    return error_of(CALLS[name].call)


def audited_call(name):
    outcome = audited_block(CALLS[name].call)
    return outcome.codes, type(outcome.error), use_the_device()


@pytest.mark.parametrize("name", CALLS)
def test_a_call_that_asserts_is_named_first(name):
    bare = apart(bare_call, name)
    assert "device-side assert" in bare or (bare and not CALLS[name].is_simulated and ACCELERATOR == "sim:0"), bare
    assert apart(audited_call, name) == ([CALLS[name].code], SanityError, "")


def bare_fit(name, framework):
    return error_of(lambda: CATALOGUE[name].make(mend=False).fit(framework, [], ACCELERATOR))


def audited_fit_then_a_healthy_one(name, framework):
    assert_named_and_mended(CATALOGUE[name], framework, ACCELERATOR)
    synchronize()
    job = Job(mlp(), *table())
    before = job.model[0].weight.detach().clone()
    return audited(job, framework, ACCELERATOR).codes, torch.equal(job.model[0].weight.cpu(), before)


@pytest.mark.parametrize("name", ["labels_from_one", "padding_not_ignored", "token_beyond_the_table"])
def test_the_context_survives_a_fit_that_would_assert(name, framework):
    assert "device-side assert" in apart(bare_fit, name, framework)
    assert apart(audited_fit_then_a_healthy_one, name, framework) == ([], False)


@needs_cuda  # the rules' own files run these on the simulated device
@pytest.mark.parametrize("name", CATALOGUE)
def test_each_fault_is_named_and_mended(name, framework):
    if CATALOGUE[name].code in (*ASSERTING, "num-classes", "non-finite", "swapped-arguments"):
        assert apart(audited_fit_then_a_healthy_one, name, framework) == ([], False)
    else:
        assert_named_and_mended(CATALOGUE[name], framework, ACCELERATOR)


@pytest.mark.parametrize("name", ON_ANY_DEVICE)
def test_healthy_runs_are_clean(name, framework):
    if ACCELERATOR == "sim:0" and name == "a_move_behind_a_test_for_cuda":
        pytest.skip("it asks for CUDA")
    assert audited(ON_ANY_DEVICE[name](), framework, ACCELERATOR).codes == []


def test_a_plain_classifier_is_bit_identical(framework):
    assert_unchanged(lambda: Job(nn.Sequential(nn.Dropout(0.2), mlp()), *table()), framework, ACCELERATOR)


def test_a_recurrent_layer_is_bit_identical(framework):
    """On CUDA it runs in cuDNN."""
    assert_unchanged(lambda: feeding(recurrent(), torch.randn(ROWS, 3, FEATURES)), framework, ACCELERATOR)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_is_bit_identical(framework, reentrant):
    def forward(m, x):
        return checkpoint(m.head, m.stem(x), use_reentrant=reentrant, preserve_rng_state=False)

    if ACCELERATOR == "sim:0":
        pytest.skip("torch asks this device for autocast")
    assert_unchanged(lambda: with_model(forward, stem=nn.Linear(FEATURES, FEATURES)), framework, ACCELERATOR)


@pytest.mark.parametrize(
    "precision", ["bf16-true", pytest.param("bf16-mixed", marks=needs_cuda), pytest.param("16-mixed", marks=needs_cuda)]
)
def test_low_precision(precision):
    def trained(*callbacks):
        seed()
        task = Task(mlp())
        trainer(*callbacks, device=ACCELERATOR, precision=precision).fit(task, loader(*table()))
        return task

    assert_same_weights(trained(callback_for("lightning")), trained())
    assert "label-range" in apart(labels_from_one_in, precision)


def labels_from_one_in(precision):
    (x, y), run = table(), trainer(callback_for("lightning"), device=ACCELERATOR, precision=precision)
    return error_of(lambda: run.fit(Task(mlp()), loader(x, y + 1)))


@needs_cuda
def test_later_steps_never_synchronise(framework):
    """The frameworks themselves copy each batch and read each loss, so the window is the step between those."""
    windows = []

    def forward(m, x):
        windows.append(len(windows) > 1)
        torch.cuda.set_sync_debug_mode("error" if windows[-1] else "default")
        return m.head(x)

    for callbacks in ([], [callback_for(framework)]):
        windows.clear()
        try:
            with register_optimizer_step_post_hook(lambda *_: torch.cuda.set_sync_debug_mode("default")):
                Job(Net(forward, head=mlp()), *table()).fit(framework, callbacks, "cuda:0")
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert sum(windows) == 4


def captured_loss():
    model, (x, y) = mlp().cuda(), (column.cuda() for column in table())
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.no_grad():
        with torch.cuda.stream(side):
            expected = F.cross_entropy(model(x), y)
        torch.cuda.synchronize()
        with audit(model, (x, y)) as report, torch.cuda.graph(graph):
            loss = F.cross_entropy(model(x), y)
    graph.replay()
    return torch.equal(loss, expected), report.findings, str(report.skipped)


@needs_cuda
def test_graph_capture_reads_nothing():
    is_equal, findings, skipped = apart(captured_loss)
    assert (is_equal, findings, "being captured" in skipped) == (True, [], True)


@needs_cuda
def test_plain_bce_under_autocast():
    model, x, y = mlp(1).cuda(), table()[0].cuda(), torch.ones(48, 1).cuda()
    with pytest.raises(SanityError, match="BCEWithLogitsLoss"), audit(model), torch.autocast("cuda"):
        F.binary_cross_entropy(model(x).sigmoid(), y)
    with audit(model) as report, torch.autocast("cuda"):
        nn.BCEWithLogitsLoss()(model(x), y)
    assert report.findings == []
