import pytest
import torch
import torch.nn.functional as F
from support import updating
from support.runs import (
    FEATURES,
    Net,
    Task,
    callback_for,
    fitted,
    loader,
    mlp,
    outcome_of,
    table,
    tiny_transformer,
)
from support.updating import plain, remarks_of, sgd, update
from torch import nn


def thinned():
    return nn.Sequential(mlp(FEATURES), nn.Dropout(0.5), mlp())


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


def test_predictions_with_dropout_on_get_a_remark():
    outcome = watched(lambda model, x, y: model(x).argmax(1).numpy())
    assert (outcome.codes, remarks_of(outcome)) == ([], ["wrong-mode"])


@pytest.mark.parametrize("switch", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("estimate_at", [0, 4])
@pytest.mark.parametrize("calls_eval", [False, True])
def test_an_estimate_with_no_loader(calls_eval, estimate_at, switch):
    def train():
        model, (x, y) = thinned(), table()
        optimizer = sgd(model)
        for step in range(6):
            if step == estimate_at:
                with switch():
                    F.cross_entropy((model.eval() if calls_eval else model)(x[40:]), y[40:])
            update(optimizer, F.cross_entropy(model.train()(x[:40]), y[:40]))

    outcome = updating.watched(train)
    assert (outcome.codes, remarks_of(outcome)) == ([], ["wrong-mode"] * (not calls_eval))
    assert ("validation" in outcome.report.batches) is calls_eval


def test_monte_carlo_dropout_with_no_loader():
    def train():
        training, (x, y) = plain(thinned()), table()
        training.fit("loop")
        with torch.no_grad():
            F.cross_entropy(torch.stack([training.model(x) for _ in range(10)]).mean(0), y)

    assert updating.watched(train).report.remarks == []


@pytest.mark.parametrize("kind", ["Bert", "DistilBert", "GPT2"])
def test_a_transformer_that_is_evaluated_with_dropout_on(kind):
    def train():
        model = tiny_transformer(f"{kind}ForSequenceClassification", pad_token_id=0).train()
        optimizer, columns = sgd(model), (torch.randint(1, 50, (16, 5)), torch.arange(16) % 2)
        for ids, labels in loader(*columns):
            update(optimizer, model(ids, labels=labels).loss)
        with torch.no_grad():
            for ids, labels in loader(*columns):
                model(ids, labels=labels)

    assert updating.watched(train).codes == ["wrong-mode"]


def test_a_last_evaluation_whose_model_is_freed_before_the_block_ends():
    def train():
        training, (x, y) = plain(thinned()), table()
        training.fit("loop")
        with torch.no_grad():
            (training.model(x).argmax(1) == y).sum()

    (remark,) = updating.watched(train).report.remarks
    assert "has `1` in train mode" in remark.message
