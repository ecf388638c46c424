"""When the run is looked at, what that costs, and the runs that only look ruined."""

import copy
import gc
import itertools
import re
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from support.crashing import computed
from support.runs import (
    BATCH,
    CLASSES,
    FEATURES,
    Job,
    Net,
    Task,
    assert_unchanged,
    audited,
    callback_for,
    fitted,
    loader,
    mlp,
    outcome_of,
    python,
    script,
    table,
)  # fmt: skip
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Subset

from sanity_callbacks import ConfigError, SanityWarning, watch


def spoilt(*batches, rows=48, value=torch.nan, **loading):
    x, y = table(rows)
    for batch in batches:
        x[batch * BATCH] = value
    return DataLoader(computed(lambda at: (x[at], y[at]), rows), BATCH, **loading)


def learner(model=None, lr=0.05):
    model = model or mlp()
    return model, torch.optim.SGD(model.parameters(), lr=lr)


def epoch_of(model, optimizer, batches, loss=F.cross_entropy):
    for x, y in batches:
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()


def watched(run, **options):
    block = callback_for("loop", **options)

    def in_the_block():
        with block:
            return run()  # which keeps its result alive

    return outcome_of(block, in_the_block)


def test_it_warns_once_when_the_next_pass_begins():
    warned_by = []
    with warnings.catch_warnings(record=True) as caught, watch() as report:
        warnings.simplefilter("always")
        model, optimizer = learner()
        batches = spoilt(3)
        for epoch in range(1, 4):
            epoch_of(model, optimizer, batches)
            warned_by.append((epoch, len(caught)))
    assert warned_by == [(1, 0), (2, 1), (3, 1)] and len(caught) == 1
    assert "since batch 3 of epoch 1" in report.findings[0].message


def test_the_epoch_is_the_loops_own_and_each_may_have_a_loader_of_its_own():
    def run():
        model, optimizer = learner()
        for epoch in range(1, 5):
            for x, y in spoilt(*[4] * (epoch == 3)):
                epoch_of(model, optimizer, [(x, y)])
        return model

    finding = watched(run).finding
    assert (finding.epoch, finding.batch) == (3, 4) and 'audit_batch="15-16"' in finding.help


@pytest.mark.parametrize("loading", [{"shuffle": True}, {"num_workers": 1}])
def test_the_rows_are_those_that_were_drawn(loading):
    finding = watched(lambda: epoch_of(*(held := learner()), spoilt(5, rows=96, **loading)) or held).finding
    assert re.search(rf"batch {finding.batch} holds rows", str(finding))
    assert "shuffle" in loading or (finding.batch, "rows 40 to 47" in str(finding)) == (5, True)


def test_an_interrupted_run_is_looked_at():
    model, optimizer = learner()
    with pytest.warns(match="weights are NaN"), pytest.raises(KeyboardInterrupt), watch() as report:
        epoch_of(model, optimizer, itertools.islice(spoilt(3), 5))
        raise KeyboardInterrupt
    assert report.codes == ["non-finite"]


def test_fail_on_warning_stops_the_run_at_the_next_pass():
    steps = []
    task = Task(mlp(), lambda out, y: steps.append(1) or F.cross_entropy(out, y))
    outcome = fitted(task, spoilt(3), max_epochs=3, options={"fail_on": "warning"})
    assert outcome.error and len(steps) == 6


def test_lightning_with_no_dataloader():
    finding = fitted(Task(mlp()), iter(list(spoilt(3))), max_epochs=1).finding
    assert "since batch 3 of epoch 0" in finding.message


def test_a_loop_that_leaves_out_each_nan_loss():
    def run():
        model, optimizer = learner(nn.Linear(FEATURES, CLASSES, bias=False))
        for x, y in spoilt(3, value=0):
            if (loss := F.cross_entropy(out := model(x), y) + out.square().sum(1).sqrt().mean()).isfinite():
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        return model

    assert "still finite in batch 3" in watched(run).finding.message


