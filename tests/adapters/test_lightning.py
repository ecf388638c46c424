import copy
import logging
import pickle
import sys

import lightning
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from support.runs import (
    QUIET,
    Evaluated,
    Task,
    assert_same_weights,
    fitted,
    loader,
    mlp,
    outcome_of,
    python_with_lightning,
    script,
    seed,
    table,
    trainer,
)
from torch.utils.data import DataLoader

from sanity_callbacks import SanityError
from sanity_callbacks.lightning import SanityCallback, internals


def bad_loader():
    x, y = table()
    return loader(x, y + 1)


def test_audits_the_first_batch_of_each_stage_and_loader():
    callback, task, loaders = SanityCallback(), Evaluated(mlp()), [loader(*table()), loader(*table())]
    run = trainer(callback, max_epochs=2)
    run.fit(task, loaders[0], loaders)
    assert callback.report.batches == {"validation": 2, "train": 1}
    for stage, method in (("validation", run.validate), ("test", run.test), ("predict", run.predict)):
        method(task, loaders)
        assert callback.report.batches == {stage: 2}


@pytest.mark.parametrize(("method", "stage"), [("validate", "validation"), ("test", "test")])
def test_names_the_stage_and_the_loader(method, stage):
    with pytest.raises(SanityError, match=f"{stage} batch 0, dataloader 1") as raised:
        getattr(trainer(SanityCallback()), method)(Evaluated(mlp()), [loader(*table()), bad_loader()])
    (finding,) = raised.value.report.findings
    assert (finding.code, finding.stage, finding.dataloader) == ("label-range", stage, 1)
    assert isinstance(raised.value.__cause__, IndexError)


def test_predict_names_the_layer():
    with pytest.raises(SanityError) as raised:
        trainer(SanityCallback()).predict(Evaluated(mlp()), loader(table()[0].double()))
    assert [(f.code, f.layer) for f in raised.value.report.findings] == [("input-dtype", "net.0")]


