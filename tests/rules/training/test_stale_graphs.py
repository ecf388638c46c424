import torch
import torch.nn.functional as F
from support.crashing import TestCrashes as TestCrashes
from support.crashing import assert_explained, crash, ending_of
from support.jobs import feeding, with_model
from support.late import Run, Stepping, batches
from support.runs import (
    BATCH,
    CLASSES,
    FEATURES,
    audited_block,
    callback_for,
    mlp,
    table,
)
from torch import nn


@crash("stale-graph", "`self.state`", "self.state = self.state.detach()", "batch 1")
def carried_state(mend):
    def forward(m, x):
        m.state = m.cell(x, m.state.detach() if mend else m.state)
        return m.state

    return with_model(forward, cell=nn.GRUCell(FEATURES, CLASSES), state=torch.zeros(BATCH, CLASSES))


@crash("stale-graph", "self.state", "detach")
def carried_pair_of_states(mend):
    def forward(m, x):
        m.state = m.cell(x, tuple(part.detach() for part in m.state) if mend and m.state else m.state)
        return m.state[0]

    return with_model(forward, cell=nn.LSTMCell(FEATURES, CLASSES), state=None)


@crash("stale-graph", "`self.scale`", "computed once")
def computed_once_from_a_parameter(mend):
    job = with_model(lambda m, x: m.head(x) * (m.raw.exp() if mend else m.scale), raw=nn.Parameter(torch.zeros(1)))
    job.model.scale = job.model.raw.exp()
    return job


@crash("stale-graph", "`batch[0]`", "before they go into the dataset")
def features_with_a_graph(mend):
    with torch.set_grad_enabled(not mend):
        return feeding(mlp(), nn.Linear(FEATURES, FEATURES)(table()[0]).tanh())


def test_two_passes_through_one_graph():
    model, (x, y) = mlp(), table()

    def step():
        scores = model(x)
        F.cross_entropy(scores, y).backward()
        scores.square().mean().backward()

    outcome = audited_block(step, model)
    assert_explained(outcome, "stale-graph", "`scores`", "add them up")


def test_retaining_the_graph_is_no_cure_for_a_carried_state():
    def step(self, batch):
        self.state = self.cell(batch[0], self.state)
        return F.cross_entropy(self.state, batch[1])

    class Retaining(Stepping):
        def backward(self, loss):
            loss.backward(retain_graph=True)

    run = Run(Retaining(step, cell=nn.GRUCell(FEATURES, CLASSES), state=None), batches(*table()))
    outcome = ending_of(lambda callbacks: run.fit(*callbacks), callback_for("lightning"))
    assert_explained(outcome, "stale-graph", "self.state.detach()")
    assert "retain_graph" not in outcome.finding.help
