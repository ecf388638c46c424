"""A NaN loss is an error only where it would reach the weights."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from support.runs import Job, Watching, assert_same_weights, audited, is_finite, loader, mlp, outcome_of, seed, table

from sanity_callbacks import SanityError


def with_an_empty_mean(out, y):
    return F.cross_entropy(out, y) + out[y > 99].pow(2).mean()


def with_a_root(out, y):
    return F.cross_entropy(out, y) + (out - 99).sqrt().mean()


def test_the_mean_of_nothing_is_a_warning(adapter):
    seed()
    (plain := Job(mlp(), *table(), with_an_empty_mean)).fit(adapter, [])
    seed()
    outcome = audited(job := Job(mlp(), *table(), with_an_empty_mean), adapter)
    assert (outcome.error, outcome.codes, len(outcome.warned)) == (None, ["non-finite"], 1)
    assert_same_weights(job.model, plain.model)
    assert "`Tensor.mean`" in outcome.finding.message and "got no values" in outcome.finding.message


def test_one_that_reaches_the_gradients_is_stopped_before_the_update(adapter):
    outcome = audited(job := Job(mlp(), *table(), with_a_root), adapter)
    assert outcome.error and (outcome.codes, outcome.warned) == (["non-finite"], []) and is_finite(job.model)


def test_a_hook_on_the_gradients_may_clean_them(adapter):
    job = Job(mlp(), *table(), with_a_root)
    for weight in job.model.parameters():
        weight.register_hook(torch.nan_to_num)
    outcome = audited(job, adapter)
    assert (outcome.error, outcome.finding.severity, is_finite(job.model)) == (None, "warning", True)


def clean(weights):
    for weight in weights:
        weight.grad.nan_to_num_()


class Cleaning(torch.optim.SGD):
    def step(self):
        clean(self.param_groups[0]["params"])
        return super().step()


class Plain(torch.optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {})

    def step(self):
        by_hand(self.param_groups[0]["params"])


@torch.no_grad()
def by_hand(weights):
    for weight in weights:
        weight -= 0.1 * weight.grad


def cleaned_first(weights):
    optimizer = torch.optim.SGD(weights)
    return lambda number: (clean(weights), optimizer.step(), optimizer.zero_grad())


def cleaned_by_a_hook(weights):
    optimizer = torch.optim.SGD(weights)
    optimizer.register_step_pre_hook(lambda *_: clean(weights))
    return lambda number: (optimizer.step(), optimizer.zero_grad())


def cleaned_by_the_optimizer(weights):
    optimizer = Cleaning(weights)
    return lambda number: (optimizer.step(), optimizer.zero_grad())


def left_out(weights):
    optimizer = torch.optim.SGD(weights)
    return lambda number: (number and optimizer.step(), optimizer.zero_grad())


def cleaned_after_accumulation(weights):
    finish = cleaned_first(weights)
    return lambda number: number % 3 == 2 and finish(number)


def accumulated(weights):
    optimizer = torch.optim.SGD(weights)
    return lambda number: number % 3 == 2 and (optimizer.step(), optimizer.zero_grad())


def by_an_optimizer_of_the_users(weights):
    optimizer = Plain(weights)
    return lambda number: (optimizer.step(), optimizer.zero_grad())


def by_no_optimizer(weights):
    return lambda number: by_hand(weights)


def trained(updating, block):
    """Only the first loss is NaN."""
    seed()
    model, numbers = mlp(), []
    finish = updating(list(model.parameters()))

    def train():
        with block:
            for number, (x, y) in enumerate(loader(*table())):
                (F.cross_entropy if number else with_a_root)(model(x), y).backward()
                finish(number)
                numbers.append(number)

    return model, numbers, outcome_of(block, train) if isinstance(block, Watching) else train()


@pytest.mark.parametrize(
    "updating", [cleaned_first, cleaned_by_a_hook, cleaned_by_the_optimizer, left_out, cleaned_after_accumulation]
)
def test_a_loop_that_keeps_it_from_the_weights_trains_on(updating):
    model, _, outcome = trained(updating, Watching())
    assert outcome.error is None and {finding.severity for finding in outcome.report.findings} == {"warning"}
    assert_same_weights(model, trained(updating, contextlib.nullcontext())[0])


def test_a_gradient_that_waits_for_its_update_is_stopped_there():
    model, numbers, outcome = trained(accumulated, Watching())
    assert outcome.error and (outcome.codes, numbers, is_finite(model)) == (["non-finite"], [0, 1], True)


@pytest.mark.parametrize("updating", [by_an_optimizer_of_the_users, by_no_optimizer])
def test_an_update_that_may_mend_it_is_judged_by_the_weights(updating):
    _, numbers, outcome = trained(updating, Watching())
    assert outcome.error and outcome.finding.code == "non-finite" and len(numbers) <= 1


def test_weights_that_are_plain_tensors():
    weight = torch.zeros(6, 4, requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    with pytest.raises(SanityError, match="non-finite"), Watching():
        for x, y in loader(*table()):
            with_a_root(x @ weight, y).backward()
            optimizer.step()
    assert weight.isfinite().all()
