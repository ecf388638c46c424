import pytest
import torch
import torch.nn.functional as F
from support.crashing import assert_explained, crashed, ending_of
from support.runs import (
    FEATURES,
    Job,
    callback_for,
    loader,
    mlp,
    table,
    train_by_hand,
)
from support.updating import TestUpdates as TestUpdates
from support.updating import by_hand, plain, remarks_of, sgd, silent, sound, update, watched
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


@pytest.mark.parametrize("way", ["lightning", "loop", "audit"])
def test_a_model_that_trains_in_eval_mode(way):
    outcome = plain(thinned().eval()).audited(way)
    assert (outcome.codes, remarks_of(outcome)) == ([], ["wrong-mode"])
    assert "trains in eval mode, with dropout off in" in outcome.report.remarks[0].message


def test_a_pretrained_body_in_eval_mode_under_a_new_head():
    assert remarks_of(plain(nn.Sequential(thinned().eval(), mlp(inputs=4))).audited("lightning")) == ["wrong-mode"]


@pytest.mark.parametrize(
    "body",
    [
        lambda: nn.BatchNorm1d(FEATURES).eval(),
        lambda: nn.Sequential(mlp(FEATURES), nn.BatchNorm1d(FEATURES)).eval(),
        lambda: nn.Sequential(mlp(FEATURES), nn.Dropout()).eval().requires_grad_(False),
    ],
)
def test_frozen_parts_get_no_remark(body):
    assert plain(nn.Sequential(body(), mlp())).audited("loop").report.remarks == []


def test_a_linear_probe_gets_no_remark():
    assert (
        plain(nn.Sequential(thinned().requires_grad_(False), mlp(inputs=4)).eval()).audited("loop").report.remarks == []
    )


def test_a_peer_that_only_guesses_in_eval_mode():
    def train():
        peers = thinned(), thinned()
        optimizers = [sgd(peer) for peer in peers]
        for at in (0, 1):
            learner, guesser = peers[at].train(), peers[1 - at].eval()
            for x, _ in loader(*table()):
                with torch.no_grad():
                    guessed = guesser(x).softmax(1)
                update(optimizers[at], F.cross_entropy(learner(x), guessed))

    assert watched(train).report.remarks == []
