"""A kernel asserts after the audited steps, and only the host is left to explain it."""

import itertools
import weakref
from collections import UserDict
from dataclasses import dataclass
from unittest import mock

import psutil
import pytest
import torch
import torch.nn.functional as F
from support.crashing import LATE_ROW, assert_explained, asserting, changing, computed, crashed, ending_of
from support.crashing import TestCrashes as TestCrashes
from support.jobs import VOCABULARY, reader
from support.late import Run, Stepping
from support.runs import (
    BATCH,
    CLASSES,
    FEATURES,
    NOTICERS,
    ROWS,
    Job,
    Net,
    Task,
    audited,
    callback_for,
    mlp,
    pinned,
    reset_device,
    synchronize,
    table,
    train_by_hand,
    trainer,
)
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, default_collate

from sanity_callbacks.crash.asserts import host_batches

SIM = "sim:0"
HINT = "\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."
RuntimeFault = getattr(torch, "AcceleratorError", RuntimeError)


def late_label(label=9, **loading):
    return Job(mlp(), changing(lambda x, y: (x, label)), loading=loading)


def rows_with(bad_row, rows=ROWS):
    return computed(lambda row: (torch.full((FEATURES,), row / rows), 9 if row == bad_row else row % CLASSES), rows)


def run_under(adapter, batches, task=None):
    """Any iterable, under Lightning or in a plain loop."""

    def run(ours):
        if adapter == "lightning":
            trainer(*ours, device=SIM).fit(task or Task(mlp()), batches)
        else:
            with ours[0]:
                train_by_hand(mlp().to(SIM), F.cross_entropy, batches, SIM)
                synchronize()

    return ending_of(run, callback_for(adapter))


def failing_at(step, error, loss=F.cross_entropy):
    steps = itertools.count()

    def failing(out, y):
        if next(steps) == step:
            raise error
        return loss(out, y)

    return failing


@asserting("label-range", "class 9", "train batch 3", "position 5 of the batch is row 29")
def label_computed_in_a_late_row(mend):
    return late_label(1 if mend else 9)


@asserting("index-range", "53", "`batch[0]`", "words", "train batch 3", "row 29")
def id_computed_in_a_late_row(mend):
    return Job(
        reader(60 if mend else VOCABULARY), computed(lambda row: (torch.tensor([1, 53 if row == LATE_ROW else 2]), 0))
    )


@asserting("target-range", "train batch 3", "row 29")
def binary_target_of_two(mend):
    rows = computed(lambda row: (torch.ones(FEATURES), torch.tensor([2.0 if row == LATE_ROW and not mend else 1.0])))
    return Job(nn.Sequential(mlp(1), nn.Sigmoid()), rows, loss=F.binary_cross_entropy)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_late_assert_is_explained_from_the_host(adapter, sim, workers):
    outcome = crashed(late_label(num_workers=workers), adapter, "sim:0")
    assert_explained(outcome, "label-range", "train batch 3 contains class 9", "row 29", "the device was not read")
    assert "device-side assert" in str(outcome.error)


def test_a_late_assert_in_a_stream(adapter, sim):
    class Stream(IterableDataset):
        def __len__(self):
            return ROWS

        def __iter__(self):
            return ((torch.tensor([1, 53 if row == LATE_ROW else 2]), 0) for row in range(ROWS))

    assert_explained(
        crashed(Job(reader(), Stream()), adapter, "sim:0"), "index-range", "batch 3 contains id 53", "words"
    )


