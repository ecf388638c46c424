import gc
import json
import re
import sys
import weakref
from collections import OrderedDict
from contextlib import nullcontext, suppress
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.capacity import MIB, Capacity
from support.runs import (
    BATCH,
    CLASSES,
    FEATURES,
    Job,
    Net,
    Task,
    callback_for,
    loader,
    mlp,
    python,
    script,
    table,
    trainer,
)
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from sanity_callbacks import watch
from sanity_callbacks.crash.memory.allocator import allocator_of

WIDTH = 8192  # so that each layer's result for one batch takes a quarter of a MiB
shows_graphs = pytest.mark.skipif(
    not hasattr(torch._C._autograd.SavedTensor, "data"), reason="this torch does not show what a graph has saved"
)


def wide(outputs=CLASSES):
    """Its activations are large, and its weights are not."""

    def spread(m, x):
        return m.layers(m.stem(x).repeat(1, WIDTH // 8)).view(len(x), -1, 8).mean(1)

    body = Net(spread, stem=nn.Linear(FEATURES, 8), layers=nn.Sequential(nn.GELU(), nn.GELU(), nn.GELU()))
    return nn.Sequential(OrderedDict(body=body, head=nn.Linear(8, outputs)))


def train(model, batches, after_step=lambda loss, x: None, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.01)
    for x, y in batches:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        after_step(loss, x)


def refused(mebibytes, run, others=0):
    """The finding of a loop under `watch()`."""
    with pytest.raises(torch.OutOfMemoryError) as raised, Capacity(mebibytes, others), watch() as report:
        run()
    (finding,) = report.findings
    assert (finding.code, raised.value.__notes__, len(raised.value.args)) == ("out-of-memory", [str(finding)], 1)
    return finding


def refused_fit(mebibytes, fit, framework):
    callback = callback_for(framework)
    with pytest.raises(torch.OutOfMemoryError) as raised, Capacity(mebibytes):
        fit(callback)
    (finding,) = callback.report.findings
    assert raised.value.__notes__ == [str(finding)]
    return finding


def fits(mebibytes, run):
    with Capacity(mebibytes) as capacity, watch() as report:
        run()
    return not (capacity.refusals or report.findings)


@shows_graphs
def test_a_first_batch_that_is_too_large(adapter):
    job = Job(wide(), *table(96), loading={"batch_size": 48})
    finding = refused_fit(4, lambda callback: job.fit(adapter, [callback]), adapter)
    edits = {"skorch": "`batch_size`", "transformers": "per_device_train", "lightning": "accumulate_grad_batches"}
    assert finding.message.endswith("the activations of a batch of shape (48, 6) do not fit")
    assert edits.get(adapter, "a smaller batch") in finding.help
    assert re.search(r"3 MiB from `(net\.)?body\.stem`", str(finding)) and "(GELU) asked for 1.5 MiB" in str(finding)


@shows_graphs
def test_one_row_is_not_told_to_be_a_smaller_batch():
    batches = loader(*table(), batch_size=1)
    assert "smaller batch" not in refused(0.09, lambda: train(wide(), batches)).help


def test_no_room_for_the_optimizers_state():
    def run(kind=torch.optim.AdamW):
        model = nn.Sequential(nn.Linear(FEATURES, 256), *(nn.Linear(256, 256) for _ in range(4)))
        train(model, batches, optimizer=kind(model.parameters(), lr=0.01))

    batches = loader(*table())
    finding = refused(3, run)
    assert "the state of AdamW" in finding.message and finding.help.startswith("a smaller batch would not help")
    assert fits(3, lambda: run(torch.optim.SGD))


def test_the_optimizer_is_told_from_its_closure():
    class Heavy(Task):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def fit(callback):
        model = nn.Sequential(nn.Linear(FEATURES, 256), *(nn.Linear(256, 256) for _ in range(4)))
        trainer(callback).fit(Heavy(model), batches)

    batches = loader(*table())
    assert "the state of Adam" in refused_fit(3, fit, "lightning").message


@shows_graphs
@pytest.mark.parametrize("keep", ["list", "sum", "attribute"])
def test_graphs_that_are_kept_for_a_log(keep):
    def run(detach=lambda value: value):
        model, history, total = wide(), [], 0
        model.seen = []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for x, y in batches:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            if keep == "sum":
                total = total + detach(model(x).mean())
            else:
                (history if keep == "list" else model.seen).append({"drift": detach(model(x).mean())})

    batches = loader(*table(256))
    finding = refused(8, run)
    name = {"list": "history", "sum": "total", "attribute": "self.seen"}[keep]
    assert re.search(rf"`{name}` keeps .* in graphs", finding.message) and "`.detach()`" in finding.help
    assert fits(8, lambda: run(torch.Tensor.detach))


@shows_graphs
def test_evaluation_with_gradients():
    def run(context=nullcontext):
        train(model := wide(), batches)
        model.eval()
        with context():
            for x, _ in held_out:
                scores = model(x)
        return scores

    batches, held_out = loader(*table()), loader(*table())
    finding = refused(1.6, run)
    assert "evaluated with gradients on" in finding.message and "`torch.no_grad()`" in finding.help
    assert fits(1.6, lambda: run(torch.no_grad))


@pytest.mark.parametrize(("keep", "edit"), [(lambda out: out, "`.cpu()`"), (lambda out: out[:, 0], "`.clone()`")])
def test_results_that_are_gathered(keep, edit):
    def run():
        train(model := mlp(2048), batches)
        results = []
        with torch.no_grad():
            for x, _ in held_out:
                results.append(keep(model.eval()(x)))

    batches, held_out = loader(*table()), loader(*table(800))
    finding = refused(3, run)
    assert "`results` keeps" in finding.message and edit in finding.help


def test_a_larger_evaluation_batch():
    def run():
        train(model := wide(), batches)
        with torch.no_grad():
            for x, _ in held_out:
                model.eval()(x)

    batches, held_out = loader(*table()), loader(*table(72), batch_size=72)
    finding = refused(3, run)
    assert "72 rows, where the first training batch had 8" in finding.message
    assert finding.help == "use a smaller batch for evaluation"


def test_a_longer_row(adapter):
    def pad(rows):
        return nn.utils.rnn.pad_sequence([x for x, _ in rows], batch_first=True), torch.tensor([y for _, y in rows])

    rows = [(torch.randn(300 if row == 27 else 10, FEATURES), row % CLASSES) for row in range(48)]
    model = Net(lambda m, x: m.head(m.stem(x).tanh().mean(1)), stem=nn.Linear(FEATURES, 256), head=nn.Linear(256, 4))
    job = Job(model, torch.utils.data.Subset(rows, range(48)), loading={"collate_fn": pad})
    finding = refused_fit(3, lambda callback: job.fit(adapter, [callback]), adapter)
    assert "30 times as large" in finding.message and "truncate" in finding.help
    assert "(8, 300, 6), and had (8, 10, 6)" in str(finding) and "rows 24 to 31" in str(finding)


def test_the_trainers_gathered_outputs():
    hugging = pytest.importorskip("support.hugging")

    def fit(callback, reduce=None):
        model = hugging.tiny_transformer("BertForMaskedLM", vocab_size=4096, intermediate_size=8)
        texts = [{"input_ids": [1, 2, 3, 4], "labels": [1, 2, 3, 4]}] * 200
        run = hugging.bert_trainer(callback, model=model, training=texts[:16], validation=texts, eval_strategy="epoch")
        run.compute_metrics, run.preprocess_logits_for_metrics = lambda scored: {}, reduce
        run.train()

    finding = refused_fit(8, fit, "transformers")
    assert "`all_preds.tensors` keeps" in finding.message and "`preprocess_logits_for_metrics`" in finding.help
    with Capacity(8):
        fit(callback := callback_for("transformers"), lambda logits, labels: logits.argmax(-1))
    assert callback.report.findings == []


def test_skorchs_cached_predictions():
    skorch = pytest.importorskip("skorch")

    def fit(callback, **settings):
        settings |= {"max_epochs": 1, "batch_size": BATCH, "verbose": 0, "train_split": skorch.dataset.ValidSplit(2)}
        skorch.NeuralNetClassifier(mlp(2048), criterion=nn.CrossEntropyLoss, callbacks=[callback], **settings).fit(x, y)

    x, y = (column.numpy() for column in table(1600))
    finding = refused_fit(3, fit, "skorch")
    assert "`EpochScoring.y_preds_` keeps" in finding.message and "use_caching=False" in finding.help


def test_lightnings_gathered_predictions():
    class Predicting(Task):
        def predict_step(self, batch, index):
            return self.net(batch[0])

    def predict(callback, **settings):
        trainer(callback, inference_mode=False).predict(Predicting(mlp(2048)), batches, **settings)

    batches = loader(*table(800))
    assert "`return_predictions=False`" in refused_fit(3, predict, "lightning").help
    with Capacity(3):
        predict(callback_for("lightning"), return_predictions=False)


@shows_graphs
def test_models_in_cycles_are_named_and_not_collected():
    def run(between=lambda: None):
        for _ in range(12):
            between()
            model = nn.Sequential(nn.Linear(FEATURES, 256), nn.Linear(256, 256))
            model.owner = [model]
            made.append(weakref.ref(model))
            train(model, batches)

    batches, made = loader(*table(16)), []
    with Capacity(4):
        with pytest.raises(torch.OutOfMemoryError), watch() as report:
            run()
        assert "`gc.collect()`" in report.findings[0].help and all(model() for model in made)
    assert fits(4, lambda: run(gc.collect))


@shows_graphs
def test_large_frozen_weights_still_leave_the_batch_to_blame():
    def run(size):
        model = wide()
        model.body.spare = nn.Parameter(torch.zeros(2 * MIB), requires_grad=False)
        train(model, loader(*data, batch_size=size))

    data = table()
    assert refused(10.5, lambda: run(24)).help.startswith("use a smaller batch")
    assert fits(10.5, lambda: run(8))


@shows_graphs
def test_a_teacher_that_keeps_its_activations():
    def run():
        student, teacher = mlp(), wide()
        optimizer = torch.optim.SGD(student.parameters(), lr=0.1)
        for x, _ in batches:
            F.mse_loss(student(x), teacher(x)).backward()
            optimizer.step()

    batches = loader(*table())
    assert "no optimizer updates, such as `teacher.body.stem`" in refused(0.9, run).message


def test_what_a_hook_keeps():
    def hook_that_keeps():
        def keep(layer, given, result):
            seen.append(result.detach())

        seen = []
        return keep

    def run():
        (model := mlp(2048))[2].register_forward_hook(hook_that_keeps())
        train(model, batches)

    batches = loader(*table(800))
    assert "`keep.seen` keeps" in refused(3, run).message


def test_a_list_that_skorch_is_building_is_no_garbage():
    skorch = pytest.importorskip("skorch")

    def forward(callback):
        skorch.NeuralNet(mlp(2048), nn.CrossEntropyLoss, batch_size=BATCH, callbacks=[callback]).initialize().forward(x)

    x, _ = table(800)
    assert "`net.forward_iter(X)`" in refused_fit(3, forward, "skorch").help


def test_a_model_that_is_too_large_to_move():
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(8)))
    assert refused(3, lambda: model.double()).message.endswith("the weights do not fit")