def test_freed_weights_leave_a_remark():
    outcome = watched(lambda: epoch_of(*learner(), spoilt(3)))
    (remark,) = outcome.report.remarks
    assert outcome.codes == outcome.warned == [] and "NaN since batch 3" in remark.message


def test_a_later_fold():
    def run():
        for fold in range(3):
            model, optimizer = learner()
            for _ in range(2):
                epoch_of(model, optimizer, spoilt(*[2] * (fold == 1)))

    assert "NaN since batch 2" in watched(run).finding.message


def live_tensors():
    return sum(type(value) is torch.Tensor for value in gc.get_objects())


def test_a_long_pass_takes_bounded_memory_and_gives_a_narrow_range():
    (model, optimizer), (x, y), kept = learner(nn.Linear(FEATURES, CLASSES)), table(BATCH), []

    def run():
        before = live_tensors()
        epoch_of(model, optimizer, ((x * (torch.nan if step == 3001 else 1), y) for step in range(5000)))
        kept.append(live_tensors() - before)

    first, last = map(int, re.search(r"between batch (\d+) and batch (\d+)", watched(run).finding.message).groups())
    assert first < 3001 <= last <= first + 8 and kept[0] < 1100


def test_skorchs_history_gives_the_very_batch_of_a_long_pass():
    pytest.importorskip("skorch")
    x, y = table(1500)
    x[1001] = torch.nan
    job = Job(mlp(), computed(lambda at: (x[at], y[at]), 1500), loading={"batch_size": 1})
    assert audited(job, "skorch").finding.batch == 1001


@pytest.mark.parametrize("device", ["cpu", "sim:0"])
def test_a_loss_that_owns_much_memory_is_not_kept(device, sim):
    def loss(out, y):
        value = (F.cross_entropy(out, y) * out.new_ones(2**16))[-1]  # as `mse_loss` owns the memory of its terms
        storages.append(weakref.ref(value.untyped_storage()))
        most_alive.append(sum(storage() is not None for storage in storages))
        return value

    storages, most_alive = [], []
    finding = audited(Job(mlp(), spoilt(3).dataset, loss=loss), "loop", device).finding
    assert max(most_alive) == 1
    assert ("since batch 3" if device == "cpu" else "between batch 0 and batch 5") in finding.message


def test_the_losses_are_kept_on_a_device(adapter, sim):
    assert audited(Job(mlp(), spoilt(3).dataset), adapter, "sim:0").finding.batch == 3


def test_a_healthy_pass_begins_with_one_read(sim):
    def reads(block):
        (model, optimizer), batches, counts = learner(mlp().to("sim:0")), loader(*table()), []
        with block:
            for _ in range(4):
                start = sim.host_reads, sim.kernels
                epoch_of(model, optimizer, ((x.to("sim:0"), y.to("sim:0")) for x, y in batches))
                counts.append((sim.host_reads - start[0], sim.kernels - start[1]))
        return counts[1:]

    for (bare_reads, bare_kernels), ours in zip(reads(watch(enabled=False)), reads(watch()), strict=True):
        assert ours[0] == bare_reads + 1 and ours[1] <= bare_kernels + 1


def test_a_new_pass_for_each_step_is_not_read_each_time(sim):
    (model, optimizer), batches = learner(mlp().to("sim:0")), loader(*table())
    with watch():
        for step in range(30):
            before = sim.host_reads
            epoch_of(model, optimizer, [[column.to("sim:0") for column in next(iter(batches))]])
            assert step < 3 or sim.host_reads == before


def test_the_trainers_gradient_norm_shows_it_inside_a_pass():
    pytest.importorskip("transformers")
    callback, told = callback_for("transformers"), []

    def loss(out, y):
        told.append(bool(callback.report.findings))
        return F.cross_entropy(out, y)

    job = Job(mlp(), spoilt(3, rows=160).dataset, loss=loss, training={"logging_steps": 5, "max_grad_norm": 1.0})
    outcome_of(callback, lambda: job.fit("transformers", [callback]))
    assert told.index(True) == 5


