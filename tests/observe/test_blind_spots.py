"""torch.compile, TorchScript and DataParallel."""

import pytest
import skorch
import torch
import torch.nn.functional as F
from support.runs import (
    CLASSES,
    FEATURES,
    Job,
    Net,
    Task,
    assert_same_weights,
    assert_unchanged,
    audited,
    callback_for,
    loader,
    mlp,
    outcome_of,
    seed,
    table,
    trainer,
)
from torch import nn

from sanity_callbacks import SanityWarning


class Graphs:
    """A backend that counts the graphs that it is given."""

    def __init__(self):
        torch.compiler.reset()
        self.count = 0

    def __call__(self, graph, inputs):
        self.count += 1
        return graph.forward


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.mixer = nn.TransformerEncoderLayer(FEATURES, 2, 8, dropout=0.2)
        self.head = mlp()

    def forward(self, x):
        return self.head(self.mixer(x))


def in_place(model, **settings):
    model.compile(**settings)
    return model


def forward_only(model, **settings):
    model.forward = torch.compile(model.forward, **settings)
    return model


def one_part(model, **settings):
    model.head = torch.compile(model.head, **settings)
    return model


FORMS = [torch.compile, in_place, forward_only, one_part]


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_same_weights_and_graphs(framework, form, fullgraph):
    backends = []

    def make():
        backends.append(Graphs())
        return Job(form(Model(), backend=backends[-1], fullgraph=fullgraph), *table())

    assert "eager_audit=True" in assert_unchanged(make, framework).skipped
    assert backends[0].count == backends[1].count > 0


def test_inductor_gives_the_same_weights():
    def make():
        torch.compiler.reset()
        return Job(torch.compile(nn.Sequential(nn.Dropout(0.3), mlp())), *table())

    assert_unchanged(make, "lightning")


def test_a_compiled_function_that_we_cannot_find(framework):
    def make():
        loss = torch.compile(lambda out, y: F.cross_entropy(out, y), backend=Graphs(), fullgraph=True)
        return Job(Model(), *table(), lambda out, y: loss(out, y))

    assert "compiled code" in assert_unchanged(make, framework).skipped


@pytest.mark.parametrize("form", FORMS)
def test_a_loss_outside_is_audited(framework, form):
    x, y = table()
    assert audited(Job(form(Model(), backend=Graphs()), x, y + 1), framework).codes == ["label-range"]
    y[30] = 9
    assert "row 30" in str(audited(Job(form(Model(), backend=Graphs()), x, y), framework).error)


@pytest.mark.parametrize("eager_audit", [False, True])
def test_a_fault_inside(framework, eager_audit):
    x, y = table()
    job = Job(torch.compile(Model().head, backend=Graphs()), x.double(), y)
    (finding,) = audited(job, framework, eager_audit=eager_audit).report.findings
    assert finding.code == "input-dtype"
    assert not eager_audit or finding.layer in ("net.0", "0")


def test_eager_audit_sees_everything(framework):
    def make():
        return Job(torch.compile(Net(lambda m, x: m.head(x).softmax(1), head=mlp()), backend=Graphs()), *table())

    assert audited(make(), framework).codes == []
    outcome = audited(make(), framework, eager_audit=True)
    assert (outcome.codes, outcome.skipped) == (["wrong-activation"], "")


def whole_step(framework, callbacks, y, backend):
    seed()
    x = table()[0]
    if framework == "lightning":
        task = Task(Model())
        trainer(*callbacks).fit(torch.compile(task, backend=backend), loader(x, y))
        return task
    settings = {"compile": True, "compile__backend": backend, "batch_size": 8, "train_split": None, "verbose": 0}
    return (
        skorch.NeuralNet(Model(), nn.CrossEntropyLoss, max_epochs=1, callbacks=callbacks, **settings).fit(x, y).module_
    )


def test_a_wholly_compiled_step(framework):
    y, callback = table()[1], callback_for(framework)
    plain_graphs = Graphs()
    plain = whole_step(framework, [], y, plain_graphs)
    graphs = Graphs()
    assert_same_weights(whole_step(framework, [callback], y, graphs), plain)
    assert graphs.count == plain_graphs.count
    assert "eager_audit=True" in str(callback.report) and not callback.report.findings


def test_declared_labels_of_a_wholly_compiled_step(framework):
    y, callback = table()[1] + 1, callback_for(framework, num_classes=CLASSES, target="1")
    assert outcome_of(callback, lambda: whole_step(framework, [callback], y, Graphs())).error
    with pytest.warns(SanityWarning, match="label-range"), pytest.raises(IndexError):
        whole_step(framework, [callback_for(framework, num_classes=CLASSES)], y, Graphs())
    callback = callback_for(framework, eager_audit=True)
    assert outcome_of(callback, lambda: whole_step(framework, [callback], y, Graphs())).codes == ["label-range"]


@pytest.mark.parametrize("rehearse_gpu", [False, True])
@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchscript(framework, traced, rehearse_gpu):
    def form(model):
        return torch.jit.trace(model, torch.ones(8, FEATURES)) if traced else torch.jit.script(model)

    assert (
        "TorchScript"
        in assert_unchanged(lambda: Job(form(mlp()), *table()), framework, rehearse_gpu=rehearse_gpu).skipped
    )
    x, y = table()
    assert audited(Job(form(mlp()), x, y + 1), framework).codes == ["label-range"]


@pytest.mark.skipif(torch.accelerator.is_available(), reason="DataParallel would use the accelerator")
def test_data_parallel_on_the_host(framework):
    assert_unchanged(lambda: Job(nn.DataParallel(mlp()), *table()), framework)