def test_the_audit_adds_nothing_to_the_peak_of_a_loss_that_owns_its_terms():
    def peak(block):
        with Capacity(100) as capacity, block:
            model = mlp(4096)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
            for _ in range(5):
                optimizer.zero_grad()
                F.mse_loss(model(x), y).backward()
                optimizer.step()
        return capacity.peak

    x, y = table()[0], torch.randn(48, 4096)
    assert peak(watch()) <= peak(nullcontext()) + 1024


def test_a_replay_buffer_is_sampled():
    def run():
        replay = [(torch.ones(64), index, torch.ones(64)) for index in range(30_000)]
        return replay, torch.ones(MIB)

    finding = refused(16, run)
    assert "`replay` keeps 14.6 MiB" in finding.message and "60000 tensors" in str(finding) and "sample" in str(finding)


def test_a_very_long_graph_is_freed_safely():
    done = python(script("""
        import torch, sanity_callbacks
        def run():
            states = [torch.ones(1, requires_grad=True)]
            for _ in range(100_000):
                states.append(states[-1].tanh())
            with sanity_callbacks.watch():
                torch.empty(2**50)
        try:
            run()
        except RuntimeError as error:
            print(error.__notes__[0])
        print("freed")
    """))  # fmt: skip
    assert done.returncode == 0 and "out-of-memory" in done.stdout and "freed" in done.stdout


