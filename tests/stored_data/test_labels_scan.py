"""Bad labels beyond the first batch."""

import contextlib
import inspect
import os
import random
import tracemalloc
from dataclasses import replace
from pathlib import Path

import lightning
import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.utilities import CombinedLoader
from skorch import NeuralNet, NeuralNetClassifier
from support.late import assert_confirmed
from support.runs import (
    CLASSES,
    FEATURES,
    ROWS,
    Evaluated,
    Job,
    Net,
    Stored,
    Task,
    assert_unchanged,
    audited,
    callback_for,
    fitted,
    loader,
    mlp,
    outcome_of,
    table,
    trainer,
)
from torch import nn
from torch.utils import data
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset

from sanity_callbacks import SanityError
from sanity_callbacks.stored import columns, search


def labels(bad=9, rows=(30, 41)):
    return [bad if row in rows else row % CLASSES for row in range(ROWS)]


def holding(attribute, store, read):
    """A dataset that keeps `store` in an attribute."""

    class Held(Dataset):
        def __len__(self):
            return ROWS

        def __getitem__(self, row):
            return torch.zeros(FEATURES), read(getattr(self, attribute), row)

    dataset = Held()
    setattr(dataset, attribute, store)
    return dataset


def memory_mapped(y):
    np.save("labels.npy", y)
    return np.load("labels.npy", mmap_mode="r")


class Diagnoses(Dataset):
    def __init__(self, y):
        self.patients = pd.DataFrame({"number": range(ROWS), "diagnosis": y})

    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        return torch.zeros(FEATURES), self.patients["diagnosis"][row]


class Wrapper(Dataset):
    def __init__(self, base):
        self.base = base

    def __len__(self):
        return len(self.base)

    def __getitem__(self, row):
        return self.base[row]


STORES = {
    "list": Stored,
    "array": lambda y: Stored(np.array(y)),
    "uint8 tensor": lambda y: Stored(torch.tensor(y, dtype=torch.uint8)),
    "list of tensors": lambda y: Stored(list(torch.tensor(y))),
    "memory map": lambda y: Stored(memory_mapped(y)),
    "series": lambda y: holding("labels", pd.Series(y, index=range(100, 100 + ROWS)), lambda s, row: s.iloc[row]),
    "frame": lambda y: holding("df", pd.DataFrame({"id": range(ROWS), "label": y}), lambda df, row: df["label"][row]),
    "samples": lambda y: holding(
        "samples", [(f"{n}.png", label) for n, label in enumerate(y)], lambda s, row: s[row][1]
    ),
    "tensor dataset": lambda y: TensorDataset(table()[0], torch.tensor(y)),
    "any name": lambda y: Diagnoses(y),
    "wrapper": lambda y: Wrapper(Stored(y)),
    "concatenation": lambda y: ConcatDataset([TensorDataset(*table(8)), Subset(Stored(y), range(ROWS))]),
    "nested subsets": lambda y: Subset(Subset(Stored(y), torch.arange(4, ROWS)), [*range(8), -7, 26]),
}


@pytest.mark.parametrize("store", STORES)
def test_where_labels_are_kept(framework, store):
    outcome = audited(Job(mlp(), STORES[store](labels())), framework)
    assert outcome.codes == ["label-range"] and outcome.error, outcome.report
    for text in (outcome.told_first, str(outcome.error)):
        assert "contains class 9" in text and "2 of " in text
        assert f"first row {41 if store == 'nested subsets' else 30} of" in text
        assert store != "samples" or "(30.png)" in text
    clean = audited(Job(mlp(), STORES[store](labels(rows=()))), framework)
    assert (clean.codes, clean.skipped, bool(clean.report.scanned_rows)) == ([], "", True)


@pytest.mark.parametrize("form", [np.array, list, pd.Series, torch.tensor])
def test_skorchs_y_on_both_sides_of_the_split(form):
    net = NeuralNet(mlp(), criterion=nn.CrossEntropyLoss, batch_size=8, callbacks=[callback_for("skorch")])
    net.set_params(train_split=lambda dataset, y: (Subset(dataset, range(36)), Subset(dataset, range(36, ROWS))))
    with pytest.raises(SanityError, match=r"(?s)training data, 1 of 36 rows.*row 30 of `y`.*validation.*row 41 of `y`"):
        net.fit(table()[0], form(labels()))


