import copy

import pytest
import torch
import torch.nn.functional as F
from support.runs import CLASSES, FEATURES, Job, Net, audited, loader, mlp, table
from support.updating import TestUpdates as TestUpdates
from support.updating import Training, by_hand, remarks_of, sgd, silent, sound, update, watched
from torch import nn


def gan_with_optimizers_of(first, second):
    parts = nn.ModuleDict({"maker": mlp(FEATURES), "critic": mlp(1)})
    for_critic, for_maker = sgd(parts[first]), sgd(parts[second])

    def step(x, y):
        fake = parts.maker(torch.randn_like(x))
        update(for_critic, parts.critic(fake.detach()).mean() - parts.critic(x).mean())
        update(for_maker, -parts.critic(fake).mean())

    return Training(parts, [for_critic, for_maker], step)


@silent("unoptimized-parameter", "two optimizers hold", "critic` and none holds", "maker`, so")
def both_built_from_the_critic(mend):
    return gan_with_optimizers_of("critic", "maker" if mend else "critic")


def test_both_built_from_the_generator():
    outcome = gan_with_optimizers_of("maker", "maker").audited("loop")
    assert "two optimizers hold `maker` and none holds `critic`" in str(outcome.report.findings)


@sound
def two_optimizers_and_a_perceptual_network():
    parts = nn.ModuleDict({"maker": mlp(FEATURES), "judge": mlp()})
    optimizers = [sgd(parts.maker), sgd(parts.maker)]

    def step(x, y):
        update(optimizers[0], F.mse_loss(parts.maker(x), x))
        update(optimizers[1], F.mse_loss(parts.judge(parts.maker(x)), parts.judge(x)))

    return Training(parts, optimizers, step)


@sound
def two_optimizers_over_a_shared_encoder():
    parts = nn.ModuleList([mlp(FEATURES), mlp(), mlp()])
    optimizers = [sgd(nn.ModuleList([parts[0], head])) for head in parts[1:]]

    def step(x, y):
        for head, optimizer in zip(parts[1:], optimizers, strict=True):
            update(optimizer, F.cross_entropy(head(parts[0](x)), y))

    return Training(parts, optimizers, step)


@pytest.mark.parametrize("way", ["lightning", "loop", "audit"])
def test_a_layer_in_no_optimizer_is_named(way):
    model = Net(lambda m, x: m.head(m.body(x)), body=mlp(FEATURES), head=nn.Linear(FEATURES, CLASSES))
    step = lambda model, optimizer, x, y: update(optimizer, F.cross_entropy(model(x), y))  # noqa: E731
    outcome = by_hand(step, model, lambda model: sgd(model.body)).audited(way)
    assert (outcome.codes, remarks_of(outcome)) == ([], ["unoptimized-parameter"])
    assert "head`" in outcome.report.remarks[0].message


def test_master_copies_get_no_remark_and_no_false_count():
    def step(model, optimizer, x, y):
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()
        for weight, master in zip(model.parameters(), optimizer.param_groups[0]["params"], strict=True):
            master.grad = weight.grad.clone()
        optimizer.step()

    report = by_hand(step, optimizer=lambda model: sgd(copy.deepcopy(model))).audited("loop").report
    assert report.remarks == []
    assert report.first_step.model[2:] == (114, 0, None, None)


def test_parameters_that_are_empty_at_rest_are_counted_whole():
    """As DeepSpeed's stage 3 leaves them."""
    model = Net(lambda m, x: m.head(x), head=mlp(), gathered=nn.Parameter(torch.empty(0)))
    model.gathered.ds_numel = 1000
    assert audited(Job(model, *table()), "loop").report.first_step.model.trainable == 1114


@pytest.mark.parametrize("frozen", ["head", "body"])
def test_a_frozen_head(adapter, frozen):
    model = Net(lambda m, x: m.head(m.body(x)), body=mlp(FEATURES), head=nn.Linear(FEATURES, CLASSES))
    getattr(model, frozen).requires_grad_(False)
    outcome = audited(Job(model, *table()), adapter)
    assert (outcome.codes, remarks_of(outcome)) == ([], ["frozen-head"] * (frozen == "head"))


def test_a_language_models_head_may_be_frozen():
    model = nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 6), nn.Linear(6, 9).requires_grad_(False))
    ids = torch.arange(48) % 9
    assert audited(Job(model, ids, ids.roll(1)), "loop").report.remarks == []


def test_a_frozen_critic_is_no_head():
    def train():
        maker, critic = mlp(FEATURES), mlp(1).requires_grad_(False)
        optimizer = sgd(maker)
        for x, _ in loader(*table()):
            update(optimizer, F.binary_cross_entropy_with_logits(critic(maker(x)), torch.ones(len(x), 1)))

    assert watched(train).report.remarks == []


@sound
def two_optimizers_of_a_head_on_a_backbone_that_was_not_frozen():
    parts = nn.ModuleDict({"body": mlp(FEATURES), "head": mlp()})
    optimizers = [sgd(parts.head), sgd(parts.head)]

    def step(x, y):
        for optimizer in optimizers:
            update(optimizer, F.cross_entropy(parts.head(parts.body(x)), y))

    return Training(parts, optimizers, step)


def test_the_second_of_the_two_starts_late():
    def train():
        actor, critic = mlp(FEATURES), mlp(1)
        for_critic, for_actor = sgd(critic), sgd(critic)
        for index, (x, _) in enumerate(loader(*table()), 1):
            update(for_critic, critic(x).square().mean())
            if index % 2 == 0:
                update(for_actor, -critic(actor(x)).mean())

    outcome = watched(train)
    assert (outcome.codes, outcome.report.remarks) == (["unoptimized-parameter"], [])
    assert "none holds `actor`" in outcome.finding.message


def test_two_optimizers_that_take_turns_beside_a_teacher():
    def train():
        student, teacher = mlp(), mlp()
        first, second = sgd(student), sgd(student)
        for index, (x, y) in enumerate(loader(*table())):
            if index % 2:
                update(second, F.mse_loss(student(x), teacher(x)))
            else:
                update(first, F.cross_entropy(student(x), y))

    assert watched(train).codes == []
