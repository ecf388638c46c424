"""Steps that run their own backward and update, each under Lightning's manual optimization, `watch()` and `audit()`.

A test file lists its own with `@silent` and `@sound`, and imports `TestUpdates`.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import lightning
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support.conformance import SILENT, SOUND, listing_in
from support.runs import (
    FEATURES,
    assert_same_weights,
    audited_block,
    callback_for,
    loader,
    mlp,
    outcome_of,
    seed,
    table,
    trainer,
)

WAYS = ("lightning", "loop", "audit")


@dataclass
class Training:
    model: nn.Module
    optimizers: list
    step: Callable  # of x and y

    def fit(self, way, callback=None):
        batches = loader(*table())
        if way == "lightning":
            trainer(*filter(None, [callback])).fit(_Manual(self), batches)
            return
        with callback or contextlib.nullcontext():
            for x, y in batches:
                self.step(x, y)

    def audited(self, way):
        if way == "audit":
            return audited_block(lambda: self.fit(way), self.model)
        callback = callback_for(way)
        return outcome_of(callback, lambda: self.fit(way, callback))


class _Manual(lightning.LightningModule):
    def __init__(self, training):
        super().__init__()
        self.automatic_optimization, self.given, self.net = False, training, training.model

    def training_step(self, batch, index):
        self.given.step(*batch)

    def configure_optimizers(self):
        return self.given.optimizers


silent = listing_in(SILENT)


def sound(make):
    SOUND.append(make)
    return make


def sgd(model, **settings):
    return torch.optim.SGD(model.parameters(), **{"lr": 0.05} | settings)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def plain(model=None, loss=F.cross_entropy, optimizer=sgd):
    model = mlp() if model is None else model
    stepper = optimizer(model)
    return Training(model, [stepper], lambda x, y: update(stepper, loss(model(x), y)))


def by_hand(step, model=None, optimizer=sgd):
    """`step(model, optimizer, x, y)`"""
    model = mlp() if model is None else model
    stepper = optimizer(model)
    return Training(model, [stepper], lambda x, y: step(model, stepper, x, y))


def adversarial(step):
    """`step(maker, critic, for_maker, for_critic, x)`"""
    parts = nn.ModuleDict({"maker": mlp(FEATURES), "critic": mlp(1)})
    optimizers = [sgd(part) for part in parts.values()]
    return Training(parts, optimizers, lambda x, y: step(*parts.values(), *optimizers, x))


@pytest.mark.parametrize("way", WAYS)
class TestUpdates:
    def test_named_and_mended(self, silent_fault, way):
        outcome = silent_fault.make(mend=False).audited(way)
        assert outcome.codes == [silent_fault.code], outcome.report
        assert [text for text in silent_fault.mentions if text not in str(outcome.finding)] == [], outcome.finding
        assert bool(outcome.error) is (silent_fault.code == "non-finite") is not bool(outcome.warned)
        assert silent_fault.make(mend=True).audited(way).codes == []

    def test_a_look_alike_is_clean_and_bit_identical(self, look_alike, way):
        seed()
        (bare := look_alike()).fit(way)
        seed()
        outcome = (audited := look_alike()).audited(way)
        assert (outcome.codes, outcome.error) == ([], None), outcome.report
        assert_same_weights(audited.model, bare.model)


def watched(train, **options):
    """Runs `train` under `watch()`. Its models are freed before the block ends, as those of a function are."""
    callback = callback_for("loop", **options)

    def run():
        with callback:
            train()

    return outcome_of(callback, run)


def remarks_of(outcome):
    return [remark.code for remark in outcome.report.remarks]