def test_skorchs_validation_waits_if_it_has_its_own_loss():
    class Lenient(NeuralNetClassifier):
        def get_loss(self, y_pred, y_true, X=None, training=False):
            return super().get_loss(y_pred, y_true if training else y_true.clamp(max=3))

    callback = callback_for("skorch")
    net = Lenient(mlp(), criterion=nn.CrossEntropyLoss, batch_size=8, callbacks=[callback], max_epochs=1, verbose=0)
    net.set_params(train_split=lambda dataset, y: (Subset(dataset, range(24)), Subset(dataset, range(24, ROWS))))
    outcome = outcome_of(callback, lambda: net.fit(table()[0], np.array(labels())))
    assert outcome.codes == [] and "validation labels" in outcome.skipped


class Tagging(Task):
    def training_step(self, batch, index):
        scores = self.net(torch.zeros(*batch["labels"].shape, FEATURES))
        return self.loss(scores[:, 1:].flatten(0, 1), batch["labels"][:, 1:].flatten())


def pad(rows):
    tags = [torch.as_tensor(row["labels"]) for row in rows]
    return {"labels": nn.utils.rnn.pad_sequence(tags, batch_first=True, padding_value=-100)}


def tag_rows(bad_at):
    rows = [{"labels": [0, 1, -100, 2][: 2 + row % 3]} for row in range(ROWS)]
    rows[31]["labels"][bad_at] = 7
    return rows


@pytest.mark.parametrize("kind", ["list", "arrow", "shuffled arrow"])
def test_token_tags(kind):
    def dataset(rows):
        if kind == "list":
            return rows
        arrow = pytest.importorskip("datasets").Dataset.from_list(rows)
        return arrow.select([*range(10), *range(ROWS - 1, 9, -1)]) if kind == "shuffled arrow" else arrow

    outcome = fitted(Tagging(mlp()), DataLoader(dataset(tag_rows(1)), 8, collate_fn=pad))
    assert f"first row {26 if kind == 'shuffled arrow' else 31} of" in str(outcome.error)
    assert fitted(Tagging(mlp()), DataLoader(dataset(tag_rows(0)), 8, collate_fn=pad)).codes == []  # it is sliced off


def test_an_arrow_column_of_classes():
    class Keyed(Task):
        def training_step(self, batch, index):
            return self.loss(self.net(batch["x"]), batch["label"])

    rows = pytest.importorskip("datasets").Dataset.from_dict({"x": table()[0].tolist(), "label": labels()})
    outcome = fitted(Keyed(mlp()), DataLoader(rows.with_format("torch"), 8))
    assert 'first row 30 of `Dataset["label"]`' in str(outcome.error)


def test_masks(framework):
    class Pictures(Dataset):
        masks = None

        def __len__(self):
            return ROWS

        def __getitem__(self, row):
            return torch.zeros(3, 5, 5), self.masks[row]

    pictures = Pictures()
    pictures.masks = np.full((ROWS, 5, 5), 255, dtype=np.uint8)
    pictures.masks[:, 0], pictures.masks[33, 2, 2] = 1, 156  # as uint8, 156 equals -100
    job = Job(nn.Conv2d(3, CLASSES, 1), pictures, loss=lambda out, y: F.cross_entropy(out, y.long(), ignore_index=255))
    assert "class 156" in str(audited(job, framework).error)


def test_a_hand_written_loss(framework):
    job = Job(mlp(), Stored(labels()), loss=lambda out, y: -out.log_softmax(1).gather(1, y[:, None]).mean())
    assert "first row 30" in str(audited(job, framework).error)


def test_data_module_and_combined_loaders():
    class TwoSources(Task):
        def training_step(self, batch, index):
            return sum(self.loss(self.net(x), y) for x, y in batch.values())

    class Module(lightning.LightningDataModule):
        def train_dataloader(self):
            return CombinedLoader({"new": loader(*table()), "old": DataLoader(Stored(labels()), 8)})

    assert_confirmed(fitted(TwoSources(mlp()), Module()), "label-range", "data of loader 'old' contains class 9")