@pytest.mark.parametrize(
    ("pack", "labels_of"),
    [
        (lambda x, y: {"x": x, "y": y}, lambda batch: batch["y"]),
        (lambda x, y: UserDict(x=x, y=y), lambda batch: batch["y"]),
        (lambda x, y: {"x": x, "more": [y]}, lambda batch: batch["more"][0]),
    ],
    ids=["dict", "UserDict", "nested"],
)
def test_a_late_assert_in_any_kind_of_batch(sim, pack, labels_of):
    def step(self, batch):
        return F.cross_entropy(self.head(batch["x"]), labels_of(batch))

    x, y = table()
    y[LATE_ROW] = 9
    rows = computed(lambda row: (x[row], y[row]))
    loader = DataLoader(rows, BATCH, collate_fn=lambda rows: pack(*torch.utils.data.default_collate(rows)))
    run = Run(Stepping(step, head=mlp()), loader, {"device": "sim:0"})
    outcome = ending_of(lambda ours: run.fit(*ours), callback_for("lightning"))
    assert_explained(outcome, "label-range", "train batch 3 contains class 9", "row 29")


@pytest.mark.parametrize(("first_to_notice", "subject"), [("library", "train batch 3"), ("wait", "a recent batch")])
def test_a_late_assert_with_no_dataloader(sim, first_to_notice, subject):
    x, y = table(BATCH)
    served = ((x, y + 9 * (number == 3)) for number in range(6))
    reset_device(first_to_notice)
    outcome = ending_of(lambda ours: trainer(*ours, device="sim:0").fit(Task(mlp()), served), callback_for("lightning"))
    assert_explained(outcome, "label-range", f"{subject} contains")


def test_a_late_assert_on_probabilities(adapter, sim):
    rows = computed(lambda row: (torch.full((FEATURES,), float(row != LATE_ROW)), torch.ones(1)))
    model = Net(lambda m, x: (m.head(x) * x[:, :1] / x[:, :1]).sigmoid(), head=mlp(1))
    outcome = crashed(Job(model, rows, loss=F.binary_cross_entropy), adapter, "sim:0")
    assert_explained(outcome, "non-finite", "`F.binary_cross_entropy` has most likely turned NaN")


def test_a_late_assert_with_nothing_to_go_on(adapter, sim):
    job = Job(
        mlp(),
        changing(lambda x, y: (x, 3), [LATE_ROW + 1]),
        loss=lambda out, y: F.cross_entropy(out, y + y.roll(1) * (y.roll(2) == y.roll(1)) * 9),
    )
    outcome = crashed(job, adapter, "sim:0")
    (note,) = outcome.error.__notes__
    assert outcome.codes == [] and "`batches=-1`" in note and "F.cross_entropy" in note


def test_later_pictures_are_not_kept(framework, sim):
    served, alive = [], []

    def collate(rows):
        batch = torch.utils.data.default_collate(rows)
        alive.append(sum(reference() is not None for reference in served))
        served.append(weakref.ref(batch[0]))
        return batch

    model = nn.Sequential(nn.Flatten(), nn.Linear(48, CLASSES))
    job = Job(model, torch.rand(80, 3, 4, 4), table(80)[1], loading={"collate_fn": collate})
    assert audited(job, framework, "sim:0").codes == []
    assert len(alive) == 10 and max(alive[3:]) <= 1


LIBRARY_FAILURES = [
    "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`",
    "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    "cuDNN error: CUDNN_STATUS_MAPPING_ERROR",
    "Unable to find a valid cuDNN algorithm to run convolution",
    "GET was unable to find an engine to execute this computation",
]
OTHER_FAULTS = ["an illegal memory access was encountered", "uncorrectable ECC error encountered", "misaligned address"]


@pytest.mark.parametrize("text", LIBRARY_FAILURES)
def test_a_librarys_failure_is_put_down_to_a_batch_that_breaks_the_contract(sim, text):
    job = Job(mlp(), rows_with(LATE_ROW), loss=failing_at(4, RuntimeError(text)))
    assert_explained(crashed(job, "lightning", SIM), "label-range", "train batch 3", "failure of a library")