@shows_graphs
def test_graphs_behind_activation_checkpointing():
    def run():
        spread, kept = nn.Linear(FEATURES, WIDTH), []
        model = Net(lambda m, x: checkpoint(torch.tanh, m.spread(x), use_reentrant=False), spread=spread)
        train(model, batches, lambda loss, x: kept.append(model(x).mean()))

    batches = loader(*table(256))
    assert re.search("`kept` keeps .* in graphs", refused(5, run).message)


def test_a_dataset_on_the_device_is_not_blamed_on_its_slice():
    def run():
        data = torch.randn(MIB // 8, FEATURES)
        train(wide(), ((data[at : at + BATCH], labels) for at in range(0, 80, BATCH)))

    labels = table(BATCH)[1]
    finding = refused(3.6, run)
    assert "`data` keeps 3 MiB" in finding.message and "a batch at a time" in finding.help


def test_a_checkpoint_that_was_loaded_and_kept():
    def run():
        model = nn.Sequential(nn.Linear(FEATURES, 256), *(nn.Linear(256, 256) for _ in range(8)))
        loaded = {name: weight.clone() for name, weight in model.state_dict().items()}
        train(model, batches)
        return loaded

    batches = loader(*table())
    assert "`loaded` keeps" in refused(5.8, run).message


@shows_graphs
def test_a_model_that_trains_in_eval_mode_is_not_told_to_drop_its_gradients():
    batches = [*loader(*table()), table(40)]
    assert refused(3, lambda: train(wide().eval(), batches)).help.startswith("use a smaller batch")


def test_another_process():
    batches = loader(*table())
    finding = refused(10, lambda: train(wide(), batches), others=9.5)
    assert re.search(r"9.5\d? MiB of the 9.\d+ MiB in use is not torch's in this process", finding.message)
    assert "batch" not in finding.help


def test_a_retry_inside_the_handler():
    def attempt(size):
        features = torch.ones(size * MIB // 4)
        return torch.cat([features, features])

    def run():
        try:
            attempt(6)
        except torch.OutOfMemoryError:
            attempt(1)

    assert "after the `except` block" in refused(8, run).help


def test_one_request_that_no_machine_could_meet(adapter):
    model = Net(lambda m, x: m.grow(x[:, None]), grow=nn.Upsample(size=2**50), head=mlp())
    callback = callback_for(adapter)
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator") as raised:
        Job(model, *table()).fit(adapter, [callback])
    (note,) = raised.value.__notes__
    assert "the host is out of memory: one call asks for 32 PiB" in note
    assert "grow` (Upsample) asked for 32 PiB more, given float32 (8, 1, 6)" in note


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
@pytest.mark.parametrize("keep", ["out", "out.numpy().copy()", "tuple(out.numpy().copy().reshape(-1, 16))"])
def test_the_hosts_allocator(keep):
    done = python(script(f"""
        import resource, torch, sanity_callbacks
        model, results = torch.nn.Linear(4, 2**18), []
        model(torch.ones(8, 4))
        with sanity_callbacks.watch(), torch.no_grad():
            size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (size + 300 * 2**20,) * 2)
            for _ in range(1000):
                out = model(torch.ones(8, 4))
                results.append({keep})
    """))  # fmt: skip
    cause = "" if "tuple" in keep else "`results` keeps"  # small objects fill the host to its last page
    assert f"the host is out of memory: {cause}" in done.stdout and "During handling" not in done.stdout, done.stdout


def test_no_code_of_the_users_runs_and_no_text_is_quoted():
    ran = []

    class Nosy:
        def __init__(self):
            self.rows = {"a patient's name": [torch.ones(MIB // 4) for _ in range(3)]}

        def __getattr__(self, name):
            ran.append(name)
            raise AttributeError(name)

        def __len__(self):
            return ran.append("len") or 0

    def run():
        store = Nosy()
        return store, torch.ones(MIB // 2)

    finding = refused(4, run)
    assert "`store.rows` keeps 3 MiB" in finding.message and "patient" not in str(finding) and ran == []


def test_nothing_is_allocated_or_kept_alive():
    def run():
        results.extend(torch.ones(MIB // 4) for _ in range(3))
        held.append(weakref.ref(local := torch.ones(10)))
        return local, torch.ones(MIB // 2)

    results, held = [], []
    with Capacity(4) as capacity:
        with suppress(torch.OutOfMemoryError), watch():
            run()
        results.clear()
        assert (capacity.used, capacity.peak, held[0]()) == (0, 3 * MIB + 40, None)


RETRYING = """
    import sys, torch, sanity_callbacks
    from torch.utils.data import DataLoader, TensorDataset
    rows = TensorDataset(torch.randn(64, 6), torch.arange(64) % 4)
    for width in eval(sys.argv[1]):
        try:
            with sanity_callbacks.watch(report_path="report.json"):
                model = torch.nn.Linear(6, 4)
                optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
                for x, y in DataLoader(rows, 8):
                    optimizer.zero_grad()
                    torch.nn.functional.cross_entropy(model(x) + torch.zeros(width).sum(), y).backward()
                    optimizer.step()
        except RuntimeError:
            if width == eval(sys.argv[1])[-1]:
                raise
"""


def test_a_run_that_recovers_has_no_finding():
    done = python(script(RETRYING), "[2**50, 1]")
    stored = json.loads(Path("report.json").read_text())
    (first,) = stored["earlier_runs"]
    assert "out-of-memory" not in done.stdout and stored["findings"] == first["findings"] == []
    assert [remark["code"] for remark in first["remarks"]] == ["out-of-memory"]


@pytest.mark.parametrize(("widths", "status"), [("[2**50, 1]", 0), ("[2**50]", 1)])
def test_check_lets_a_script_try_again(widths, status):
    done = python("-m", "sanity_callbacks", "check", script(RETRYING), widths)
    assert (done.returncode, "out-of-memory" in done.stdout) == (status, bool(status)), done.stdout


@shows_graphs
def test_accelerates_retry_goes_on_working():
    find_executable_batch_size = pytest.importorskip("accelerate.utils").find_executable_batch_size

    @find_executable_batch_size(starting_batch_size=12)
    def run(batch_size):
        with watch() as report:
            train(wide(), loader(*data, batch_size=batch_size))
        return report

    data = table()
    with Capacity(1.5) as capacity:
        assert run().findings == [] and capacity.refusals


@pytest.mark.parametrize(
    ("text", "figures"),
    [
        (
            "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 1 has a total capacity of 16.00 GiB of which 1.00 GiB "
            "is free. Process 7 has 4.00 GiB memory in use. Including non-PyTorch memory, this process has 11.00 GiB "
            "memory in use. Of the allocated memory 9.00 GiB is allocated by PyTorch, and 1024.00 MiB is reserved by "
            "PyTorch but unallocated.",
            ("cuda:1", 2, 16, 9, 1, 5),
        ),
        (
            "MPS backend out of memory (MPS allocated: 9.00 GiB, other allocations: 2.00 GiB, max allowed: 12.00 GiB). "
            "Tried to allocate 2048.00 MiB on private pool.",
            ("mps", 2, 12, 9, 0, 2),
        ),
    ],
)
def test_the_allocators_figures(text, figures, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    device, *sizes = allocator_of(RuntimeError(text), None)[:6]
    assert (str(device), *(size / 2**30 for size in sizes)) == figures


def test_numpys_refusal():
    with pytest.raises(MemoryError), watch() as report:
        np.ones((2**25, 2**25))
    assert "one call asks for 8 PiB" in report.findings[0].message


def test_a_workers_memory_is_not_accounted_for_here():
    rows = DataLoader(range(4), num_workers=1, collate_fn=lambda _: torch.empty(2**50))
    with pytest.raises(RuntimeError, match="allocate"), watch() as report:
        next(iter(rows))
    assert "out-of-memory" not in report.codes


@shows_graphs
def test_the_outputs_of_an_unrolled_rnn_are_not_told_to_be_detached():
    def run():
        cell, head = nn.GRUCell(4, 128), nn.Linear(128, CLASSES)
        optimizer = torch.optim.SGD([*cell.parameters(), *head.parameters()], lr=0.1)
        for x, y in batches:
            outputs = [None]
            for at in range(x.shape[1]):
                outputs.append(cell(x[:, at], outputs[-1]))
            optimizer.zero_grad()
            F.cross_entropy(head(torch.stack(outputs[1:]).mean(0)), y).backward()
            optimizer.step()

    batches = DataLoader([(torch.randn(200 if row >= 128 else 10, 4), row % CLASSES) for row in range(160)], 32)
    finding = refused(6, run)
    assert "20 times as large" in finding.message and "detach" not in finding.help


def test_a_comprehension_under_no_grad_is_not_told_to_use_it():
    def run():
        train(model, loader(*table(256), batch_size=64))
        with torch.no_grad():
            return [model[0](x) for x, _ in many]

    model, many = nn.Sequential(nn.Linear(FEATURES, 256), nn.Linear(256, CLASSES)), loader(*table(8000), batch_size=64)
    assert refused(4, run).help.startswith("reduce each result")