@pytest.mark.parametrize("namespace", [lightning.pytorch, pytorch_lightning])
def test_is_a_callback_of_both_namespaces(namespace):
    class Module(namespace.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.loss = mlp(), F.cross_entropy

        training_step, configure_optimizers = Task.training_step, Task.configure_optimizers

    with pytest.raises(SanityError, match="label-range"):
        namespace.Trainer(callbacks=SanityCallback(), accelerator="cpu", **QUIET).fit(Module(), bad_loader())


def test_importing_it_leaves_lightnings_logger_alone():
    done = python_with_lightning(
        script("""
        import logging, lightning
        logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
        import sanity_callbacks.lightning
        lightning.Trainer(accelerator="cpu", logger=False)
        print("end")
        """)
    )
    assert "GPU available" not in done.stdout
    assert done.stdout.endswith("end\n")


@pytest.mark.parametrize(("level", "lines"), [(logging.INFO, 1), (logging.WARNING, 0)])
def test_a_healthy_fit_prints_one_line_unless_lightning_is_silenced(caplog, capsys, level, lines):
    with caplog.at_level(level, "lightning.pytorch"):
        trainer(SanityCallback(), max_epochs=2).fit(Evaluated(mlp()), loader(*table()), loader(*table()))
    ours = [line for line in capsys.readouterr().err.splitlines() if line.startswith("sanity_callbacks")]
    assert len(ours) == lines
    assert all("audited Evaluated: first validation and train batch, 96 stored rows" in line for line in ours)


@pytest.mark.parametrize(("saved_with", "resumed_with"), [(True, True), (True, False), (False, True)])
def test_resuming_in_mid_epoch(saved_with, resumed_with, recwarn):
    def resumed(first, second):
        seed()
        data, task = loader(*table()), Task(mlp())
        saver = ModelCheckpoint(f"run{len(first)}{len(second)}", "saved", every_n_train_steps=2, save_top_k=-1)
        trainer(saver, *first, max_steps=2, enable_checkpointing=True).fit(task, data)
        trainer(*second, max_epochs=2).fit(task, data, ckpt_path=saver.best_model_path)
        assert b"sanity" not in open(saver.best_model_path, "rb").read().replace(b"sanity_check", b"")  # noqa: SIM115
        return task

    callback = SanityCallback()
    task = resumed([SanityCallback()] * saved_with, [callback] * resumed_with)
    assert callback.report.batches == ({"train": 1} if resumed_with else {})
    assert not [warning for warning in recwarn if "SanityCallback" in str(warning.message)]
    assert_same_weights(task, resumed([], []))


@pytest.mark.parametrize(
    "settings",
    [
        {"precision": "64-true"},
        {"precision": "bf16-true"},
        {"precision": "16-true"},
        {"precision": "bf16-mixed", "gradient_clip_val": 0.1},
        {"accumulate_grad_batches": 4},
        {"detect_anomaly": True},
        {"inference_mode": False},
        {"fast_dev_run": True},
    ],
    ids=str,
)
def test_trainer_settings(settings):
    def fitted(*callbacks):
        seed()
        task = Evaluated(mlp())
        trainer(*callbacks, **settings).fit(task, loader(*table()), loader(*table()))
        return task

    callback = SanityCallback()
    assert_same_weights(fitted(callback), fitted())
    assert (callback.report.findings, callback.report.batches["train"]) == ([], 1)
    with pytest.raises(SanityError, match="label-range"):
        trainer(SanityCallback(), **settings).fit(Task(mlp()), bad_loader())


class Fetching(Task):
    def training_step(self, dataloader_iter):
        (x, y), *_ = next(dataloader_iter)
        return self.loss(self.net(x), y)


def test_dataloader_iter():
    def fitted(*callbacks):
        seed()
        task = Fetching(mlp())
        trainer(*callbacks).fit(task, loader(*table()))
        return task

    assert_same_weights(fitted(SanityCallback()), fitted())
    with pytest.raises(SanityError, match="label-range"):
        trainer(SanityCallback()).fit(Fetching(mlp()), bad_loader())


@pytest.mark.parametrize("rehearse_gpu", [False, True])
def test_tuner(rehearse_gpu):
    class Tunable(Task):
        lr, batch_size = 0.1, 2

        def train_dataloader(self):
            return loader(*table(), batch_size=self.batch_size)

    callback, task = SanityCallback(rehearse_gpu=rehearse_gpu), Tunable(mlp())
    run = trainer(callback)
    Tuner(run).lr_find(task, num_training=15)
    Tuner(run).scale_batch_size(task, max_trials=2)
    run.fit(task)
    assert (callback.report.findings, callback.report.batches) == ([], {"train": 1})


def test_manual_optimization_is_stopped_before_its_update():
    class Manual(Task):
        def training_step(self, batch, index):
            self.manual_backward(self.loss(self.net(batch[0]), batch[1]))
            self.optimizers().step()

    task = Manual(mlp())
    task.automatic_optimization = False
    before = copy.deepcopy(task)
    x, y = table()
    y[40] = 9
    with pytest.raises(SanityError, match="row 40"):
        trainer(SanityCallback(fail_on="warning")).fit(task, loader(x, y))
    assert_same_weights(task, before)


def test_non_finite_is_a_warning_under_a_gradient_scaler():
    scaler = torch.amp.GradScaler("cpu")
    plugin = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    x, y = table()
    x[0] = 1e30
    callback = SanityCallback()
    outcome = outcome_of(callback, lambda: trainer(callback, plugins=[plugin]).fit(Task(mlp()), loader(x, y)))
    assert (outcome.codes, outcome.error) == (["non-finite"], None)


def test_a_batch_that_lightning_cannot_move(device):
    class Rows:
        def __init__(self, rows):
            self.x, self.y = torch.utils.data.default_collate(rows)

        def __iter__(self):
            return iter((self.x, self.y))

    class Movable(Rows):
        def to(self, device, **_):
            self.x, self.y = self.x.to(device), self.y.to(device)
            return self

    with pytest.raises(SanityError, match=r"(?s)input-device\]: `batch.x`.*a `to\(device\)` method"):
        trainer(SanityCallback(), device=device).fit(Task(mlp()), loader(*table(), collate_fn=Rows))
    trainer(SanityCallback(), device=device).fit(Task(mlp()), loader(*table(), collate_fn=Movable))
    for kind, codes in ((Rows, {"input-device", "target-device"}), (Movable, set())):
        callback = SanityCallback(rehearse_gpu=True)
        run = trainer(callback)
        found = outcome_of(callback, lambda: run.fit(Task(mlp()), loader(*table(), collate_fn=kind))).codes  # noqa: B023
        assert set(found) <= codes and bool(found) == bool(codes)


def test_class_names_as_labels():
    x, y = table()
    names = [("ash", "birch", "cedar", "fir")[label] for label in y]
    with pytest.raises(SanityError, match=r"(?s)target-dtype.*of strings.*LabelEncoder"):
        trainer(SanityCallback()).fit(Task(mlp()), DataLoader(list(zip(x, names, strict=True)), batch_size=8))


def test_one_cause_in_validation_and_training_is_one_finding():
    callback = SanityCallback(batches=3)
    task = Evaluated(torch.nn.Sequential(mlp(), torch.nn.Softmax(1)))
    outcome = outcome_of(callback, lambda: trainer(callback).fit(task, loader(*table()), loader(*table())))
    assert (outcome.codes, len(outcome.warned)) == (["wrong-activation"], 1)


def test_two_instances_and_a_second_fit():
    callbacks = SanityCallback(), SanityCallback(batches=2)
    for _ in range(2):
        trainer(*callbacks).fit(Task(mlp()), loader(*table()))
        assert [callback.report.batches for callback in callbacks] == [{"train": 1}, {"train": 2}]


def test_pickles_in_mid_fit():
    class Pickler(lightning.Callback):
        def on_train_batch_start(self, *_):
            copies.append(pickle.loads(pickle.dumps(callback)))

    callback, copies = SanityCallback(num_classes=4), []
    trainer(callback, Pickler()).fit(Task(mlp()), loader(*table()))
    with pytest.raises(SanityError):
        trainer(copies[-1]).fit(Task(mlp()), bad_loader())
    assert copies[-1].num_classes == 4


def test_the_other_namespace_is_not_imported_and_still_works():
    text = """
    import sys, lightning
    from sanity_callbacks.lightning import SanityCallback
    SanityCallback()
    assert "pytorch_lightning" not in sys.modules and "sanity_callbacks.rules" not in sys.modules
    import pytorch_lightning
    assert isinstance(SanityCallback(), pytorch_lightning.Callback)
    """
    done = python_with_lightning(script(text))
    assert done.returncode == 0, done.stdout


def test_a_pickled_callback_does_not_carry_the_model():
    callback = SanityCallback()
    trainer(callback).fit(Task(mlp(5000)), loader(*table()))
    assert len(pickle.dumps(callback)) < 10_000


def test_an_automatic_callback_stays_out_of_pickles_but_not_of_copies(monkeypatch):
    monkeypatch.setenv("SANITY_CALLBACKS", "1")
    run = trainer()
    assert b"sanity_callbacks" not in pickle.dumps(run)
    with pytest.raises(SanityError):
        copy.deepcopy(run).fit(Task(mlp()), bad_loader())


def test_deepspeeds_scaling_counts_as_a_scaler():
    class DeepSpeedPrecision(lightning.pytorch.plugins.Precision):
        """The real plugin needs DeepSpeed's engine."""

        precision = "16-mixed"

    x, y = table()
    x[0] = torch.inf
    outcome = fitted(Task(mlp()), loader(x, y), plugins=[DeepSpeedPrecision()])
    assert (outcome.codes, outcome.error) == (["non-finite"], None)


def test_lightnings_internals_are_where_we_read_them(monkeypatch):
    found = []
    connector = lightning.pytorch.trainer.connectors.callback_connector
    monkeypatch.setattr(
        connector,
        "_load_external_callbacks",
        lambda _: found.append(internals.trainer_being_built(sys._getframe())) or [],
    )
    run = trainer()
    run.fit(Evaluated(mlp()), loader(*table()), [loader(*table())] * 2)
    assert found == [run], "a callback factory no longer runs inside `on_trainer_init`"
    assert callable(getattr(run, internals.RUN_STAGE, None)), "the Trainer has renamed the method around its loops"
    assert internals.loop_of(run, "validation")._is_sequential, "the evaluation loop has renamed `_is_sequential`"


def test_the_loops_variables_are_where_we_read_them():
    class Failing(Evaluated):
        def validation_step(self, batch, index, dataloader_idx=0):
            assert (index, dataloader_idx) != (2, 1)

    run = trainer()
    with pytest.raises(AssertionError) as raised:
        run.validate(Failing(mlp()), [loader(*table())] * 2)
    batch, *numbers = internals.failed_batch(run, raised.value)
    assert (len(batch or ()), numbers) == (2, [2, 1]), "the loop's frame no longer holds the batch and its numbers"
    for method in (internals.RUN_STAGE, internals.TEAR_DOWN):
        assert hasattr(run, method), f"the Trainer no longer has `{method}`"
