import gc
import importlib
import sys
import tracemalloc
import weakref

import pytest
import torch
import torch.nn.functional as F
from support.conformance import TestConformance as TestConformance
from support.conformance import healthy
from support.jobs import frozen, with_model
from support.runs import CLASSES, FEATURES, ROWS, Job, audited_block, classifying, mlp, seed, table
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils import swap_tensors
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from sanity_callbacks import audit
from sanity_callbacks.observe import observer


@healthy
def dropout_and_shuffling():
    return Job(nn.Sequential(nn.BatchNorm1d(FEATURES), nn.Dropout(0.5), mlp()), *table(), loading={"shuffle": True})


@healthy
def reentrant_checkpoint():
    return with_model(lambda m, x: checkpoint(m.head, m.stem(x), use_reentrant=True), stem=nn.LazyLinear(FEATURES))


@healthy
def loss_inside_a_checkpoint():
    return classifying(lambda out, y: checkpoint(F.cross_entropy, out, y, use_reentrant=False))


@healthy
def spectral_norm_is_not_read():
    return with_model(lambda m, x: m.head(m.stem(x)), stem=spectral_norm(nn.Linear(FEATURES, FEATURES)))


def encoder():
    return frozen(nn.TransformerEncoder(nn.TransformerEncoderLayer(FEATURES, 2, 16, batch_first=True), 2))


@healthy
def padded_encoder_on_its_fused_path():
    """At padded positions the fused path gives zeros, and the other path does not."""

    def forward(m, x):
        padding = (torch.arange(5, device=x.device) >= 3).expand(len(x), 5)
        return m.head(m.encoder.eval()(x, src_key_padding_mask=padding).mean(1))

    return with_model(forward, torch.randn(ROWS, 5, FEATURES), encoder=encoder())


@healthy
def attention_on_its_fused_path():
    def forward(m, x):
        with torch.no_grad():
            mixed = m.attention.eval().forward(x, x, x, need_weights=False)[0]
        return m.head(mixed.mean(1))

    return with_model(
        forward, torch.randn(ROWS, 5, FEATURES), attention=nn.MultiheadAttention(FEATURES, 2, batch_first=True)
    )


def test_selective_checkpointing_never_replays_our_calls():
    x, _ = table(8)

    def block(net):
        scores = net(x)
        return F.cross_entropy(scores, x[:, :CLASSES].softmax(1)) + scores.sum(1).square().mean()

    def contexts():
        return create_selective_checkpoint_contexts(lambda context, op, *_, **__: op is not torch.ops.aten.relu.default)

    gradients = []
    for enabled in (False, True):
        seed()
        net = mlp()
        with audit(net, enabled=enabled):
            checkpoint(block, net, use_reentrant=False, context_fn=contexts).backward()
        gradients.append(net[0].weight.grad)
    assert torch.equal(*gradients)


@pytest.mark.parametrize("rehearse_gpu", [False, True])
def test_tensors_can_be_swapped_in_the_step_and_after_it(rehearse_gpu):
    layer, other = nn.BatchNorm1d(2), torch.zeros(2)
    with audit(layer, rehearse_gpu=rehearse_gpu), torch.no_grad():
        layer(layer.weight.new_ones(3, 2))
        made = layer.running_mean.add_(1) * 2
        swap_tensors(made, other)
        swap_tensors(layer.weight, nn.Parameter(torch.zeros(2)))
    swap_tensors(layer.running_mean, other)
    assert not layer.weight.any()


def test_an_offloaded_weight_is_not_kept_alive():
    with audit(nn.Identity()), torch.no_grad():
        weight = nn.Parameter(torch.ones(2, 2))
        result, reference = F.linear(torch.ones(1, 2), weight), weakref.ref(weight)
        del weight
        assert reference() is None and result.shape == (1, 2)


@pytest.mark.parametrize("step", [lambda state: state * 0.5, lambda state: state - F.mse_loss(state, state)])
def test_memory_is_flat_in_a_loop_with_no_gradient(step):
    blocks, state = [], torch.ones(2)
    with audit(nn.Identity()), torch.no_grad():
        for _ in range(2):
            for _ in range(4000):
                state = step(state)
            gc.collect()
            blocks.append(sys.getallocatedblocks())
    assert blocks[1] - blocks[0] < 20_000  # history is dropped in stretches, and 4,000 calls would take 40,000


def test_a_very_long_step_records_less_and_still_names_its_fault(monkeypatch, device):
    monkeypatch.setattr(observer, "MOST_CALLS", 50)
    model, (x, y) = mlp().to(device), (column.to(device) for column in table())

    def step(labels):
        hidden = x
        for _ in range(60):
            hidden = hidden * 0.9
        F.cross_entropy(model(hidden), labels).backward()

    healthy_step = audited_block(lambda: step(y), model, (x, y))
    assert (healthy_step.codes, "calls" in healthy_step.skipped) == ([], True)
    assert audited_block(lambda: step(y + 1), model, (x, y)).codes == ["label-range"]


def test_a_call_that_is_passed_over_in_a_very_long_step_is_explained_when_it_fails(monkeypatch):
    monkeypatch.setattr(observer, "MOST_CALLS", 50)
    layer, (x, _) = nn.Linear(FEATURES, FEATURES), table()

    def step():
        hidden = x
        for _ in range(60):
            hidden = hidden @ layer.weight
        return x.double() @ layer.weight  # a layer's failure could be explained from its frame alone

    assert audited_block(step, layer, x).codes == ["input-dtype"]


def test_memory_is_linear_in_the_tensors_of_a_batch():
    def peak(lists):
        batch = [[torch.zeros(1) for _ in range(200)] for _ in range(lists)]
        tracemalloc.start()
        with audit(nn.Identity(), batch):
            most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(1) and peak(40) < 1.5 * 10 * peak(4)


def test_code_that_a_library_generates_is_not_the_users(tmp_path, monkeypatch):
    (package := tmp_path / "site-packages/graphs").mkdir(parents=True)
    (package / "__init__.py").touch()
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.setitem(sys.modules, "graphs", importlib.import_module("graphs"))
    generated = {"__name__": "graphs.generated"}
    exec(compile("def lift(x, ids): return x.index_select(0, ids)", tmp_path / "generated.py", "exec"), generated)
    assert audited_block(lambda: generated["lift"](torch.ones(2), torch.tensor([9]))).finding.file == __file__


@pytest.mark.parametrize("foreach", [False, True])
def test_an_optimizers_arithmetic_is_not_recorded(foreach, monkeypatch):
    model, (x, y), recorded = mlp(), table(), []
    optimizer = torch.optim.AdamW(model.parameters(), foreach=foreach)
    record = observer.Observer._record
    monkeypatch.setattr(observer.Observer, "_record", lambda *given: (recorded.append(given[1].name), record(*given)))
    with audit(model, (x, y)):
        F.cross_entropy(model(x), y).backward()
        before_the_step = len(recorded)
        optimizer.step()
        assert 0 < before_the_step == len(recorded), recorded
