"""What only an accelerator shows: `python3 -m pytest -m gpu`, which needs nothing but torch, Lightning and pytest.

Without CUDA the same tests run on the simulated device, but for those about CUDA's own libraries.
"""

import contextlib
import functools
import importlib
import itertools
import multiprocessing
import os
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support.asserting import CALLS
from support.conformance import ASSERTING, FAULTS, HEALTHY, assert_named_and_mended
from support.crashing import computed
from support.jobs import feeding, recurrent, with_model
from support.runs import (
    ACCELERATOR,
    ADAPTERS,
    BATCH,
    CLASSES,
    FEATURES,
    ROWS,
    Job,
    Task,
    assert_same_weights,
    assert_unchanged,
    audited,
    audited_block,
    callback_for,
    loader,
    mlp,
    seed,
    synchronize,
    table,
    trainer,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

from sanity_callbacks import SanityError, audit, watch

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(ACCELERATOR is None, reason="needs an accelerator")]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="about CUDA itself")

for path in sorted(Path(__file__).with_name("rules").rglob("test_*.py")):
    if "from support.conformance import" in path.read_text():
        sys.path.append(str(path.parent))
        importlib.import_module(path.stem)
CATALOGUE = {fault.make.__name__: fault for fault in FAULTS}
ON_ANY_DEVICE = {make.__name__: make for make in HEALTHY if make.__module__ != "test_observer"}

ERRORS = []  # their frames may hold a pinned batch, and to free one after an assert aborts the process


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
        ERRORS.append(error)
        return str(error)
    return ""


def has_asserted():
    """An assert lasts, whatever the first error said. Any of CUDA's errors ends with "device-side assertions"."""
    return "device-side assert triggered" in error_of(lambda: None)


def bare_call(name):
    return bool(error_of(CALLS[name].call)), has_asserted()


def audited_call(name):
    outcome = audited_block(CALLS[name].call)
    return outcome.codes, type(outcome.error), use_the_device()


@pytest.mark.parametrize("name", CALLS)
def test_a_call_that_asserts_is_named_first(name):
    assert apart(bare_call, name) == (True, True)
    assert apart(audited_call, name) == ([CALLS[name].code], SanityError, "")


def bare_fit(name, framework):
    error_of(lambda: CATALOGUE[name].make(mend=False).fit(framework, [], ACCELERATOR))
    return has_asserted()


def audited_fit_then_a_healthy_one(name, framework):
    assert_named_and_mended(CATALOGUE[name], framework, ACCELERATOR)
    synchronize()
    job = Job(mlp(), *table())
    before = job.model[0].weight.detach().clone()
    return audited(job, framework, ACCELERATOR).codes, torch.equal(job.model[0].weight.cpu(), before)


@pytest.mark.parametrize("name", ["labels_from_one", "padding_not_ignored", "token_beyond_the_table"])
def test_the_context_survives_a_fit_that_would_assert(name, framework):
    assert apart(bare_fit, name, framework)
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


def late_assert(adapter, is_audited, loading, training):
    rows = computed(lambda row: (torch.full((FEATURES,), row / 100), 9 if row == 77 else row % CLASSES), 30 * BATCH)
    callbacks = [callback_for(adapter)] if is_audited else []
    error_of(lambda: Job(mlp(), rows, loading=loading, training=training).fit(adapter, callbacks, ACCELERATOR))
    return has_asserted(), "\n".join(getattr(ERRORS[0], "__notes__", ()))


def assert_named_late(adapter, loading, training=None):
    assert apart(late_assert, adapter, False, loading, training or {}) == (True, "")
    was_an_assert, note = apart(late_assert, adapter, True, loading, training or {})
    assert was_an_assert and "train batch 9 contains class 9" in note and "row 77" in note, note


@pytest.mark.parametrize("pin_memory", [False, True])
def test_a_late_assert_is_named(adapter, pin_memory):
    """The adapter called "loop" is `watch()`."""
    assert_named_late(adapter, {"pin_memory": pin_memory})


@pytest.mark.skipif("transformers" not in ADAPTERS, reason="needs transformers and accelerate")
def test_a_late_assert_is_named_under_the_trainers_accumulation():
    assert_named_late("transformers", {"pin_memory": True}, {"gradient_accumulation_steps": 8})


def fused_under_a_scaler(is_audited, clears_too_early=False):
    """The scale starts so high that the first steps overflow."""
    seed()
    kind, model, moved = torch.device(ACCELERATOR).type, mlp().to(ACCELERATOR), []
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler(kind, 2.0**127)
    before, watching = model[0].weight.detach().clone(), callback_for("loop")

    def train():
        with watching if is_audited else contextlib.nullcontext():
            for x, y in loader(*table(20 * BATCH)):
                optimizer.zero_grad()
                scaler.scale(100 * F.cross_entropy(model(x.to(ACCELERATOR)), y.to(ACCELERATOR))).backward()
                if clears_too_early:
                    optimizer.zero_grad()
                scaler.step(optimizer)
                scaler.update()
                moved.append(not torch.equal(model[0].weight, before))

    return error_of(train), moved, model[0].weight.tolist(), watching.report


