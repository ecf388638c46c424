"""`watch()` finds the work that an update depends on, in loops whose first call or backward is something else."""

import pytest
import torch
import torch.nn.functional as F
from support.runs import CLASSES, FEATURES, assert_out_of_the_hot_path, loader, mlp, table
from support.updating import remarks_of, sgd, update, watched
from torch import nn
from torch.utils.checkpoint import checkpoint


def actor_and_critic(update_actor, period=2):
    def train():
        actor, critic = mlp(FEATURES), mlp(1)
        for_actor, for_critic = sgd(actor), sgd(critic)
        for step in range(1, 4 * period + 1):
            states = torch.randn(8, FEATURES)
            update(for_critic, F.mse_loss(critic(states), torch.randn(8, 1)))
            if step % period == 0:
                update_actor(for_actor, critic(actor(states)))

    return watched(train)


@pytest.mark.parametrize("period", [2, 5])
def test_an_optimizer_that_starts_late(period):
    outcome = actor_and_critic(lambda optimizer, worth: ((-worth.mean()).backward(), optimizer.step()), period)
    assert outcome.codes == ["stale-gradient"] and "`actor`" in outcome.finding.message
    outcome = actor_and_critic(lambda optimizer, worth: update(optimizer, -worth.mean()), period)
    assert (outcome.codes, outcome.report.remarks, outcome.report.batches) == ([], [], {"train": 2})


def test_the_loss_of_a_late_optimizer_is_audited():
    outcome = actor_and_critic(lambda optimizer, worth: update(optimizer, F.mse_loss(worth, torch.ones(8))))
    assert outcome.codes == ["target-shape"]


def test_the_wait_for_an_unused_optimizer_ends():
    def train():
        model, unused, (x, y) = mlp(), sgd(mlp()), table()  # noqa: F841
        optimizer = sgd(model)
        for _ in range(55):
            update(optimizer, F.cross_entropy(model(x), y))
        assert_out_of_the_hot_path()
        assert nn.Module.__call__ is nn.Module._wrapped_call_impl

    assert watched(train).report.batches == {"train": 1}


def test_a_model_that_first_runs_inside_a_checkpoint():
    def train():
        model, (x, y) = mlp(), table()
        optimizer = sgd(model)
        scores = checkpoint(model, x.requires_grad_(), use_reentrant=True)
        update(optimizer, F.cross_entropy(scores, y))

    outcome = watched(train)
    assert (outcome.codes, outcome.report.batches, outcome.skipped) == ([], {"train": 1}, "")


@pytest.mark.parametrize("has_a_loader", [False, True])
@pytest.mark.parametrize("is_faulty", [False, True])
def test_the_loss_after_an_attack(is_faulty, has_a_loader):
    def train():
        model = mlp()
        optimizer = sgd(model)
        for x, y in loader(*table()) if has_a_loader else [table()] * 3:
            noise = torch.zeros_like(x, requires_grad=True)
            for _ in range(10):
                F.cross_entropy(model(x + noise), y).backward()
                noise = (noise + 0.01 * noise.grad.sign()).detach().requires_grad_()
            scores = model(x + noise.detach())
            update(optimizer, F.cross_entropy(scores.softmax(1) if is_faulty else scores, y))

    outcome = watched(train)
    assert (outcome.codes, outcome.report.batches) == (["wrong-activation"] * is_faulty, {"train": 1})


@pytest.mark.parametrize("is_an_attack", [False, True])
def test_a_pass_in_eval_mode_within_each_step_is_not_the_evaluation(is_an_attack):
    def train():
        model = nn.Sequential(nn.Dropout(), mlp())
        optimizer = sgd(model)
        for x, y in loader(*table()):
            with torch.set_grad_enabled(is_an_attack):
                loss = F.cross_entropy(model.eval()(x.requires_grad_()), y)
            if is_an_attack:
                torch.autograd.grad(loss, x)
            update(optimizer, F.cross_entropy(model.train()(x), y))
        with torch.no_grad():
            for x, y in loader(*table()):
                F.cross_entropy(model(x), y)

    assert watched(train).codes == ["wrong-mode"]


def test_a_loss_module_that_calls_the_model():
    class Smoothness(nn.Module):
        def forward(self, model, x):
            return F.mse_loss(model(x + 0.1), model(x).detach())

    def train():
        model, smoothness = mlp(), Smoothness()
        optimizer = sgd(model)
        for x, _ in loader(*table()):
            update(optimizer, smoothness(model, x))

    report = watched(train).report
    assert (report.run.model, report.first_step.model.trainable) == ("Sequential", 114)


@pytest.mark.parametrize("replays", [False, True])
def test_the_table_shows_what_the_loss_depends_on(replays):
    def train():
        model, seen, scores = mlp(), [], []
        optimizer = sgd(model)
        for _ in range(16):
            seen.append(observation := torch.randn(1, FEATURES))
            scores.append(model(observation))
        replayed = torch.cat(seen)
        update(optimizer, F.mse_loss(model(replayed) if replays else torch.cat(scores), torch.ones(16, CLASSES)))

    (tensor,) = watched(train).report.first_step.tensors
    assert tensor[:2] == (("replayed", (16, FEATURES)) if replays else ("observation", (1, FEATURES)))


def test_training_after_a_first_evaluation():
    def train():
        model, (x, y) = nn.Sequential(nn.Dropout(), mlp()).eval(), table()
        optimizer = sgd(model)
        with torch.no_grad():
            F.cross_entropy(model(x), y)
        for _ in range(3):
            update(optimizer, F.cross_entropy(model(x), y))

    assert remarks_of(watched(train)) == ["wrong-mode"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_no_grad_can_be_scripted_while_it_is_a_sign():
    def doubled(x):
        with torch.no_grad():
            return x * 2

    def train():
        model, (x, y) = mlp(), table()
        optimizer = sgd(model)
        for _ in range(3):
            update(optimizer, F.cross_entropy(model(x), y))
        assert torch.jit.script(doubled)(torch.ones(1)) == 2

    assert watched(train).codes == []


def test_pseudo_labels_from_a_new_loader_are_no_evaluation():
    def train():
        model = nn.Sequential(nn.BatchNorm1d(FEATURES), nn.Dropout(), mlp())
        optimizer = sgd(model)
        for _ in range(2):
            for x, y in loader(*table()):
                with torch.no_grad():
                    guessed = model(x).argmax(1)
                    (guessed == y).sum()
                update(optimizer, F.cross_entropy(model(x + 0.1), guessed))

    report = watched(train).report
    assert (report.findings, report.remarks, report.batches) == ([], [], {"train": 1})
