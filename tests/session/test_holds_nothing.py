"""What the user lets go of is freed as soon as with no audit, and without the cycle collector."""

import contextlib
import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support.crashing import changing, crashed
from support.loops import STYLES, evaluate, learner, train_epoch, update
from support.runs import CLASSES, Job, callback_for, loader, mlp, table
from torch import nn
from torch.utils.data import default_collate

from sanity_callbacks import SanityError, audit, watch

pytestmark = pytest.mark.filterwarnings("ignore::sanity_callbacks.SanityWarning")


@pytest.fixture(autouse=True)
def without_the_collector():
    gc.disable()
    yield
    gc.enable()


def references(**held):
    return {name: weakref.ref(value) for name, value in held.items()}


def alive(held):
    return [name for name, reference in held.items() if reference() is not None]


def full_run(model, optimizer, batches):
    train_epoch(model, optimizer, batches)
    evaluate(model, batches)


def one_step(model, optimizer, batches):
    x, y = next(iter(batches))
    update(optimizer, F.cross_entropy(model(x), y))


def one_whole_step(model, optimizer, batches):
    x, y = batches.dataset.tensors
    update(optimizer, F.cross_entropy(model(x), y))


@torch.no_grad()
def one_evaluation(model, optimizer, batches):
    x, y = batches.dataset.tensors
    F.cross_entropy(model.eval()(x), y)


def a_probe(model, optimizer, batches):
    model(batches.dataset.tensors[0])


def a_late_suspect(model, optimizer, batches):
    batches.dataset.tensors[1][-1] = 9
    for _, (x, y) in zip(range(3), batches, strict=False):
        update(optimizer, F.cross_entropy(model(x), y))


def a_finding(model, optimizer, batches):
    for x, y in batches:
        update(optimizer, F.cross_entropy(model(x).softmax(1), y))


def a_caught_error(model, optimizer, batches):
    with contextlib.suppress(SanityError):
        for x, y in batches:
            update(optimizer, F.cross_entropy(model(x) / 0, y))


@pytest.mark.parametrize("options", [{}, {"batches": -1}, {"rehearse_gpu": True}], ids=str)
@pytest.mark.parametrize(
    "use", [full_run, one_step, one_whole_step, one_evaluation, a_probe, a_late_suspect, a_finding, a_caught_error]
)
def test_inside_the_block(use, options):
    def trial():
        (model, optimizer), (x, y) = learner(nn.Sequential(nn.Dropout(0.1), mlp())), table()
        batches = loader(x, y)
        use(model, optimizer, batches)
        return references(model=model, weight=model[1][0].weight, optimizer=optimizer, loader=batches, x=x, y=y)

    learner()  # torch's first imports keep a frame
    with watch(**options):
        assert alive(trial()) == []


@pytest.mark.parametrize("style", [style for style in STYLES if "compiled" not in style])
def test_each_style_of_loop(style):
    def kept():
        x, y = table()
        model = STYLES[style][0](x, y)
        held = references(model=model, x=x, y=y)
        del model, x, y
        return alive(held)

    kept()
    bare = kept()
    with watch():
        assert kept() == bare


def test_a_loader_with_lasting_workers():
    with watch():
        batches = loader(*table(), num_workers=1, persistent_workers=True)
        train_epoch(*learner(), batches)
        held = references(loader=batches)
        del batches
        assert alive(held) == []


@pytest.mark.parametrize("bad_rows", [[], [0], [40]], ids=str)
def test_after_a_run_whose_callback_lives_on(adapter, bad_rows):
    def kept(*callbacks):
        job = Job(mlp(), *table())
        job.y[bad_rows] = 9
        held = references(model=job.model, weight=job.model[0].weight, x=job.x, y=job.y)
        with contextlib.suppress(SanityError, IndexError):
            job.fit(adapter, list(callbacks))
        del job
        if adapter in ("lightning", "transformers"):  # their own objects refer to each other
            gc.collect()
        return alive(held)

    kept()
    callback = callback_for(adapter)
    assert kept(callback) == kept() == []
    assert callback.report.batches


def test_after_a_failed_audit():
    model, (x, y) = mlp(), table()
    held = references(model=model, x=x)
    with contextlib.suppress(SanityError), audit(model, (x, y)) as report:
        F.cross_entropy(model(x), y + CLASSES)
    del model, x
    assert (report.codes, alive(held)) == (["label-range"], [])


@pytest.mark.parametrize("kind", ["pinned", "slice", "array"])
def test_a_host_batch_that_would_hold_more_than_its_values_is_copied(adapter, sim, kind):
    """On CUDA, freeing pinned memory after an assert aborts the process."""
    made, most_alive = [], []

    def collate(rows):
        most_alive.append(sum(reference() is not None for reference in made))
        x, y = default_collate(rows)
        owner = {"pinned": y, "slice": y.repeat(2), "array": y.numpy().copy()}[kind]
        made.append(weakref.ref(owner))
        return x, y if kind == "pinned" else torch.as_tensor(owner)[: len(y)]

    job = Job(mlp(), changing(lambda x, y: (x, CLASSES)), loading={"collate_fn": collate})
    with mock.patch.object(torch.Tensor, "is_pinned", lambda tensor: kind == "pinned"):
        assert crashed(job, adapter, "sim:0").codes == ["label-range"]
    assert max(most_alive) <= 1  # the loop's own variable


@pytest.mark.parametrize("failing_batch", [0, 2])
@pytest.mark.parametrize(
    "fail", [lambda out: out.new_empty(2**60), lambda out: out.histc(bins=0)], ids=["memory", "other"]
)
def test_a_failed_step_is_freed_with_its_error(adapter, fail, failing_batch):
    """A loop that retries with a smaller batch needs that memory back at once."""

    def left_by_a_run(callbacks):
        outputs = []

        def loss(out, y):
            outputs.append(weakref.ref(out))
            if len(outputs) > failing_batch:
                fail(out)
            return F.cross_entropy(out, y)

        with contextlib.suppress(RuntimeError):
            Job(mlp(), *table(), loss).fit(adapter, callbacks)
        assert len(outputs) == failing_batch + 1
        return outputs[-1]() is not None

    assert left_by_a_run([callback_for(adapter)]) == left_by_a_run([])


def test_a_function_that_catches_an_out_of_memory_error_can_free_its_tensors():
    (model, optimizer), batches = learner(), loader(*table())
    with contextlib.suppress(RuntimeError), watch():
        for index, (x, y) in enumerate(batches):
            out = model(x)
            out.new_empty(2**60 * (index == 2))
            update(optimizer, F.cross_entropy(out, y))
    held = references(out=out)
    del out
    assert (index, alive(held)) == (2, [])


def test_no_weak_reference_of_ours_to_a_model_has_a_callback(adapter):
    """Python 3.11 can crash when it frees an object with several that a collection finds to be garbage."""

    def with_callbacks():
        """Once it has run, `torch.compile` gives each new layer one of its own."""
        return sum(bool(one.__callback__) for layer in job.model.modules() for one in weakref.getweakrefs(layer))

    job, callback = Job(mlp(), *table()), callback_for(adapter)
    before = with_callbacks()
    job.fit(adapter, [callback])
    assert callback.report.batches and with_callbacks() == before
