"""Loaders that subclass or wrap a DataLoader, and the last batch."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support.late import LATE, Cases, Run, Stepping, assert_foreseen, assert_trains_on, batches, with_late
from support.runs import BATCH, CLASSES, FEATURES, ROWS, Evaluated, Task, fitted, mlp, table
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader, TensorDataset

fault, healthy = Cases(), Cases()
WORKERS = {"num_workers": 1, "multiprocessing_context": "fork"}


def mislabelled():
    x, y = table()
    return TensorDataset(x, with_late(y, 9))


class Wrapped:
    def __init__(self, loader, change=iter):
        self.loader, self.change = loader, change

    def __iter__(self):
        yield from self.change(self.loader)


class Prefetching:
    """It is its own iterator, and holds the loader's."""

    def __init__(self, loader, most=9):
        self.loader, self.most = loader, most

    def __iter__(self):
        self.batches = iter(self.loader)
        self.ahead = next(self.batches)
        return self

    def __next__(self):
        if self.ahead is None:
            raise StopIteration
        (x, y), self.ahead = self.ahead, next(self.batches, None)
        return x, y.clamp(max=self.most)


def wrapped(change):
    return Run(Task(mlp()), Wrapped(batches(mislabelled()), change))


@fault("label-range", "class 9", f"row {LATE}")
def a_wrapper_that_adds_noise():
    return wrapped(lambda loader: ((x + torch.randn_like(x), y) for x, y in loader))


@fault("label-range", "class 9")
def a_wrapper_that_reads_the_whole_epoch_first():
    return wrapped(list)


@fault("label-range", "class 9")
def a_prefetcher():
    return Run(Task(mlp()), Prefetching(batches(mislabelled())))


@fault("label-range", "class 9")
def a_subclass_that_augments_as_it_collates():
    class Augmenting(DataLoader):
        def __init__(self, dataset):
            super().__init__(dataset, BATCH, collate_fn=self.augmented)

        def augmented(self, rows):
            x, y = data.default_collate(rows)
            return x.flip(1), y

    return Run(Task(mlp()), Augmenting(mislabelled()))


@fault("label-range", "class 9", f"row {LATE}")
def accelerates_shard():
    prepare = pytest.importorskip("accelerate.data_loader").prepare_data_loader
    return Run(Task(mlp()), prepare(batches(mislabelled()), num_processes=1, process_index=0))


@healthy()
def accelerate_skips_the_batch():
    prepare = pytest.importorskip("accelerate.data_loader").prepare_data_loader
    shard = prepare(batches(mislabelled()), num_processes=1, process_index=0)
    shard.skip_batches = 5
    return Run(Task(mlp()), shard)


@healthy("the code around the DataLoader may change or drop it")
def a_wrapper_that_drops_bad_batches():
    return wrapped(lambda loader: (batch for batch in loader if batch[1].max() < CLASSES))


@healthy()
def a_wrapper_that_stops_early():
    return wrapped(lambda loader: itertools.islice(loader, 4))


@healthy()
def a_wrapper_that_takes_every_other_batch():
    return wrapped(lambda loader: itertools.islice(loader, 1, None, 2))


@healthy()
def a_wrapper_that_repeats_mended_batches():
    run = wrapped(lambda loader: itertools.cycle((x, y % CLASSES) for x, y in loader))
    run.settings["max_steps"] = 8
    return run


@healthy("the code around the DataLoader may change or drop it")
def a_prefetcher_keeps_its_workers():
    return Run(Task(mlp()), Prefetching(batches(mislabelled(), prefetch_factor=1, **WORKERS), most=3))


@healthy("the code around the DataLoader may change or drop it")
def a_subclass_keeps_its_running_iterator():
    class Endless(DataLoader):
        def __iter__(self):
            self.running = getattr(self, "running", None) or super().__iter__()
            for x, y in self.running:
                yield x, y.clamp(max=3)
            self.running = None

    return Run(Task(mlp()), Endless(mislabelled(), BATCH, **WORKERS))