@pytest.mark.parametrize("text", [*LIBRARY_FAILURES[1:3], *(f"CUDA error: {fault}{HINT}" for fault in OTHER_FAULTS)])
def test_with_clean_batches_another_fault_of_the_device_gets_only_its_batch(adapter, sim, text):
    loss = failing_at(3, RuntimeFault(text), lambda out, y: F.binary_cross_entropy(out.sigmoid(), y))
    outcome = crashed(Job(mlp(), table()[0], torch.ones(ROWS, CLASSES), loss), adapter, SIM)
    assert outcome.codes == []
    assert outcome.report.evidence.notes == ("the batch holds rows 24 to 31 of the dataset",)


def test_an_illegal_access_is_not_put_down_to_a_bad_label(sim):
    error = RuntimeFault(f"CUDA error: {OTHER_FAULTS[0]}{HINT}")
    outcome = crashed(Job(mlp(), rows_with(LATE_ROW), loss=failing_at(3, error)), "loop", SIM)
    assert outcome.codes == [] and "batch[1]" not in error.__notes__[0]


def test_a_label_that_the_step_leaves_out_is_not_blamed_for_a_librarys_failure(adapter, sim):
    def guarded(out, y):
        return F.cross_entropy(out, y) if y.max() < CLASSES else out.sum() * 0

    job = Job(mlp(), rows_with(LATE_ROW), loss=failing_at(4, RuntimeError(LIBRARY_FAILURES[2]), guarded))
    assert crashed(job, adapter, SIM).codes == []


@pytest.mark.parametrize("adapter", ["lightning", "loop"])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_host_that_has_run_far_ahead(adapter, sim, workers):
    batches = DataLoader(rows_with(LATE_ROW, 60 * BATCH), BATCH, num_workers=workers)
    assert_explained(run_under(adapter, batches), "label-range", "train batch 3 contains", "row 29")


def accumulating(rows, window, loss=F.cross_entropy):
    pytest.importorskip("transformers")
    job = Job(mlp(), rows, loss=loss, loading={"batch_size": 2}, training={"gradient_accumulation_steps": window})
    return crashed(job, "transformers", SIM)


@pytest.mark.parametrize("bad_row", [3, 130, 255])
def test_a_whole_window_of_accumulation(sim, bad_row):
    outcome = accumulating(rows_with(bad_row, 400), window=64)
    assert_explained(outcome, "label-range", f"train batch {bad_row // 2} contains", f"row {bad_row}")


def test_a_batch_of_the_window_that_has_yet_to_run_is_not_blamed(sim):
    assert accumulating(rows_with(28), 8, failing_at(10, RuntimeError(LIBRARY_FAILURES[0]))).codes == []


class Prefetcher:
    """Moves the next batch before it hands on the one before, as timm's does, and gives pairs."""

    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        ready = None
        for batch in self.batches:
            x, y = batch.values() if isinstance(batch, dict) else batch
            moved = x.to(SIM, non_blocking=True).mul_(2), y.to(SIM, non_blocking=True)
            if ready:
                yield ready
            ready = moved
        yield ready


@pytest.mark.parametrize("adapter", ["lightning", "loop"])
@pytest.mark.parametrize("first_to_notice", NOTICERS)
@pytest.mark.parametrize("bad_row", [9, LATE_ROW, ROWS - 1])
@pytest.mark.parametrize("pack", [list, lambda pair: dict(zip("xy", pair, strict=True))], ids=["pair", "dict"])
def test_behind_a_prefetcher(adapter, sim, first_to_notice, bad_row, pack):
    reset_device(first_to_notice)
    batches = DataLoader(
        rows_with(bad_row), BATCH, pin_memory=True, collate_fn=lambda rows: pack(default_collate(rows))
    )
    outcome = run_under(adapter, Prefetcher(batches))
    assert_explained(outcome, "label-range", f"train batch {bad_row // BATCH} contains", f"row {bad_row}")


@dataclass
class Rebinding:
    x: torch.Tensor
    y: torch.Tensor

    def to(self, device, **_):
        self.x, self.y = self.x.to(device), self.y.to(device)
        return self


