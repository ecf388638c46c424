import copy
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
from support.updating import adversarial, by_hand, plain, sgd, silent, sound, update
from torch import nn


@silent("no-update", "cleared between", "optimizer.zero_grad()")
def cleared_before_the_step(mend):
    def step(model, optimizer, x, y):
        F.cross_entropy(model(x), y).backward()
        if mend:
            optimizer.step()
        optimizer.zero_grad()
        if not mend:
            optimizer.step()

    return by_hand(step)


@silent("no-update", "cleared between")
def zeroed_before_the_step(mend):
    def step(model, optimizer, x, y):
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()
        if not mend:
            model.zero_grad(set_to_none=False)
        optimizer.step()

    return by_hand(step, optimizer=lambda model: torch.optim.AdamW(model.parameters()))


@silent("no-update", "maker", "never updated", "detach")
def generator_behind_a_detach(mend):
    def step(maker, critic, for_maker, for_critic, x):
        fake = maker(torch.randn_like(x))
        update(for_critic, critic(fake.detach()).mean() - critic(x).mean())
        update(for_maker, -critic(fake if mend else fake.detach()).mean())

    return adversarial(step)


@silent("no-update", "requires_grad=False")
def nothing_trainable(mend):
    def step(model, optimizer, x, y):
        update(optimizer, F.cross_entropy(model(x.requires_grad_()), y))

    return by_hand(step, mlp().requires_grad_(mend))


@silent("unoptimized-parameter", "holds none of the model's parameters", "model.parameters()")
def optimizer_of_a_copy(mend):
    return plain(optimizer=lambda model: sgd(model if mend else copy.deepcopy(model)))


@sound
def only_the_head():
    return plain(optimizer=lambda model: sgd(model[2]))


@sound
def loss_of_zero():
    return plain(loss=lambda out, y: F.relu(out.sum(1) - 100).mean())


@sound
def placeholder_beside_an_update_by_hand():
    def step(model, optimizer, x, y):
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()
        for weight in model.parameters():
            weight.data -= 0.05 * weight.grad
        optimizer.step()

    return by_hand(step, optimizer=lambda model: sgd(nn.Linear(2, 2)))


@sound
def master_copies():
    def step(model, optimizer, x, y):
        pairs = list(zip(model.parameters(), optimizer.param_groups[0]["params"], strict=True))
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()
        for weight, master in pairs:
            master.grad = weight.grad.double()
        optimizer.step()
        for weight, master in pairs:
            weight.data.copy_(master)

    return by_hand(step, optimizer=lambda model: sgd(copy.deepcopy(model).double()))


@sound
def three_turns_of_the_critic():
    turns = itertools.count(1)

    def step(maker, critic, for_maker, for_critic, x):
        update(for_critic, critic(maker(x).detach()).mean() - critic(x).mean())
        if next(turns) % 3 == 0:
            update(for_maker, -critic(maker(x)).mean())

    return adversarial(step)


@sound
def closure():
    def step(model, optimizer, x, y):
        def loss_again():
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(x), y)).backward()
            return loss

        optimizer.step(loss_again)

    return by_hand(step, optimizer=lambda model: torch.optim.LBFGS(model.parameters(), max_iter=3))


def test_under_automatic_optimization():
    class Copied(Task):
        def configure_optimizers(self):
            return sgd(copy.deepcopy(self.net))

    outcome = fitted(Copied(mlp()), loader(*table()), accumulate_grad_batches=2, gradient_clip_val=1)
    assert (outcome.codes, outcome.finding.source) == (
        ["unoptimized-parameter"],
        'return torch.optim.SGD(model.parameters(), **{"lr": 0.05} | settings)',
    )


@silent("no-update", "all become 0", "clipping to a norm of 0")
def clipped_to_nothing(mend):
    def step(model, optimizer, x, y):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), float(mend))
        optimizer.step()

    return by_hand(step)