def normalised():
    return nn.Sequential(nn.Linear(FEATURES, 10), nn.BatchNorm1d(10), mlp(inputs=10))


def one_over(task=None, **loading):
    return Run(task or Task(normalised()), batches(*table(ROWS + 1), **loading))


@fault("last-batch", "17 rows in batches of 8")
def a_sampler_leaves_one_row():
    return one_over(sampler=data.SubsetRandomSampler(range(17)))


@fault("last-batch", "BatchNorm2d")
def pictures_pooled_to_one_pixel():
    layers = nn.Unflatten(1, (1, 2, 3)), nn.Conv2d(1, CLASSES, (2, 3)), nn.BatchNorm2d(CLASSES), nn.Flatten()
    return one_over(Task(nn.Sequential(*layers)))


@fault("last-batch", "49 rows")
def the_step_reshapes_and_logs_by_its_row_count():
    def step(m, batch):
        x, y = batch
        loss = F.cross_entropy(m.net(x.view(x.size(0), -1)), y)
        m.log("loss", loss, batch_size=len(x))
        return loss

    return one_over(Stepping(step, net=normalised()))


@fault("last-batch", "49 rows")
def one_row_through_a_wrapper():
    run = one_over()
    return Run(run.task, Wrapped(run.loader))


@healthy()
def pictures_with_several_pixels():
    layers = nn.Unflatten(1, (1, 2, 3)), nn.BatchNorm2d(1), nn.Flatten(), mlp()
    return one_over(Task(nn.Sequential(*layers)))


@healthy("may test the batch's size")
def the_step_leaves_one_row_out():
    def step(m, batch):
        return None if len(batch[1]) < 2 else F.cross_entropy(m.net(batch[0]), batch[1])

    return one_over(Stepping(step, net=normalised()))


@healthy("may test the batch's size")
def the_layer_passes_one_row_by():
    class Lenient(nn.BatchNorm1d):
        def forward(self, x):
            rows, _ = x.shape
            return x if rows == 1 else super().forward(x)

    return one_over(Task(nn.Sequential(Lenient(FEATURES), mlp())))


@healthy("may test the batch's size")
def a_hook_switches_the_layer_off_for_one_row():
    def switch(layer, given):
        layer.train(given[0].shape[0] > 1)

    run = one_over()
    run.task.net[1].register_forward_pre_hook(switch)
    return run


@healthy()
def two_views_go_through_together():
    def step(m, batch):
        return F.cross_entropy(m.net(torch.cat([batch[0], -batch[0]])), batch[1].repeat(2))

    return one_over(Stepping(step, net=normalised()))


@healthy("collating may change it")
def the_collate_function_doubles_one_row():
    return one_over(collate_fn=lambda rows: data.default_collate(rows * 2 if len(rows) == 1 else rows))


@healthy("the code around the DataLoader may change or drop it")
def a_wrapper_drops_one_row():
    run = one_over()
    return Run(run.task, Wrapped(run.loader, lambda loader: (batch for batch in loader if len(batch[0]) > 1)))


@healthy()
def the_run_ends_before_the_last_batch():
    run = one_over()
    run.settings["limit_train_batches"] = 6
    return run


@healthy()
def the_modules_hook_ends_the_epoch_before_it():
    class Shortened(Task):
        def on_train_batch_start(self, batch, index):
            return -1 if index == 6 else None

    return one_over(Shortened(normalised()))


@healthy()
def the_step_leaves_the_last_index_out():
    class Shortened(Task):
        def training_step(self, batch, index):
            return None if index == len(self.trainer.train_dataloader) - 1 else super().training_step(batch, index)

    return one_over(Shortened(normalised()))


@pytest.mark.parametrize("case", fault)
def test_a_fault_is_foreseen(case):
    assert_foreseen(*fault[case])


@pytest.mark.parametrize("case", healthy)
def test_a_look_alike_trains_on(case):
    assert_trains_on(*healthy[case])


def test_one_row_is_enough_for_validation():
    assert fitted(Evaluated(normalised()), batches(*table()), batches(*table(ROWS + 1))).codes == []