@pytest.mark.parametrize("bad_row", [9, LATE_ROW])
def test_batches_that_move_themselves(sim, bad_row):
    batches = DataLoader(rows_with(bad_row), BATCH, collate_fn=lambda rows: Rebinding(*default_collate(rows)))
    task = Stepping(lambda self, batch: F.cross_entropy(self.head(batch.x), batch.y), head=mlp())
    assert_explained(run_under("lightning", batches, task), "label-range", f"row {bad_row}")


def test_a_loader_that_fills_one_tensor_again_blames_no_earlier_batch(sim):
    labels = torch.zeros(BATCH, dtype=torch.int64)

    def collate(rows):
        x, y = default_collate(rows)
        return x, labels.copy_(y)

    reset_device("launch")
    assert_explained(
        run_under("loop", DataLoader(rows_with(LATE_ROW), BATCH, collate_fn=collate)), "label-range", "row 29"
    )


def test_each_of_several_loaders_is_held_to_its_own_head(sim):
    def step(self, batch):
        return sum(F.cross_entropy(head(batch[key][0]), batch[key][1]) for key, head in self.heads.items())

    wide = computed(lambda row: (torch.ones(FEATURES), 0 if row < BATCH else 7))
    loaders = {"wide": DataLoader(wide, BATCH), "narrow": DataLoader(rows_with(LATE_ROW), BATCH)}
    task = Stepping(step, heads=nn.ModuleDict({"wide": mlp(8), "narrow": mlp()}))
    assert_explained(run_under("lightning", loaders, task), "label-range", "class 9", '`batch["narrow"][1]`', "row 29")


def test_data_on_the_device_is_not_kept_and_not_called_clean(adapter, sim):
    made, alive = [], []

    def collate(rows):
        alive.append(sum(reference() is not None for reference in made))
        x, y = (part.to(SIM, non_blocking=True) for part in default_collate(rows))
        made.append(weakref.ref(y))
        return x, y

    rows = computed(lambda row: (torch.ones(FEATURES), torch.tensor([2.0 if row == LATE_ROW else 1.0])))
    job = Job(nn.Sequential(mlp(1), nn.Sigmoid()), rows, loss=F.binary_cross_entropy, loading={"collate_fn": collate})
    outcome = crashed(job, adapter, SIM)
    assert outcome.codes == [] and max(alive) <= 1
    assert "`batch[1]` was not tested" in outcome.error.__notes__[0]


def test_nan_is_not_blamed_where_another_call_may_have_asserted(sim):
    def forward(m, x):
        return m.head(x + m.table[(x[:, 0] * 9).long()]).sigmoid()

    rows = computed(lambda row: (torch.full((FEATURES,), float(row == LATE_ROW)), torch.ones(1)))
    model = Net(forward, head=mlp(1), table=nn.Parameter(torch.ones(3, FEATURES)))
    outcome = crashed(Job(model, rows, loss=F.binary_cross_entropy), "lightning", SIM)
    (note,) = outcome.error.__notes__
    assert outcome.codes == [] and "tensor[index]" in note and "`batch[1]` is in range in the last 6 batches" in note


@pytest.mark.parametrize(("most_bytes", "most_alive"), [(10 * BATCH * 8, 10), (BATCH * 8 - 1, 0)])
def test_the_kept_bytes_are_bounded(adapter, sim, monkeypatch, most_bytes, most_alive):
    made, alive = [], []

    def collate(rows):
        alive.append(sum(reference() is not None for reference in made[:-1]))
        x, y = default_collate(rows)
        made.append(weakref.ref(y))
        return x, y

    monkeypatch.setattr(host_batches, "MOST_BYTES", most_bytes)
    assert audited(Job(mlp(), *table(30 * BATCH), loading={"collate_fn": collate}), adapter, SIM).codes == []
    assert max(alive) == max(most_alive - 1, 0)  # besides the newest, which the loop holds too


