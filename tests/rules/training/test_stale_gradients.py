import itertools

import torch
import torch.nn.functional as F
from support.runs import (
    Task,
    fitted,
    loader,
    mlp,
    table,
)
from support.updating import TestUpdates as TestUpdates
from support.updating import Training, adversarial, by_hand, sgd, silent, sound, update
from torch import nn


@silent("stale-gradient", "already applied", "zero_grad()")
def never_cleared(mend):
    def step(model, optimizer, x, y):
        if mend:
            optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()

    return by_hand(step)


@silent("stale-gradient", "critic", "the backward for")
def critic_keeps_the_generators_gradient(mend):
    def step(maker, critic, for_maker, for_critic, x):
        update(for_maker, -critic(maker(x)).mean())
        if mend:
            for_critic.zero_grad()
        (critic(maker(x).detach()).mean() - critic(x).mean()).backward()
        for_critic.step()
        for_critic.zero_grad()

    return adversarial(step)


@sound
def accumulated_over_three_batches():
    turns = itertools.count(1)

    def step(model, optimizer, x, y):
        F.cross_entropy(model(x), y).backward()
        if next(turns) % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()

    return by_hand(step)


def clearing(clear):
    def step(model, optimizer, x, y):
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        for weight in model.parameters():
            clear(weight)

    return by_hand(step)


@sound
def zeroed_through_data():
    return clearing(lambda weight: weight.grad.data.zero_())


@sound
def set_to_none():
    return clearing(lambda weight: setattr(weight, "grad", None))


@sound
def decayed_on_purpose():
    return clearing(lambda weight: weight.grad.mul_(0.9))


@sound
def two_optimizers_with_their_own_periods():
    model, turns = mlp(), itertools.count(1)
    body, head = sgd(model[0]), sgd(model[2])

    def step(x, y):
        update(head, F.cross_entropy(model(x), y))
        if next(turns) % 2 == 0:
            body.step()
            body.zero_grad()

    return Training(model, [body, head], step)


def test_a_hook_that_does_not_clear():
    class Forgetful(Task):
        def optimizer_zero_grad(self, *arguments):
            pass

    assert fitted(Forgetful(mlp()), loader(*table())).codes == ["stale-gradient"]


@sound
def a_master_copy_whose_gradient_a_hook_overwrites():
    model = nn.Linear(6, 4, bias=False)
    twin = nn.Parameter(model.weight.detach().clone())
    twin.grad, optimizer = torch.zeros_like(twin), torch.optim.AdamW([twin])

    @model.weight.register_post_accumulate_grad_hook
    def hand_over(weight):
        twin.grad.copy_(weight.grad)

    def step(x, y):
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        model.weight.data.copy_(twin.data)

    return Training(model, [optimizer], step)
