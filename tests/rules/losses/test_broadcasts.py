import torch
import torch.nn.functional as F
from support.conformance import TestConformance as TestConformance
from support.conformance import fault, healthy
from support.runs import ROWS, Job, Net, classifying, table
from torch import nn


@fault("target-shape", "one shape", "broadcasts (8,) with (8, 1)", severity="warning")
def target_crossed_before_the_loss(mend):
    def loss(out, rewards):
        return F.smooth_l1_loss(out, (rewards[:, None] if mend else rewards) + 0.9 * out.detach())

    return classifying(loss, 1, lambda y: y.float())


@fault("target-shape", "one shape", "the target has shape (8, 8)", severity="warning")
def target_crossed_before_a_written_out_loss(mend):
    def loss(out, rewards):
        return (out - ((rewards[:, None] if mend else rewards) + 0.9 * out.detach())).square().mean()

    return classifying(loss, 1, lambda y: y.float())


@fault("target-shape", ("y.view_as(prediction)", "y.reshape(-1, 1)"), "(8, 8)")
def regression_broadcast(mend):
    return classifying(nn.MSELoss(), 1, lambda y: y.float().reshape(-1, 1) if mend else y.float())


@fault("target-shape", "y.view_as(prediction)", "(8, 8)", severity="warning")
def written_out_broadcast(mend):
    return classifying(lambda out, y: (out - (y.view_as(out) if mend else y)).square().mean(), 1, torch.Tensor.float)


@healthy
def one_target_for_all_outputs():
    return classifying(F.l1_loss, relabel=lambda y: y[:, None].float())


@healthy
def pairwise_differences():
    return classifying(lambda out, y: (out[:, 0].unsqueeze(1) - y).square().mean(), relabel=torch.Tensor.float)


@fault("target-shape", "one prediction for each row", "all 8 rows", severity="warning")
def one_prediction_for_a_whole_batch(mend):
    return classifying(lambda out, y: F.mse_loss(out if mend else out[-1], y), 1, lambda y: y[:, None].float())


@healthy
def a_learned_constant_against_every_row():
    model = Net(lambda m, x: m.level * 1, level=nn.Parameter(torch.zeros(1)))
    return Job(model, table()[0], torch.randn(ROWS, 1), F.mse_loss)