def test_a_workers_batches_take_no_file_descriptor(sim):
    counts = []

    def loss(out, y):
        counts.append(psutil.Process().num_fds())
        return F.cross_entropy(out, y)

    audited(Job(mlp(), *table(60 * BATCH), loss, loading={"num_workers": 1}), "loop", SIM)
    assert max(counts) - min(counts) < 15


@pytest.mark.parametrize("first_to_notice", NOTICERS)
def test_no_more_pinned_blocks_are_freed_after_an_assert_than_with_no_audit(adapter, sim, first_to_notice):
    def aborts(*callbacks):
        reset_device(first_to_notice)
        before = sim.aborts
        with pytest.raises(RuntimeError):
            try:
                pinned(late_label()).fit(adapter, list(callbacks), SIM)
            finally:
                count = sim.aborts - before
        return count

    assert aborts(callback_for(adapter)) <= aborts()


class TestTheSimulatedDevice:
    @pytest.fixture(autouse=True)
    def assert_on_it(self, sim):
        self.before = torch.ones(2, 2).to(SIM)
        self.block = torch.ones(2).pin_memory()
        self.block.to(SIM, non_blocking=True)

    def asserted(self, first_to_notice):
        pytest.importorskip("support.simdevice")._context.first_to_notice = first_to_notice
        F.cross_entropy(self.before, torch.tensor([0, 5]).to(SIM))

    def test_only_a_blocking_upload_waits(self):
        self.asserted("wait")
        torch.ones(2).to(SIM, non_blocking=True)
        with pytest.raises(RuntimeError, match="device-side assert triggered"):
            torch.ones(2).to(SIM)

    def test_a_library_is_first_to_notice_and_says_nothing_of_an_assert(self):
        self.asserted("library")
        with pytest.raises(RuntimeError, match="CUBLAS") as raised:
            (self.before + 1) @ self.before
        assert "assert" not in str(raised.value)
        with pytest.raises(RuntimeError, match="device-side assert triggered"):
            self.before @ self.before

    def test_a_pinned_block_that_was_uploaded_cannot_be_freed(self, sim):
        unread, before = torch.ones(2).pin_memory(), sim.aborts
        self.asserted("wait")
        del unread
        assert sim.aborts == before
        del self.block
        assert sim.aborts == before + 1


def with_labels(labels, rows=20 * BATCH):
    """Healthy rows, but for those that this dict gives another label."""
    return computed(lambda row: (torch.ones(FEATURES), labels.get(row, row % CLASSES)), rows)


def test_a_label_that_a_hook_has_mended_is_not_blamed(sim):
    class Mending(Task):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0], batch[1].clamp(min=0)

    outcome = run_under("lightning", DataLoader(with_labels({21: -1, 69: 9}), BATCH), Mending(mlp()))
    assert outcome.codes == []
    assert "in 2 of the last 20 batches, last in train batch 8 (9), but `on_after" in outcome.error.__notes__[0]


