"""The audit's work ends where no training comes, and grows in step with the optimizers and the batch's fields."""

import sys

import pytest
import torch
import torch.nn.functional as F
from support.late import Stepping, batches
from support.loops import learner, train_epoch
from support.runs import CLASSES, ROWS, fitted, loader, mlp, table
from torch import nn

import sanity_callbacks
from sanity_callbacks import watch


def calls_of_ours(work):
    count, package = 0, sanity_callbacks.__path__[0]

    def note(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call") and frame.f_code.co_filename.startswith(package)

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("with_gradients", [False, True])
@pytest.mark.parametrize("has_loader", [False, True])
def test_model_calls_before_any_training_stop_costing(with_gradients, has_loader):
    (model, optimizer), (x, y) = learner(), table(1000)

    def act(times):
        with torch.set_grad_enabled(with_gradients):
            for _ in range(times):
                model(next(inputs)[0])

    with watch() as report:
        inputs = iter(loader(x, batch_size=1) if has_loader else zip(x))
        act(500)
        assert calls_of_ours(lambda: act(100)) == 0
        train_epoch(model, optimizer, loader(x, y))
    assert (report.codes, report.batches) == ([], {"train": 1})


@pytest.mark.parametrize("kind", ["no parameters", "saliency"])
def test_other_work_before_any_training_stops_costing(kind):
    frozen, pool, (x, y) = mlp().requires_grad_(False), nn.Tanh(), table()
    work = (lambda: pool(x)) if kind == "no parameters" else lambda: frozen(x.clone().requires_grad_()).sum().backward()
    with watch() as report:
        frozen(x)
        for _ in range(500):
            work()
        assert calls_of_ours(work) == 0
        train_epoch(*learner(), loader(x, y))
    assert report.batches == {"train": 1}


def an_ensemble(count):
    learners = [learner() for _ in range(count)]
    with watch() as report:
        for x, y in loader(*table(24)):
            sum(F.cross_entropy(model(x), y) for model, _ in learners).backward()
            for _, optimizer in learners:
                optimizer.step()
                optimizer.zero_grad()
    assert report.first_step.model.trainable == count * sum(weight.numel() for weight in mlp().parameters())


def optimizers_in_a_loop(count):
    model, (x, y) = nn.Sequential(mlp(), *(nn.Linear(CLASSES, CLASSES) for _ in range(count // 2))), table()
    optimizers = [torch.optim.SGD([weight]) for weight in model.parameters()]
    with watch() as report:
        for _ in range(3):
            F.cross_entropy(model(x), y).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    assert report.checks and not report.skipped


def optimizers_in_lightning(count):
    def step(task, batch):
        task.manual_backward(F.cross_entropy(task.net(batch[0]), batch[1]))
        for optimizer in task.optimizers():
            optimizer.step()
            optimizer.zero_grad()

    task = Stepping(step, net=nn.Sequential(mlp(), *(nn.Linear(CLASSES, CLASSES) for _ in range(count // 2))))
    task.automatic_optimization = False
    task.configure_optimizers = lambda: [torch.optim.SGD([weight]) for weight in task.parameters()]
    assert fitted(task, loader(*table(24))).report.checks


def fields(count):
    def step(task, batch):
        return F.cross_entropy(sum(map(lambda words, ids: words(ids), task.tables, batch)) / count, batch[-1])

    task = Stepping(step, tables=nn.ModuleList(nn.Embedding(5, CLASSES) for _ in range(count)))
    report = fitted(task, batches(*torch.randint(5, (count, ROWS)), table()[1]), max_steps=2).report
    assert (report.scanned_rows, report.skipped) == (ROWS, [])


@pytest.mark.parametrize("workload", [an_ensemble, optimizers_in_a_loop, optimizers_in_lightning, fields])
def test_four_times_as_many_take_four_times_the_calls(workload):
    workload(4)  # what is cached or imported once
    few, many = (calls_of_ours(lambda count=count: workload(count)) for count in (40, 160))
    assert many < 4.2 * few


def test_a_batch_of_very_many_fields_adds_the_same_for_each():
    fields(4)
    few, more, many = (calls_of_ours(lambda count=count: fields(count)) for count in (200, 400, 600))
    assert many - more < 1.02 * (more - few)
