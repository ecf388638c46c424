import pytest
import torch
import torch.nn.functional as F
from support import (
    FEATURES,
    Net,
    Task,
    callback_for,
    fitted,
    loader,
    mlp,
    outcome_of,
    table,
)
from torch import nn
from updating import TestUpdates as TestUpdates
from updating import by_hand, plain, silent, sound, update


def thinned():
    return nn.Sequential(mlp(FEATURES), nn.Dropout(0.5), mlp())


@silent("wrong-mode", "training goes on without switching back", "model.eval()")
def eval_for_pseudo_labels(mend):
    def step(model, optimizer, x, y):
        model.eval()
        with torch.no_grad():
            guessed = model(x).argmax(1)
        if mend:
            model.train()
        update(optimizer, F.cross_entropy(model(x), guessed))

    return by_hand(step, thinned())


@sound
def frozen_batch_norm():
    def step(model, optimizer, x, y):
        model[0].eval()
        update(optimizer, F.cross_entropy(model(x), y))

    return by_hand(step, nn.Sequential(nn.BatchNorm1d(FEATURES), mlp()))


def validated(model, score=lambda net, x: net(x)):
    class Scoring(Task):
        def validation_step(self, batch, index):
            self.log("loss", self.loss(score(self.net, batch[0]), batch[1]))

    return fitted(Scoring(model), loader(*table()), loader(*table()))


def test_batch_norm_learns_from_validation():
    outcome = validated(nn.Sequential(nn.BatchNorm1d(FEATURES), mlp()), lambda net, x: net.train()(x))
    assert outcome.codes == ["wrong-mode"] and "updates its statistics" in outcome.finding.message


@pytest.mark.parametrize("is_told", [False, True])
def test_functional_dropout(is_told):
    told = Net(lambda m, x: m.head(F.dropout(x, 0.5, m.training)), head=mlp())
    outcome = validated(told if is_told else Net(lambda m, x: m.head(F.dropout(x, 0.5)), head=mlp()))
    assert [finding.help for finding in outcome.report.findings] == ["pass `training=self.training`"] * (not is_told)


def test_monte_carlo_dropout():
    assert validated(thinned(), lambda net, x: sum(net.train()(x) for _ in range(4))).codes == []


def watched(evaluate):
    training, callback = plain(nn.Sequential(nn.BatchNorm1d(FEATURES), thinned())), callback_for("loop")

    def train():
        with callback:
            training.fit("loop")
            with torch.no_grad():
                for x, y in loader(*table()):
                    evaluate(training.model, x, y)

    return outcome_of(callback, train)


def test_a_loop_that_never_calls_eval():
    outcome = watched(lambda model, x, y: (model(x).argmax(1) == y).sum())
    assert outcome.codes == ["wrong-mode"] and "model.eval()" in outcome.finding.help


def test_a_pass_that_only_refreshes_the_statistics():
    assert watched(lambda model, x, y: model(x)).codes == []