def test_validation_data():
    loaders = loader(*table()), [loader(*table()), DataLoader(Stored(labels()), 8)]
    outcome = fitted(Evaluated(mlp()), *loaders)
    assert_confirmed(outcome, "label-range", "validation data of loader 1")
    assert (outcome.finding.stage, outcome.finding.batch, outcome.finding.dataloader) == ("validation", 3, 1)
    assert "validation data of loader 1" in str(fitted(Evaluated(mlp()), *loaders, num_sanity_val_steps=0).error)
    assert fitted(Evaluated(mlp()), *loaders, limit_val_batches=3).codes == []


@pytest.mark.parametrize(
    ("loading", "is_drawn"),
    [
        ({"sampler": data.SubsetRandomSampler(range(30))}, False),
        ({"sampler": [*range(8), 41]}, True),
        ({"sampler": data.WeightedRandomSampler([float(label < 9) for label in labels()], 24)}, False),
        ({"batch_size": 25, "drop_last": True}, False),
        ({"batch_size": 25}, True),
    ],
)
def test_only_rows_that_the_sampler_can_draw(framework, loading, is_drawn):
    assert audited(Job(mlp(), Stored(labels()), loading=loading), framework).codes == ["label-range"] * is_drawn


@pytest.mark.parametrize("limit", [{"limit_train_batches": 3}, {"max_steps": 3}, {"fast_dev_run": True}])
def test_rows_that_the_trainer_never_reaches(limit):
    assert fitted(Task(mlp()), DataLoader(Stored(labels()), 8), **limit).codes == []


def drop_bad_rows(rows):
    return data.default_collate([row for row in rows if row[1] < CLASSES])


def branching(out, y):
    return F.cross_entropy(out[y < 9], y[y < 9]) if (y == 9).any() else F.cross_entropy(out, y)


def rewriting(out, y):
    y[y == 9] = -100
    return F.cross_entropy(out, y)


def catching(out, y):
    try:
        return F.cross_entropy(out, y)
    except IndexError:
        return out.sum() * 0


class Skipping(data.Sampler):
    def __iter__(self):
        return iter(range(30))

    def __len__(self):
        return 30


class Stream(data.IterableDataset):
    def __iter__(self):
        return zip(*table(), strict=True)