def test_the_labels_of_a_second_head_are_not_blamed(sim):
    heads, second = [mlp().to(SIM), mlp(8).to(SIM)], {row: 7 for row in range(160) if row // BATCH % 2}

    def run(ours):
        with ours[0]:
            for number, (x, y) in enumerate(DataLoader(with_labels(second | {133: 9}), BATCH)):
                F.cross_entropy(
                    heads[number % 2](x.to(SIM, non_blocking=True)), y.to(SIM, non_blocking=True)
                ).backward()
            synchronize()

    outcome = ending_of(run, callback_for("loop"))
    assert outcome.codes == [] and "outside the first step's range in 11 of" in outcome.error.__notes__[0]


def test_a_head_that_has_been_replaced_sets_no_limit(sim):
    model = mlp().to(SIM)

    def run(ours):
        with ours[0]:
            train_by_hand(model, F.cross_entropy, DataLoader(with_labels({}), BATCH), SIM)
            model[2] = nn.Linear(10, 10).to(SIM)
            loss = failing_at(2, RuntimeError(LIBRARY_FAILURES[1]))
            train_by_hand(model, loss, DataLoader(with_labels({9: 9}), BATCH), SIM)

    assert ending_of(run, callback_for("loop")).codes == []


def test_batches_that_a_loop_passed_over_before_it_trained_are_not_blamed(sim):
    batches = DataLoader(with_labels({21: -1, 69: 9}), BATCH)
    assert_explained(run_under("loop", itertools.islice(Lazily(batches), 5, None)), "label-range", "row 69")


class Lazily:
    """Starts its pass only when the first batch is asked for."""

    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        yield from self.batches


def test_a_resumed_trainer_counts_as_the_trainer_does(sim):
    hugging, callback = pytest.importorskip("support.hugging"), callback_for("transformers")

    class InOrder(hugging.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    rows = hugging.texts([9 * (row == 61) for row in range(80)])
    earlier = hugging.bert_trainer(training=hugging.texts([0] * 80), save_strategy="steps", save_steps=3, optim="sgd")
    earlier.train()
    with mock.patch.object(hugging.TrainingArguments, "device", torch.device(SIM)):
        resumed = InOrder(
            earlier.model, earlier.args, train_dataset=computed(rows.__getitem__, 80), callbacks=[callback]
        )
        resumed._load_optimizer_and_scheduler = resumed._load_from_checkpoint = lambda *_: None
        resumed.args.save_strategy = "no"
        with mock.patch.object(type(resumed.accelerator), "device", torch.device(SIM)):
            outcome = ending_of(lambda _: resumed.train("out/checkpoint-3"), callback)
    assert_explained(outcome, "label-range", "train batch 7 contains", "row 61")


def test_a_batch_of_the_epoch_before_gets_no_wrong_epoch(sim):
    loads = itertools.count()
    rows = computed(lambda row: (torch.ones(FEATURES), 9 if next(loads) == ROWS + 45 else 0))
    run = Run(Task(mlp()), DataLoader(rows, BATCH), {"device": SIM, "max_epochs": 3})
    reset_device("library")
    outcome = ending_of(lambda ours: run.fit(*ours), callback_for("lightning"))
    assert_explained(outcome, "label-range", "train batch 5 contains", "row 45", "of an earlier pass")
    assert outcome.finding.epoch is None


def test_a_step_that_catches_errors_cannot_catch_an_assert(sim):
    def catching(out, y):
        try:
            return F.cross_entropy(out, y)
        except IndexError:
            return out.sum() * 0

    reset_device("library")
    assert_explained(crashed(Job(mlp(), rows_with(LATE_ROW), loss=catching), "lightning", SIM), "label-range", "row 29")


def test_a_run_that_audits_every_batch_is_not_told_to(sim):
    job = Job(mlp(), *table(), failing_at(3, RuntimeFault("CUDA error: device-side assert triggered")))
    assert "batches=-1" not in crashed(job, "lightning", SIM, batches=-1).error.__notes__[0]


def test_an_old_batch_that_the_step_may_have_mended_is_not_blamed(sim):
    def run(ours):
        model = mlp().to(SIM)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with ours[0]:
            for at, (x, y) in enumerate(DataLoader(rows_with(10, rows=96), BATCH)):
                if y.max() >= CLASSES:
                    y = y.clamp(max=CLASSES - 1)
                optimizer.zero_grad()
                F.cross_entropy(model(x.to(SIM)), (y + 5 if at == 9 else y).to(SIM)).backward()
                optimizer.step()
            synchronize()

    outcome = ending_of(run, callback_for("loop"))
    assert outcome.codes == [] and "last in train batch 1 (9), but the step may" in str(outcome.report.evidence)