def scaled_epochs(batches, epochs=2, term=lambda out: 0):
    (model, optimizer), scaler = learner(), torch.amp.GradScaler("cpu")
    for _ in range(epochs):
        for x, y in batches:
            optimizer.zero_grad()
            scaler.scale(F.cross_entropy(out := model(x), y) + term(out)).backward()
            scaler.step(optimizer)
            scaler.update()
    return model, scaler


def test_a_scaler_that_skips_every_step():
    finding = watched(lambda: scaled_epochs(spoilt(*range(5, 30), rows=240), epochs=1)).finding
    assert "skip every step" in finding.message and "since batch 5" in finding.message


def test_a_scaler_that_skips_every_step_of_a_finite_loss():
    steps = itertools.count()
    outcome = watched(
        lambda: scaled_epochs(spoilt(rows=240), term=lambda out: (out * 0 + (next(steps) < 5)).sqrt().sum())
    )
    assert "skip every step" in outcome.finding.message and "no gradient is finite" in str(outcome.finding)


def test_a_scaler_that_skips_a_few_steps():
    outcome = watched(lambda: scaled_epochs(spoilt(4, 28, 29, rows=240), epochs=3))
    assert outcome.codes == outcome.report.remarks == []


def test_a_nan_loss_that_does_no_harm(adapter):
    def job():
        x, y = table()
        y[-2 * BATCH :] = -100
        return Job(mlp(), computed(lambda at: (x[at], y[at]), 48))

    assert assert_unchanged(job, adapter).report.remarks == []


def test_minus_infinity_and_an_uninitialised_weight_that_is_never_used():
    prior, spare = torch.tensor([0, 0, 0, 0, -torch.inf]), torch.full((3,), torch.nan)
    model = Net(lambda m, x: m.net(x) + m.prior, net=mlp(5), prior=nn.Parameter(prior), spare=nn.Parameter(spare))
    assert audited(Job(model, *table()), "loop").codes == []


@pytest.mark.parametrize("kind", ["one pass", "several passes", "on a copy"])
def test_a_range_test(kind):
    def run():
        model, optimizer = learner()
        start, (trial, raising) = copy.deepcopy(model.state_dict()), learner(copy.deepcopy(model))
        if kind != "on a copy":
            trial, raising = model, optimizer
        for _ in range(4 if kind == "several passes" else 1):
            for batch in batches:
                epoch_of(trial, raising, [batch], F.mse_loss)
                raising.param_groups[0]["lr"] *= 2 if kind == "several passes" else 10
        assert trial[0].weight.isnan().any()
        model.load_state_dict(start)
        optimizer.param_groups[0]["lr"] = 0.01
        for _ in range(2):
            epoch_of(model, optimizer, batches, F.mse_loss)
        return model, optimizer, trial, raising

    x = torch.randn(96, FEATURES)
    batches = loader(x, x[:, :CLASSES])
    assert watched(run).codes == []


def test_a_slow_range_test():
    def run():
        model, optimizer = learner(lr=0.5)
        start = copy.deepcopy(model.state_dict())
        for _ in range(20):
            epoch_of(model, optimizer, batches, F.mse_loss)
            optimizer.param_groups[0]["lr"] += 0.5
        assert model[0].weight.isnan().any()
        return model.load_state_dict(start), model

    batches = loader(x := torch.randn(16, FEATURES), 5 * x[:, :CLASSES])
    assert watched(run).codes == []


