import torch
import torch.nn.functional as F
from support.runs import (
    audited,
    classifying,
)
from support.updating import TestUpdates as TestUpdates
from support.updating import by_hand, plain, silent, sound


def distance(out, y, floor=0):
    return ((out - out.detach()).square().sum(1) + floor).sqrt().mean() + F.cross_entropy(out, y)


@silent("non-finite", "the loss is finite", "`Tensor.sqrt`", "sqrt(x + 1e-8)")
def root_of_zero(mend):
    return plain(loss=lambda out, y: distance(out, y, 1e-8 * mend))


@silent("non-finite", "`Tensor.exp`", "overflowed")
def overflow_behind_a_where(mend):
    def loss(out, y):
        large = out + 200
        return torch.where(large > 20, large, (large.clamp(max=80) if mend else large).exp().log1p()).mean()

    return plain(loss=loss)


@sound
def scrubbed():
    def step(model, optimizer, x, y):
        optimizer.zero_grad()
        distance(model(x), y).backward()
        for weight in model.parameters():
            weight.grad.nan_to_num_(0, 0, 0)
        optimizer.step()

    return by_hand(step)


def scaled(**settings):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-60)

    def step(model, optimizer, x, y):
        optimizer.zero_grad()
        scaler.scale(F.cross_entropy(model(x), y) * 100).backward()
        scaler.step(optimizer)
        scaler.update()

    return by_hand(step, optimizer=lambda model: torch.optim.Adam(model.parameters(), **settings))


@sound
def scaler_skips_an_overflow():
    return scaled()


@sound
def scaler_with_a_fused_optimizer():
    return scaled(fused=True)


def test_it_is_named_before_the_weights_move(adapter):
    job = classifying(distance)
    assert audited(job, adapter).codes == ["non-finite"]
    assert all(weight.isfinite().all() for weight in job.model.parameters())
