import torch
from support.crashing import TestCrashes as TestCrashes
from support.crashing import assert_explained, changing, crash
from support.jobs import feeding, with_model
from support.runs import (
    CLASSES,
    FEATURES,
    Job,
    audited_block,
    mlp,
    table,
)
from torch import nn


@crash("inplace-edit", "`+=` overwrote the result of `Tensor.relu`", "hidden += 1", "x = x + y")
def sum_in_place(mend):
    def forward(m, x):
        hidden = m.head(x).relu()
        if mend:
            return hidden + 1
        hidden += 1
        return hidden

    return with_model(forward)


@crash("inplace-edit", "`inplace=True`", "sigmoid", "inplace=False")
def dropout_in_place(mend):
    return feeding(
        nn.Sequential(mlp(), nn.Sigmoid(), nn.Dropout(0.1, inplace=not mend), mlp(inputs=CLASSES)), table()[0]
    )


@crash("inplace-edit", "the assignment", "scores[:, 0] = 0", "clone")
def column_overwritten(mend):
    def forward(m, x):
        scores = m.head(x).exp()
        scores = scores.clone() if mend else scores
        scores[:, 0] = 0
        return scores

    return with_model(forward)


@crash("inplace-edit", "head.0.weight", "no_grad")
def weight_clamped_with_gradients_on(mend):
    def forward(m, x):
        with torch.set_grad_enabled(not mend):
            m.head[0].weight.clamp_(-1, 1)
        return m.head(x)

    return with_model(forward)


@crash("inplace-edit", "head.2.weight", "between the forward pass and its backward")
def weight_scaled_after_its_use(mend):
    def forward(m, x):
        scores = m.head(x)
        with torch.no_grad():
            m.head[2].weight.mul_(0.9)
        return m.head(x) if mend else scores

    return with_model(forward)


@crash("inplace-edit", "the assignment", "states[at] =", "clone")
def states_written_into_one_buffer(mend):
    def forward(m, x):
        states = [torch.ones(len(x), CLASSES)] * 3 if mend else torch.ones(3, len(x), CLASSES)
        for at in (1, 2):
            states[at] = m.head(x) * states[at - 1]
        return states[2]

    return with_model(forward)


@crash("inplace-edit", "most likely here", "scores *= 2", "`Tensor.sigmoid`", "batch 3")
def edit_in_a_branch_of_a_later_batch(mend):
    def loss(out, y):
        scores = out.sigmoid()
        if y.min() < 0 and not mend:
            scores *= 2
        return scores.sum()

    return Job(mlp(), changing(lambda x, y: (x, -1)), loss=loss)


def test_an_optimizer_that_steps_too_early():
    model, (x, _) = nn.ModuleDict({"maker": mlp(FEATURES), "critic": mlp(1)}), table()
    for_critic = torch.optim.Adam(model["critic"].parameters())

    def step():
        verdict = model["critic"](model["maker"](x)).mean()
        verdict.backward(retain_graph=True)
        for_critic.step()
        (-verdict).backward()

    assert_explained(
        audited_block(step, model), "inplace-edit", "critic.2.weight", "for_critic.step()", "after the last"
    )