@pytest.mark.parametrize("on_the_training_data", [False, True])
def test_a_roll_back_after_an_evaluation(on_the_training_data):
    def run():
        model, optimizer = learner()
        for _ in range(2):
            kept = copy.deepcopy(model.state_dict())
            epoch_of(model.train(), optimizer, batches)
            model.train(not on_the_training_data)
            for x, _ in held_out:
                with torch.no_grad():
                    out = model(x)
            if out.isnan().any():
                model.load_state_dict(kept)
        return model

    batches = spoilt(3)
    held_out = batches if on_the_training_data else spoilt()
    assert watched(run).codes == []


def test_a_roll_back_after_the_audited_validation():
    def run():
        model, optimizer = learner()
        kept = copy.deepcopy(model.state_dict())
        epoch_of(model, optimizer, spoilt(3))
        with torch.no_grad():
            assert sum(F.cross_entropy(model.eval()(x), y) for x, y in spoilt()).isnan()
        return model if restores and model.load_state_dict(kept) else None

    for restores in (True, False):  # without a roll-back, the model is freed before the last look
        outcome = watched(run)
        assert "validation" in outcome.report.batches and outcome.codes == ["non-finite"] * (not restores)


def test_a_crash_after_the_warning_repeats_when_it_began():
    model, optimizer = learner()
    with pytest.warns(match="since batch 3"), pytest.raises(ValueError, match="invalid") as raised, watch():
        for _ in range(2):
            epoch_of(model, optimizer, spoilt(3))
        torch.distributions.Categorical(logits=model(table()[0]), validate_args=True)
    assert "NaN since batch 3" in raised.value.__notes__[0]


@pytest.mark.filterwarnings("error::sanity_callbacks.SanityWarning")
@pytest.mark.parametrize(("epochs", "kind"), [(2, SanityWarning), (1, KeyboardInterrupt)])
def test_with_warnings_as_errors(epochs, kind):
    (model, optimizer), batches = learner(), spoilt(3)
    with pytest.raises(kind), watch() as report:
        for _ in range(epochs):
            epoch_of(model, optimizer, batches)
        raise KeyboardInterrupt
    assert [finding.severity for finding in report.findings] == ["warning"]


def test_the_rows_of_a_split_are_the_datasets_own():
    batches = DataLoader(Subset(spoilt(5).dataset, range(47, 0, -1)), 4)
    finding = watched(lambda: epoch_of(*(held := learner()), batches) or held).finding
    assert "batch 1 holds rows 43, 42, 41, 40 of the dataset before its split" in str(finding)


def test_check_does_not_pass_a_batch_that_it_never_reached():
    text = """
        import torch
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(20):
            optimizer.zero_grad()
            model(torch.ones(4, 2)).mean().backward()
            optimizer.step()
    """
    checked, run = (
        python("-m", "sanity_callbacks", how, "--audit-batch", "12", script(text)) for how in ("check", "run")
    )
    assert (checked.returncode, run.returncode) == (2, 0) and "use `sanity-callbacks run`" in checked.stdout


def test_one_of_two_like_networks():
    def run():
        pairs = [learner(), learner()]
        for _ in range(2):
            for x, y in batches:
                for at, (model, optimizer) in enumerate(pairs):
                    epoch_of(model, optimizer, [(x.nan_to_num() if at else x, y)])
        return pairs

    batches = spoilt(4)
    assert "NaN since batch 4 of epoch 0" in watched(run).finding.message


def test_the_batch_inside_a_window_of_accumulation():
    finding = fitted(Task(mlp()), spoilt(13, rows=160), accumulate_grad_batches=4).finding
    assert finding.batch == 13 and "audit_batch=13" in finding.help and "nan," not in str(finding)


def test_a_loop_that_calls_no_backward():
    def run():
        model, optimizer = learner()
        for x, y in spoilt(3):
            weights = list(model.parameters())
            gradients = torch.autograd.grad(F.cross_entropy(model(x), y), weights)
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.grad = gradient
            optimizer.step()
        return model

    assert "the weights are NaN" in watched(run).finding.message