class Growing(Stored):
    """Each batch has longer sequences than the one before."""

    def __getitem__(self, row):
        return torch.ones(CLASSES + row // 8 * 2, FEATURES), self.targets[row]


def two_tasks():
    def forward(m, x):
        return m.heads[int(x[0, 0] > 0.2)](x)

    return Job(Net(forward, heads=nn.ModuleList([nn.Linear(FEATURES, 4), nn.Linear(FEATURES, 10)])), Stored(labels()))


def sliced_head():
    return Job(Net(lambda m, x: m.head(x)[:, : 10 if x[0, 0] else 4], head=mlp(10)), Stored(labels()))


def suppressing(out, y):
    with contextlib.suppress(IndexError):
        return F.cross_entropy(out, y)
    return out.sum() * 0


def without_source(function):
    names = {"F": F}
    exec(compile(inspect.getsource(function), "gone.py", "exec"), names)
    return names[function.__name__]


def scored_by(loss):
    return lambda: Job(mlp(), Stored(labels()), loss=loss)


def stored_in_tensors(make):
    """With no loading code of the user's, only a guess about the step keeps the run from a warning."""
    return lambda: replace(make(), x=table()[0], y=torch.tensor(labels()))


HARMLESS = {
    "longer sequences": (
        lambda: Job(mlp(1), Growing(labels()), loss=lambda out, y: F.cross_entropy(out[..., 0], y)),
        "the loading code may change it",
    ),
    "a sliced head": (sliced_head, "the loading code may change it"),
    "two heads": (two_tasks, "the loading code may change it"),
    "a transform": (lambda: Job(mlp(), Stored(labels(), lambda label: min(label, 3))), "the loading code may change"),
    "a collate function": (
        lambda: Job(mlp(), Stored(labels()), loading={"collate_fn": drop_bad_rows}),
        "the loading code may change it",
    ),
    "a branch": (stored_in_tensors(scored_by(branching)), "branch on it"),
    "a handler": (stored_in_tensors(scored_by(catching)), "catches"),
    "suppress": (stored_in_tensors(scored_by(suppressing)), "catches"),
    "a handler without source": (stored_in_tensors(scored_by(without_source(catching))), "catches"),
}


@pytest.mark.parametrize("case", HARMLESS)
def test_a_suspect_that_does_no_harm_is_a_remark_and_then_withdrawn(framework, case):
    make, reason = HARMLESS[case]
    outcome = assert_unchanged(make, framework)
    (remark,) = outcome.foretold.remarks
    assert reason in remark.message and "row 30" in remark.message
    assert outcome.report.remarks == []


def test_a_suspect_that_is_never_drawn_stays_a_remark(framework):
    outcome = assert_unchanged(lambda: Job(mlp(), Stored(labels()), loading={"sampler": Skipping()}), framework)
    assert [remark.code for remark in outcome.report.remarks] == ["label-range"]


OUT_OF_REACH = {
    "not a tensor of the batch": scored_by(rewriting),
    "as it was loaded": scored_by(lambda out, y: F.cross_entropy(out, y % CLASSES)),
    "a stream": lambda: Job(mlp(), Stream()),
    "no stored labels": lambda: Job(mlp(), holding("secret", labels(rows=()), list.__getitem__)),
    "changes the stored labels": lambda: Job(mlp(), Stored(np.add(labels(rows=()), 1), lambda n: n - 1)),
}


@pytest.mark.parametrize("reason", OUT_OF_REACH)
def test_what_the_scan_cannot_judge_is_skipped(framework, reason):
    assert reason in assert_unchanged(OUT_OF_REACH[reason], framework).skipped


def test_hooks_that_may_rewrite_the_labels():
    class Remapping(lightning.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            batch[1] = batch[1].clamp(max=3)

    class Counting(lightning.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            self.latest = index

    for other, codes in ((Remapping(), []), (Counting(), ["label-range"])):
        callback = callback_for("lightning")
        run = trainer(callback, other)
        assert outcome_of(callback, lambda: run.fit(Task(mlp()), DataLoader(Stored(labels()), 8))).codes == codes  # noqa: B023


def test_no_generator_moves(framework):
    def make():
        own = random.Random(1), np.random.default_rng(1), np.random.RandomState(1), torch.Generator().manual_seed(1)

        class Jittered(Stored):
            late = None

            def __getitem__(self, row):
                self.late = self.late or np.random.default_rng(2)
                noise = own[0].random() + own[1].random() + own[2].rand() + torch.rand((), generator=own[3])
                noise += random.random() + np.random.rand() + torch.rand(()) + self.late.random()
                return torch.ones(FEATURES) * noise, min(self.targets[row], 3)

        return Job(mlp(), Jittered(labels()))

    assert_unchanged(make, framework)


def test_a_dataset_that_a_fetch_would_change(framework):
    class Halving(Stored):
        def __getitem__(self, row):
            self.rows[row] /= 2
            return self.rows[row], min(self.targets[row], 3)

    def make():
        dataset = Halving(labels())
        dataset.rows = table()[0]
        return Job(mlp(), dataset)

    assert_unchanged(make, framework)


def test_an_accuracy_read_before_the_loss_is_no_branch(framework):
    def loss(out, y):
        (out.argmax(1) == y).sum().item()
        return F.cross_entropy(out, y)

    assert audited(Job(mlp(), Stored(labels()), loss=loss), framework).codes == ["label-range"]


@pytest.mark.parametrize("rows", [(), (30, 41)])
def test_the_training_process_fetches_no_row(framework, rows):
    dataset = Stored(labels(rows=rows), lambda label: min(label, 3))
    audited(Job(mlp(), dataset), framework)
    assert sorted(dataset.fetched) == list(range(ROWS))


def test_the_parent_of_workers_fetches_nothing(framework):
    class InWorkers(Stored):
        def __getitem__(self, row):
            assert os.getpid() != parent
            return super().__getitem__(row)

    parent = os.getpid()
    job = Job(mlp(), InWorkers(labels()), loading={"num_workers": 1, "multiprocessing_context": "fork"})
    assert "first row 30" in str(audited(job, framework).error)


def test_it_can_be_turned_off(framework):
    with pytest.raises(IndexError):
        audited(Job(mlp(), Stored(labels())), framework, scan_labels=False)


def test_a_huge_store_is_read_up_to_the_budget(monkeypatch):
    monkeypatch.setattr(search, "BUDGET_SECONDS", 0.05)
    outcome = fitted(Task(mlp()), DataLoader(Stored(np.broadcast_to(0, 10**11)), 2), max_steps=1)
    assert outcome.report.scanned_rows and f"after {outcome.report.scanned_rows} of {10**11} rows" in outcome.skipped


def test_a_store_of_the_users_own_class_is_not_read():
    class Lazy:
        shape, dtype = (ROWS,), np.dtype("int64")

        def __len__(self):
            return ROWS

        def __getitem__(self, row):
            reads.append(row)
            return 0

    reads = []
    assert "no stored labels" in fitted(Task(mlp()), DataLoader(Stored(Lazy()), 8)).skipped
    assert reads == list(range(ROWS))


def test_an_array_is_not_copied():
    stored = np.zeros(4_000_000, dtype=np.int64)
    stored[1::7] = -100
    fitted(Task(mlp()), DataLoader(Stored(stored[:64]), 8), max_steps=1)
    tracemalloc.start()
    outcome = fitted(Task(mlp()), DataLoader(Stored(stored), 8), max_steps=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert outcome.report.scanned_rows == len(stored) and peak < stored.nbytes / 10


def test_a_transform_with_state_runs_in_no_process_of_the_run(framework):
    class WarmUp:
        calls = 0

        def __call__(self, label):
            self.calls += 1
            return min(label, self.calls % CLASSES)

    assert_unchanged(lambda: Job(mlp(), Stored(labels(), WarmUp())), framework)


def test_an_open_file_keeps_its_place(framework):
    def make():
        stream = stack.enter_context(open("noise", "rb", buffering=0))  # noqa: SIM115
        return Job(mlp(), Stored(labels(), lambda label: min(label, stream.read(1)[0] % CLASSES)))

    Path("noise").write_bytes(bytes(range(256)))
    with contextlib.ExitStack() as stack:
        assert_unchanged(make, framework)


def test_a_row_that_a_short_run_never_reaches_is_not_called_clean():
    outcome = fitted(Task(mlp()), DataLoader(Stored(labels()), 8), fast_dev_run=True)
    assert "row 30 of `Stored.targets` holds class 9, but this run never draws it" in outcome.skipped


def test_handlers_that_let_the_error_out_are_no_obstacle(framework):
    def loss(out, y):
        try:
            with torch.autocast("cpu", enabled=False):
                return F.cross_entropy(out, y)
        except (KeyboardInterrupt, torch.OutOfMemoryError):
            return None
        except IndexError:
            raise

    assert "warning[label-range]" in audited(stored_in_tensors(scored_by(loss))(), framework).told_first


def test_a_flag_in_the_batch_may_keep_rows_from_the_loss():
    class Flagged(Task):
        def training_step(self, batch, index):
            x, y, has_label = batch
            return self.loss(self.net(x), y) if has_label.all() else None

    y = torch.tensor(labels())
    outcome = fitted(Flagged(mlp()), loader(table()[0], y, y < CLASSES))
    assert "branch on it" in outcome.told_first and (outcome.codes, outcome.report.remarks) == ([], [])


def test_a_step_that_slices_rows_off_may_never_meet_the_label(framework):
    job = Job(mlp(), Stored(labels(rows=(24, 39))), loss=lambda out, y: F.cross_entropy(out[1:7], y[1:7]))
    outcome = audited(job, framework)
    assert outcome.codes == [] and "picks among" in outcome.skipped


def test_a_loss_for_each_position_reads_the_labels_once(monkeypatch):
    reads, block = [], columns.Block
    monkeypatch.setattr(columns, "Block", lambda values, *more: reads.append(values.shape) or block(values, *more))
    task = Task(mlp(), lambda out, y: sum(F.cross_entropy(out, y[:, at]) for at in range(20)))
    stored = Stored(np.zeros((ROWS, 20), np.int64))
    assert fitted(task, DataLoader(stored, 8), max_steps=1).report.scanned_rows == ROWS
    assert reads.count((ROWS, 20)) == 1


def test_a_scanned_tensor_can_still_be_resized():
    x, y = table()
    assert fitted(Task(mlp()), loader(x, y)).report.scanned_rows == ROWS
    assert (x.resize_(1000).shape, y.resize_(1000).shape) == ((1000,), (1000,))