def test_fused_adamw_under_a_scaler():
    error, moved, weights, _ = apart(fused_under_a_scaler, False)
    assert (error, moved[:2], moved[-1]) == ("", [False, False], True)
    *audited_run, report = apart(fused_under_a_scaler, True)
    assert (audited_run, report.codes, report.skipped) == (["", moved, weights], [], [])
    assert report.first_step.model.in_no_optimizer == 0


def test_fused_adamw_under_a_scaler_with_no_gradient():
    assert "No inf checks" in apart(fused_under_a_scaler, False, True)[0]
    assert apart(fused_under_a_scaler, True, True)[-1].codes == ["no-update"]


@contextlib.contextmanager
def counting_waits():
    """Gives a function that tells how often the host has waited for the device."""
    if ACCELERATOR == "sim:0":
        yield lambda: importlib.import_module("support.simdevice").stats.waits
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield lambda: sum("synchronizing" in str(warning.message) for warning in caught)
        finally:
            torch.cuda.set_sync_debug_mode("default")


def test_later_steps_never_synchronise(adapter):
    """No more than they do anyway: skorch, for one, uploads `y` in the step. The loss's own read is the control."""

    def waits_of_later_steps(*callbacks):
        marks = []
        with counting_waits() as waits:
            job = Job(
                mlp(), *table(), lambda out, y: (marks.append(waits()), out.sum().item(), F.cross_entropy(out, y))[-1]
            )
            job.fit(adapter, list(callbacks), ACCELERATOR)
        return [later - earlier for earlier, later in itertools.pairwise(marks[2:])]

    bare = waits_of_later_steps()
    assert len(bare) == 3 and min(bare) >= 1
    assert waits_of_later_steps(callback_for(adapter)) == bare


def backward_of_a_recurrent_layer_in_eval_mode():
    layer = nn.LSTM(FEATURES, 4).cuda().eval()
    return layer, lambda: layer(torch.ones(3, 2, FEATURES).cuda())[0].sum().backward()


def a_gpu_too_many():
    return None, lambda: torch.ones(2).to(f"cuda:{torch.cuda.device_count()}")


def fused_state_of_another_layout():
    layer = nn.Linear(FEATURES, CLASSES).cuda()
    optimizer = torch.optim.AdamW(layer.parameters(), fused=True)
    layer(torch.ones(FEATURES).cuda()).sum().backward()
    optimizer.step()
    optimizer.state[layer.weight]["exp_avg"] = torch.zeros(FEATURES, CLASSES).cuda().T
    return layer, optimizer.step


def bare_and_audited(make):
    model, work = make()
    return error_of(make()[1]), audited_block(work, model).codes


@needs_cuda
@pytest.mark.parametrize(
    ("make", "words", "code"),
    [
        (backward_of_a_recurrent_layer_in_eval_mode, "only be called in training mode", "wrong-mode"),
        (a_gpu_too_many, "invalid device ordinal", "tensor-device"),
        (fused_state_of_another_layout, "same dtype, device, and layout", "tensor-shape"),
    ],
)
def test_errors_that_only_cuda_gives(make, words, code):
    error, codes = apart(bare_and_audited, make)
    assert (words in error, codes) == (True, [code]), error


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


def test_a_late_nan(framework):
    x, y = table()
    x[3 * BATCH] = torch.nan
    finding = audited(Job(mlp(), computed(lambda row: (x[row], y[row]))), framework, ACCELERATOR).finding
    assert (finding.code, finding.severity, finding.batch) == ("non-finite", "warning", 3)


def filling_the_device():
    """The error's type, its notes, the account's allocations, and the bytes that are left after it."""
    torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.get_device_properties(0).total_memory)
    model, (x, y) = mlp(2**18).cuda(), (column.cuda() for column in table(BATCH))
    optimizer, allocations = torch.optim.SGD(model.parameters(), lr=0.01), []

    def train():
        results = []
        try:
            for _ in range(1000):
                optimizer.zero_grad()
                F.cross_entropy(scores := model(x), y).backward()
                optimizer.step()
                results.append(scores.detach())
        finally:
            allocations.append(torch.cuda.memory_stats()["allocation.all.allocated"])

    try:
        with watch():
            train()
    except RuntimeError as error:
        kind, notes = type(error), error.__notes__
        allocations.append(torch.cuda.memory_stats()["allocation.all.allocated"])
    return kind, notes, allocations[1] - allocations[0], torch.cuda.memory_allocated()


@needs_cuda
def test_a_real_out_of_memory_error():
    kind, (note,), allocations, left = apart(filling_the_device)
    assert kind is torch.OutOfMemoryError and "`results`" in note, note
    assert allocations == 0 and left < 2**28
