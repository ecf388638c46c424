import pytest
import torch
import torch.nn.functional as F
from support.crashing import assert_explained, crashed, ending_of
from support.runs import (
    FEATURES,
    Job,
    Net,
    Task,
    callback_for,
    fitted,
    loader,
    mlp,
    outcome_of,
    table,
    train_by_hand,
)
from support.updating import TestUpdates as TestUpdates
from support.updating import by_hand, plain, silent, sound, update
from torch import nn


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


def test_a_long_training_branch_shows_that_train_mode_is_needed():
    """Its jump takes an extended argument."""
    lines = ["def forward(self, x):", "    x = self.body(x)", "    if self.training:", *["        x = x * 1 + 0"] * 40]
    exec("\n".join([*lines, "    return x"]), members := {"__name__": __name__})

    class Detecting(Task):
        def validation_step(self, batch, index):
            self.net.train()
            return self.training_step(batch, index)

    detector = type("Detector", (nn.Module,), {"forward": members["forward"]})()
    detector.body = nn.Sequential(mlp(), nn.BatchNorm1d(4))
    assert fitted(Detecting(detector), loader(*table()), loader(*table())).codes == []


class AsCudnn(nn.GRU):
    def forward(self, x):
        def refuse(gradient):
            raise RuntimeError("cudnn RNN backward can only be called in training mode")

        output = super().forward(x[:, None])[0][:, 0]
        if not self.training and output.requires_grad:
            output.register_hook(refuse)
        return output


def test_a_recurrent_layer_that_is_left_in_eval_mode_after_an_evaluation():
    model = nn.Sequential(AsCudnn(FEATURES, FEATURES), mlp())

    def run(ours):
        with ours[0]:
            for _ in range(2):
                train_by_hand(model, F.cross_entropy, loader(*table()), "cpu")
                model.eval()

    outcome = ending_of(run, callback_for("loop"))
    assert_explained(outcome, "wrong-mode", "`0` ran in eval mode", "again after each evaluation")


def test_a_recurrent_layer_that_was_put_in_eval_mode_on_purpose():
    model = nn.Sequential(AsCudnn(FEATURES, FEATURES).eval(), mlp())
    outcome = crashed(Job(model, *table()), "lightning")
    assert_explained(outcome, "wrong-mode", "`train()` on `net.0`", "cudnn.flags(enabled=False)")
