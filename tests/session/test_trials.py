"""The trials of a search neither hear of each other nor lose a finding."""

import contextlib
import itertools
import json
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch.nn.functional as F
from lightning.pytorch.loops import fit_loop
from support.loops import learner, train_epoch, update
from support.runs import Job, callback_for, loader, mlp, python, script, table
from torch import nn

from sanity_callbacks import SanityError, SanityWarning, watch


@pytest.fixture
def eager_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    yield
    sys.setswitchinterval(interval)


@pytest.fixture
def one_loader_request_at_a_time(monkeypatch):
    """Lightning patches the DataLoader classes for each request, and two threads can race to undo that."""
    request, lock = fit_loop._request_dataloader, threading.Lock()

    def in_turn(source):
        with lock:
            return request(source)

    monkeypatch.setattr(fit_loop, "_request_dataloader", in_turn)


@pytest.mark.parametrize("way", ["lightning", "skorch", "loop"])
def test_each_thread_gets_its_own_findings(way, eager_switching, one_loader_request_at_a_time):
    faults = {
        "none": (F.cross_entropy, 0, []),
        "softmax": (lambda out, y: F.cross_entropy(out.softmax(1), y), 0, ["wrong-activation"]),
        "labels": (F.cross_entropy, 1, ["label-range"]),
    }
    names = [*faults, "none"]
    together = threading.Barrier(len(names))

    def trials(name):
        (loss, shift, _), found = faults[name], []
        together.wait()
        for _ in range(5):
            (x, y), callback = table(), callback_for(way)
            with contextlib.suppress(SanityError):
                Job(mlp(), x, y + shift, loss).fit(way, [callback])
            found.append(callback.report.codes)
        return found

    with warnings.catch_warnings(), ThreadPoolExecutor(len(names)) as pool:
        warnings.simplefilter("ignore")
        assert list(pool.map(trials, names)) == [[faults[name][2]] * 5 for name in names]


def test_another_threads_training_is_not_audited(eager_switching):
    def train_badly():
        model, optimizer = learner()
        while not is_over.is_set():
            F.cross_entropy(model(table()[0]).softmax(1), table()[1]).backward()
            optimizer.step()

    is_over, other = threading.Event(), threading.Thread(target=train_badly)
    other.start()
    try:
        for _ in range(10):
            with watch() as report:
                train_epoch(*learner(), loader(*table()))
            assert (report.codes, report.batches) == ([], {"train": 1})
    finally:
        is_over.set()
        other.join()


@pytest.mark.parametrize("fault", ["nan", "labels"])
def test_a_caught_error_does_not_fail_the_next_trial(fault):
    finished = []
    with watch():
        for trial in (fault, "healthy", "healthy"):
            (model, optimizer), (x, y) = learner(), table()
            with contextlib.suppress(Exception):
                for inputs, labels in loader(x, y + (trial == "labels")):
                    update(optimizer, F.cross_entropy(model(inputs) / (trial != "nan"), labels))
                finished.append(trial)
    assert finished == ["healthy"] * 2


@pytest.mark.parametrize("shares_a_backbone", [False, True])
def test_trials_may_share_a_stream_of_batches(shares_a_backbone):
    def trial(temperature):
        model, optimizer = learner(nn.Sequential(*[backbone] * shares_a_backbone, mlp()))
        for x, y in itertools.islice(stream, 3):
            update(optimizer, F.cross_entropy(model(x) / temperature, y))
        finished.append(temperature)

    backbone, finished = nn.Linear(6, 6).requires_grad_(False), []
    with watch():
        stream = iter(loader(*table(96)))
        for temperature in (0, 1, 2):
            with contextlib.suppress(SanityError):
                trial(temperature)
    assert finished == [1, 2]


def test_a_caught_error_does_not_fail_the_next_fit_with_the_same_callback(adapter):
    callback, (x, y) = callback_for(adapter), table()
    with pytest.raises(SanityError):
        Job(mlp(), x, y + 1).fit(adapter, [callback])
    Job(mlp(), x, y).fit(adapter, [callback])
    assert (callback.report.codes, callback.report.batches) == ([], {"train": 1})


def test_an_except_around_next_cannot_swallow_a_finding():
    """The declared class count is compared when the step ends, which is at the next fetch."""
    (model, optimizer), batches, steps = learner(), loader(*table()), 0
    given = iter(batches)
    with pytest.raises(SanityError, match="num-classes"), watch(num_classes=7):
        for steps in range(20):  # noqa: B007
            try:
                x, y = next(given)
            except Exception:
                x, y = next(given := iter(batches))
            update(optimizer, F.cross_entropy(model(x), y))
    assert steps <= 1


SWEEP = """
    import torch, torch.nn.functional as F
    x, y = torch.randn(32, 6), torch.arange(32) % 4
    for temperature in (1, 0, 2):  # each frees the model of the one before
        model = torch.nn.Linear(6, 4)
        optimizer = torch.optim.SGD(model.parameters())
        try:
            for inputs, labels in torch.utils.data.DataLoader(list(zip(x, y)), 8):
                optimizer.zero_grad()
                F.cross_entropy(model(inputs) / temperature, labels).backward()
                optimizer.step()
            print("finished")
        except Exception:
            print("pruned")
"""


def test_a_sweep_under_the_command():
    done = python("-m", "sanity_callbacks", "run", script(SWEEP))
    assert (done.returncode, done.stdout.count("pruned"), done.stdout.count("finished")) == (0, 1, 2)


SEARCH = """
    import multiprocessing, sys, torch, torch.nn.functional as F
    from concurrent.futures import ProcessPoolExecutor
    from sanity_callbacks import audit

    def trial(number):
        model = torch.nn.Linear(6, 4)
        with audit(model, report_path="report.json"):
            scores = model(torch.randn(8, 6))
            F.cross_entropy(scores.softmax(1) if number == 1 else scores, torch.arange(8) % 4).backward()

    if __name__ == "__main__":
        with ProcessPoolExecutor(2, multiprocessing.get_context(sys.argv[1])) as pool:
            list(pool.map(trial, range(6)))
        trial(6)
"""


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_the_workers_of_a_search_share_one_report_file(start):
    done = python(script(SEARCH), start)
    assert done.returncode == 0 and SanityWarning.__name__ in done.stdout, done.stdout
    latest = json.loads(Path("report.json").read_text())
    assert latest["findings"] == [] and sorted(len(run["findings"]) for run in latest["earlier_runs"]) == [0] * 5 + [1]
    assert sorted(path.name for path in Path().iterdir() if path.is_file()) == ["report.json", "train.py"]
