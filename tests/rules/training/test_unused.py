import torch
import torch.nn.functional as F
from support.runs import (
    CLASSES,
    FEATURES,
    Net,
    mlp,
)
from support.updating import TestUpdates as TestUpdates
from support.updating import by_hand, plain, silent, sound, update
from torch import nn
from torch.utils.checkpoint import checkpoint


def two_heads():
    return nn.ModuleDict({"main": mlp(), "side": nn.Linear(FEATURES, 1)})


@silent("unused-parameter", "never reaches `backward`", "side")
def loss_left_out_of_the_sum(mend):
    def step(model, optimizer, x, y):
        side_loss = F.mse_loss(model["side"](x), x[:, :1])
        weight = float(mend)
        update(optimizer, F.cross_entropy(model["main"](x), y) + [side_loss.item(), side_loss][int(weight)])

    return by_hand(step, two_heads())


@silent("unused-parameter", "reentrant checkpoint", "use_reentrant=False")
def reentrant_checkpoint_of_the_first_layer(mend):
    def forward(m, x):
        return m.head(checkpoint(m.stem, x, use_reentrant=not mend))

    return plain(Net(forward, stem=nn.Linear(FEATURES, FEATURES), head=mlp()))


@sound
def pooler_whose_output_is_dropped():
    return plain(Net(lambda m, x: (m.pooler(x), m.head(x))[1], pooler=nn.Linear(FEATURES, 2), head=mlp()))


@sound
def head_that_never_runs():
    return plain(Net(lambda m, x: m.head(x), old=nn.Linear(FEATURES, 2), head=mlp()))


@sound
def adapter_that_starts_at_zero():
    model = Net(lambda m, x: m.up(m.down(x)), down=nn.Linear(FEATURES, 2), up=nn.Linear(2, CLASSES))
    nn.init.zeros_(model.up.weight)
    return plain(model)


@sound
def loss_that_is_only_logged():
    def step(model, optimizer, x, y):
        with torch.no_grad():
            F.mse_loss(model["side"](x), x[:, :1])
        update(optimizer, F.cross_entropy(model["main"](x), y))

    return by_hand(step, two_heads())
