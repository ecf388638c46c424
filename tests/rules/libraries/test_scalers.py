import copy

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from support.crashing import assert_explained, ending_of
from support.runs import (
    BATCH,
    FEATURES,
    Net,
    Task,
    audited_block,
    callback_for,
    loader,
    mlp,
    outcome_of,
    table,
    trainer,
)
from torch import nn


def scaled_loop(model, optimizer, between=lambda batch: None, rows=6 * BATCH, loss=F.cross_entropy, scale=2.0**16):
    scaler = torch.amp.GradScaler("cpu", scale)
    for batch, (x, y) in enumerate(loader(*table(rows))):
        optimizer.zero_grad()
        scaler.scale(loss(model(x), y)).backward()
        between(batch)
        scaler.step(optimizer)
        scaler.update()


def watched(loop):
    def run(ours):
        with ours[0]:
            loop()

    return ending_of(run, callback_for("loop"))


@pytest.fixture(params=[False, True], ids=["plain", "fused"])
def adamw(request):
    return lambda model: torch.optim.AdamW(model.parameters(), fused=request.param)


def test_gradients_that_are_cleared_before_the_step(adamw):
    optimizer = adamw(model := mlp())
    outcome = watched(lambda: scaled_loop(model, optimizer, lambda batch: optimizer.zero_grad()))
    assert_explained(outcome, "no-update", "AdamW", "`zero_grad()` at", "not between them")
    assert (outcome.finding.severity, outcome.finding.file) == ("error", __file__)


def test_an_optimizer_of_another_model(adamw):
    optimizer = adamw(copy.deepcopy(model := mlp()))
    assert_explained(watched(lambda: scaled_loop(model, optimizer)), "no-update", "none of the model's", "`0` and `2`")


def test_frozen_parameters(adamw):
    model = mlp().requires_grad_(False)
    outcome = watched(lambda: scaled_loop(model, adamw(model), loss=lambda out, y: out.sum().requires_grad_()))
    assert_explained(outcome, "no-update", "all of them have `requires_grad=False`")


def test_a_head_that_was_replaced_after_the_optimizer_was_built(adamw):
    optimizer = adamw(model := mlp().requires_grad_(False))
    model[2] = nn.Linear(10, 4)
    assert_explained(watched(lambda: scaled_loop(model, optimizer)), "no-update", "in `2`", "build the optimizer after")


def test_a_loss_that_was_detached(adamw):
    optimizer = adamw(model := mlp())
    outcome = watched(lambda: scaled_loop(model, optimizer, loss=lambda out, y: out.detach().sum().requires_grad_()))
    assert_explained(outcome, "no-update", "has reached no parameter", "`detach()`")


def test_a_part_that_is_cut_off(adamw):
    model = Net(lambda m, x: m.head(m.body(x).detach()), body=nn.Linear(FEATURES, FEATURES), head=mlp())
    assert_explained(watched(lambda: scaled_loop(model, adamw(model.body))), "no-update", "it holds `body`", "detach")


def test_in_a_later_batch_the_cause_is_left_open(adamw):
    optimizer = adamw(model := mlp())
    outcome = watched(lambda: scaled_loop(model, optimizer, lambda batch: batch == 4 and model.zero_grad()))
    assert_explained(outcome, "no-update", "left out, or")
    assert outcome.finding.help == "" and "help" not in str(outcome.finding)


def test_an_update_of_the_scaler_with_no_step():
    model, scaler, (x, y) = mlp(), torch.amp.GradScaler("cpu"), table()

    def step():
        scaler.scale(F.cross_entropy(model(x), y)).backward()
        torch.optim.SGD(model.parameters()).step()
        scaler.update()

    assert_explained(audited_block(step, model), "no-update", "`scaler.step(optimizer)`")


def test_under_lightning():
    class Elsewhere(Task):
        def configure_optimizers(self):
            return torch.optim.SGD(mlp().parameters())

    precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    outcome = ending_of(
        lambda ours: trainer(*ours, plugins=[precision]).fit(Elsewhere(mlp()), loader(*table())),
        callback_for("lightning"),
    )
    assert_explained(outcome, "no-update", "none of the model's", "`net.0`")


def ran(loop):
    def run():
        with watching:
            loop()

    return outcome_of(watching := callback_for("loop"), run)


@pytest.mark.parametrize("batches", [3, 60])
def test_fused_steps_that_are_called_off_are_no_first_update(batches):
    optimizer = torch.optim.AdamW((model := mlp()).parameters(), fused=True)
    outcome = ran(
        lambda: scaled_loop(model, optimizer, rows=batches * BATCH, loss=lambda out, y: (out - out).sqrt().sum())
    )
    assert outcome.codes == [] and "the first update (the gradient scaler found NaN or inf" in outcome.skipped


def test_the_first_fused_steps_that_are_taken_are_audited():
    optimizer = torch.optim.AdamW((model := mlp()).parameters(), fused=True)

    def zeroing(batch):
        if batch >= 2:
            optimizer.zero_grad(set_to_none=False)

    outcome = ran(lambda: scaled_loop(model, optimizer, zeroing, loss=lambda out, y: 1e3 * out.sum(), scale=2.0**127))
    assert outcome.codes == ["no-update"]