@pytest.mark.parametrize("inner_pass", ["gradient penalty", "reentrant checkpoint"])
def test_a_pass_inside_the_step_is_not_counted(inner_pass):
    def forward(m, x):
        x = x.clone().requires_grad_()
        if inner_pass == "reentrant checkpoint":
            return checkpoint(m.net, x, use_reentrant=True)
        (slope,) = torch.autograd.grad((out := m.net(x)).sum(), x, create_graph=True)
        return out + slope.square().mean()

    finding = audited(Job(Net(forward, net=mlp()), spoilt(4).dataset), "loop").finding
    assert finding.batch == 4 and 'audit_batch="3-4"' in finding.help


def test_a_step_that_replaces_nan_with_zero():
    job = Job(mlp(), spoilt(3, rows=96).dataset, loss=lambda out, y: F.cross_entropy(out, y).nan_to_num())
    assert "the loss has been 0 since batch 3" in audited(job, "loop").finding.message


def test_an_ignored_rule_keeps_no_loss():
    model, optimizer = learner()
    hook = torch.autograd._make_grads
    with watch(ignore="non-finite") as report:
        epoch_of(model, optimizer, spoilt(3))
        assert torch.autograd._make_grads is hook
    assert report.findings == []


def test_only_the_chosen_batch_is_audited(adapter):
    modes = []

    def loss(out, y):
        modes.append(bool(torch._C._len_torch_function_stack()))
        return F.cross_entropy(out, y)

    outcome = assert_unchanged(lambda: modes.clear() or Job(mlp(), *table(80), loss), adapter, audit_batch=6)
    assert [at for at, is_audited in enumerate(modes) if is_audited] == [0, 6] and outcome.report.batches["train"] == 2


def test_the_chosen_batch_of_a_loop_with_no_loader():
    (model, optimizer), (x, y) = learner(), table(BATCH)
    outcome = watched(lambda: epoch_of(model, optimizer, ((x / (at != 7), y) for at in range(12))), audit_batch=7)
    assert outcome.error and outcome.finding.batch == 7


def test_a_chosen_batch_that_never_comes(adapter):
    assert "in a run of 6 backward passes" in audited(Job(mlp(), *table()), adapter, audit_batch=99).skipped


@pytest.mark.parametrize("value", [-1, "5-3", "last", 1.5, True, "1-2-3"])
def test_a_value_that_names_no_batch(value):
    with pytest.raises(ConfigError, match="audit_batch"):
        watch(audit_batch=value)


def test_a_warm_up_does_not_hold_the_warning_back_until_the_model_is_freed():
    def run():
        model, optimizer = learner()
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.01, total_iters=500)
        batches = spoilt(5, rows=256)
        for _ in range(10):
            epoch_of(model, optimizer, batches)
            schedule.step()

    assert "since batch 5 of epoch 0" in watched(run).finding.message


def regressed(lr, epochs, outlier=None):
    def run():
        model, optimizer = learner(nn.Linear(FEATURES, 1) if outlier is None else mlp(1), lr)
        batches = DataLoader(computed(lambda at: (x[at], x[at, 1:2]), len(x)), BATCH)
        for _ in range(epochs):
            epoch_of(model, optimizer, batches, F.mse_loss)
        return model

    x = table(256)[0]
    x[100, 0] = outlier or 0
    return watched(run).finding


@pytest.mark.parametrize(("epochs", "state"), [(20, "NaN"), (5, "huge")])
def test_a_divergence_whose_loss_is_infinite_for_whole_passes(epochs, state):
    finding = regressed(0.85, epochs)
    assert finding.message.startswith(f"training has diverged, and the weights are {state}")
    assert finding.help.startswith("lower the learning rate")


def test_a_sudden_jump_names_its_rows():
    finding = regressed(0.001, 3, outlier=-999999)
    assert "in batch 12 of epoch 0, which holds rows 96 to 103" in str(finding) and "outlier" in finding.help
