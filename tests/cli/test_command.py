"""The command, the config file and the environment, end to end in processes of their own."""

import json
import os
import pickle
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.runs import cold_python, python, python_with_lightning, script, unpickles_nets

from sanity_callbacks import __version__
from sanity_callbacks.cli.main import main
from sanity_callbacks.rules import RULES

DATA = """
import sys, torch
from torch import nn
x, y = torch.randn(64, 6), torch.arange(64) % 4
y_train, y_valid = (y + (name in sys.argv) for name in ("bad-train", "bad-valid"))
"""
LIGHTNING = f"""{DATA}
import lightning
from torch.utils.data import DataLoader, TensorDataset
from sanity_callbacks.lightning import SanityCallback

class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(6, 4)
    def training_step(self, batch, index):
        scores = self.head(batch[0])
        scores = scores.histc(bins=0) if "crash" in sys.argv else scores.softmax(1) if "softmax" in sys.argv else scores
        return nn.functional.cross_entropy(scores, batch[1])
    validation_step = training_step
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

saver = lightning.pytorch.callbacks.ModelCheckpoint(".", "saved", every_n_train_steps=1, save_top_k=-1)
own = [SanityCallback()] if "own" in sys.argv else []
trainer = lightning.Trainer(
    accelerator="cpu", max_epochs=1 + ("resume" in sys.argv), logger=False, num_sanity_val_steps=0,
    callbacks=[saver, *own], enable_progress_bar=False,
)
loaders = [DataLoader(TensorDataset(x, labels), batch_size=8) for labels in (y_train, y_valid)]
try:
    trainer.fit(Task(), *loaders, ckpt_path="saved.ckpt" if "resume" in sys.argv else None)
finally:
    print("reached the end")
"""
SKORCH = f"""{DATA}
import pickle
from skorch import NeuralNetClassifier
from skorch.callbacks import Checkpoint
from skorch.helper import predefined_split

layers = [nn.Linear(6, 4), *[nn.Softmax(1)] * ("softmax" in sys.argv)]
criterion = (lambda: lambda out, y: out.histc(bins=0)) if "crash" in sys.argv else nn.CrossEntropyLoss
net = NeuralNetClassifier(
    nn.Sequential(*layers), criterion=criterion, max_epochs=1, batch_size=8,
    train_split=predefined_split(torch.utils.data.TensorDataset(x, y_valid)),
    callbacks=[Checkpoint(monitor=None, f_pickle="saved.ckpt")],
)
try:
    pickle.dump(net.fit(x, y_train), open("net.pkl", "wb"))
finally:
    print("reached the end")
"""
SCRIPTS = {"lightning": LIGHTNING, "skorch": SKORCH}


def command(*words, **settings):
    return python("-m", "sanity_callbacks", *words, **settings)


def cold_command(*words, **settings):
    return cold_python("-m", "sanity_callbacks", *words, **settings)


@pytest.mark.parametrize(
    ("flag", "text"), [("--help", "explain"), ("--version", __version__), ("run --help", "--report")]
)
def test_help_and_version_do_not_import_torch(flag, text):
    done = cold_python("-X", "importtime", "-m", "sanity_callbacks", *flag.split())
    assert (done.returncode, text in done.stdout, " torch\n" in done.stdout) == (0, True, False)


def test_explain(capsys):
    assert "device-side assert triggered" in command("explain", "LABEL_RANGE").stdout
    assert main(["explain"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == sorted(RULES)


@pytest.mark.parametrize(
    ("words", "text"),
    [
        ("explain lable-range", "did you mean 'label-range'"),
        ("check", "needs a script"),
        ("run -m", "needs a script"),
        ("check missing.py", "no script 'missing.py'"),
        ("check --num-classes 0 train.py", "at least 1"),
        ("check --num-class 3 train.py", "did you mean '--num-classes'"),
        ("check --ignore non-finit train.py", "did you mean 'non-finite'"),
    ],
)
def test_a_wrong_call(words, text):
    script("print('started')")
    done = command(*words.split())
    assert (done.returncode, text in done.stdout, "started" in done.stdout) == (2, True, False), done.stdout


@pytest.mark.parametrize("program", [["folder/show.py"], ["-m", "folder.show"]])
def test_run_is_as_python_would(program):
    Path("folder").mkdir()
    Path("site").mkdir()
    script("import builtins; builtins.customised = True", "site/sitecustomize.py")
    script(
        "import sys; print(__name__, sys.argv, sys.path, customised, 'torch' in sys.modules); sys.exit(7)",
        "folder/show.py",
    )
    words, environment = [*program, "--report", "x", "-m", "--", "-h", "a b"], {"PYTHONPATH": "site"}
    plain, ours = cold_python(*words, env=environment), cold_command("run", "--batches", "2", *words, env=environment)
    assert ours.returncode == 7
    assert ours.stdout.partition("sanity-callbacks: nothing was audited")[0] == plain.stdout


def test_run_explains_a_crash_in_a_skorch_prediction():
    done = command("run", script(f"{SKORCH}net.predict(x.double())"))
    assert (done.returncode, done.stdout.count("error[input-dtype]")) == (1, 1), done.stdout
    assert "predict on `X.to(torch.float32)`" in done.stdout


def test_run_names_the_cause_and_writes_the_report(framework):
    done = command("run", "--report", "report.json", script(SCRIPTS[framework]), "bad-train")
    assert done.returncode == 1 and "SanityError: error[label-range]" in done.stdout, done.stdout
    report = json.loads(Path("report.json").read_text())
    assert (report["version"], report["findings"][0]["code"]) == (1, "label-range")


@unpickles_nets
def test_nets_pickled_under_run_are_free_of_the_package():
    done = command("run", script(SKORCH))
    assert done.stdout.count("sanity_callbacks: no findings") == 1, done.stdout
    for name in ("net.pkl", "saved.ckpt"):
        assert b"sanity" not in Path(name).read_bytes()
        assert pickle.loads(Path(name).read_bytes()).history


@pytest.mark.parametrize(
    ("words", "code", "text"),
    [
        ("train.py", 0, "1 validation batch"),
        ("--batches 3 train.py", 0, "3 train batches"),
        ("train.py bad-valid", 1, "error[label-range]"),
        ("--fail-on never train.py bad-train", 1, "error[label-range]"),
        ("train.py softmax", 1, "warning[wrong-activation]"),
        ("train.py crash", 2, "bins must be"),
    ],
)
def test_check(framework, words, code, text):
    script(SCRIPTS[framework])
    done = command("check", *words.split())
    assert (done.returncode, text in done.stdout) == (code, True), done.stdout
    assert [path.name for path in Path().iterdir()] == ["train.py"]
    assert "reached the end\n" not in done.stdout


def test_check_of_a_resumed_run_leaves_its_checkpoints_alone():
    python(script(LIGHTNING))
    before = {path: path.read_bytes() for path in Path().iterdir()}
    done = command("check", "train.py", "resume")
    assert (done.returncode, "1 validation batch" in done.stdout) == (0, True), done.stdout
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_check_stops_when_validation_has_no_batches():
    done = command("check", script(LIGHTNING.replace("Task(), *loaders", "Task(), loaders[0], []")))
    assert (done.returncode, "reached the end" in done.stdout) == (0, False), done.stdout


def test_check_after_a_tuner_in_the_parent_process():
    tuned = """
task = Task(); task.lr = 0.1
tuner = lightning.pytorch.tuner.Tuner(lightning.Trainer(accelerator="cpu", logger=False))
tuner.lr_find(task, loaders[0], num_training=12)
import multiprocessing
child = multiprocessing.get_context("fork").Process(target=trainer.fit, args=(Task(), *loaders))
child.start(); child.join()
"""
    assert command("check", script(LIGHTNING.partition("try:")[0] + tuned), timeout=100).returncode == 0


def test_check_of_every_skorch_batch_stops_before_a_checkpoint():
    own = "from sanity_callbacks.skorch import SanityCallback\n" + SKORCH.replace(
        'ckpt")]', 'ckpt"), SanityCallback()]'
    )
    done = command("check", "--batches", "-1", script(own))
    assert (done.returncode, "8 validation batches" in done.stdout) == (0, True), done.stdout
    assert [path.name for path in Path().iterdir()] == ["train.py"]


def test_check_keeps_the_config_of_the_folder_that_it_started_in(monkeypatch):
    Path("project").mkdir()
    monkeypatch.chdir("project")
    Path("sanity_callbacks.toml").write_text("num_classes = 7")
    assert command("check", script("import os; os.chdir('..')" + SKORCH)).returncode == 1
    assert command("check", "--target", "nowhere", "train.py").returncode == 2


def test_check_with_nothing_to_audit():
    done = command("check", script("print('no training here')"))
    assert (done.returncode, "nothing was audited" in done.stdout) == (2, True)
    assert command("check", "train.py", env={"SANITY_CALLBACKS": "0"}).returncode == 2


def test_a_file_alone_attaches_one_callback_to_lightning_and_to_skorch():
    Path("pyproject.toml").write_bytes(
        "[tool.sanity-callbacks]\r\nenabled = true\r\nreport-path = '.'".encode("utf-16")
    )
    done = python(script(LIGHTNING), "own")
    assert done.stdout.count("sanity_callbacks: no findings") == 1
    assert "could not write the report" in done.stdout and done.returncode == 0
    assert python(script(SKORCH)).stdout.count("sanity_callbacks: no findings") == 1


def test_the_switch_in_the_environment():
    script(LIGHTNING)
    assert "SanityError" in python("train.py", "bad-train", env={"SANITY_CALLBACKS": "1"}).stdout
    assert "SanityError" not in python("train.py", "bad-train", "own", env={"SANITY_CALLBACKS": "0"}).stdout


def test_bad_config_stops_before_any_training():
    Path("team.toml").write_text("enabeld = true")
    environment = {"SANITY_CALLBACKS_CONFIG": "team.toml"}
    for done in (python(script(LIGHTNING), env=environment), command("run", "train.py", env=environment)):
        assert "team.toml: unknown option 'enabeld'; did you mean 'enabled'?" in done.stdout
        assert done.returncode and "reached the end" not in done.stdout


@pytest.mark.parametrize(
    ("project", "switch"),
    [
        ('[project]\nname = "ours"', ""),
        ('[project]\ndependencies = ["sanity-callbacks"]', ""),
        ('[tool.sanity_callbacks]\nignore = ["non-finite"]', ""),
        ("[tool.sanity_callbacks]\nenabled = true", "0"),
    ],
    ids=["no mention", "no table", "an idle table", "switched off"],
)
def test_installed_but_not_enabled_it_loads_next_to_nothing(project, switch):
    Path("pyproject.toml").write_text(project)
    text = """
    import sys, lightning
    trainer = lightning.Trainer(accelerator="cpu", barebones=True)
    print(trainer.callbacks, sorted(name for name in sys.modules if name.startswith("sanity_callbacks.")))
    """
    done = python_with_lightning(script(text), env={"SANITY_CALLBACKS": switch})
    assert "\n[] [" in done.stdout, done.stdout
    assert set(re.findall(r"'sanity_callbacks\.(\w+)", done.stdout)) == {"config", "entry_points"}
    assert ("config.settings" in done.stdout) == ("sanity" in project and not switch)


BLOCKS = """
import torch, torch.nn.functional as F
from sanity_callbacks import audit
model, x, y = torch.nn.Linear(4, 3), torch.randn(8, 4), torch.arange(8) % 3
"""


def test_check_keeps_the_findings_of_an_earlier_block():
    blocks = [f"with audit(model): F.cross_entropy(model(x){end}, y).backward()\n" for end in (".softmax(1)", "")]
    assert command("check", script(BLOCKS + "".join(blocks))).returncode == 1


def test_check_does_not_pass_after_a_check_has_crashed():
    broken = "import sanity_callbacks.ops.values as values; del values.Span.is_empty\n"
    text = BLOCKS + broken + "with audit(model): F.cross_entropy(model(x), y).backward()"
    done = command("check", script(text), env={"SANITY_CALLBACKS_RAISE_BUGS": ""})
    assert (done.returncode, "a bug in sanity_callbacks" in done.stdout) == (2, True), done.stdout


@pytest.mark.parametrize("name", ["SIGHUP", "SIGTERM", "SIGINT", "SIGQUIT", "SIGUSR1"])
def test_a_signal_that_ends_check_lets_the_script_clean_up(name, tmp_path):
    text = """
    import signal, sys, time
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("cleaned up"))
    print("started", flush=True)
    time.sleep(60)
    """
    (temporary := tmp_path / "temporary").mkdir()
    number = getattr(signal, name)
    settings = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "env": os.environ | {"TMPDIR": str(temporary)}}
    words = [sys.executable, "-m", "sanity_callbacks", "check", script(text)]
    with subprocess.Popen(words, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL), **settings) as running:
        running.stdout.readline()
        running.send_signal(number)
        assert (running.communicate(timeout=30)[0], running.returncode) == (b"cleaned up\n", 128 + number)
    assert list(temporary.iterdir()) == []


FOLDS = """
import sys, torch
log = open("log.txt", "w")
for fold in range(int(sys.argv[1])):
    model = torch.nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(int(sys.argv[2])):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(torch.randn(6, 4)), torch.arange(6) % 3)
        (loss.detach().requires_grad_() if sys.argv[3] == str(fold) else loss).backward()
        optimizer.step()
log.write("the end")
print("done")
"""


@pytest.mark.parametrize(("folds", "faulty", "code"), [(1, 0, 1), (2, None, 0)])
def test_run_fails_for_an_error_that_settles_as_a_training_ends(folds, faulty, code):
    done = cold_python("-m", "sanity_callbacks", "run", script(FOLDS), folds, 1, faulty)
    assert (done.returncode, done.stdout.count("error[detached-loss]")) == (code, code), done.stdout
    assert "done" in done.stdout and Path("log.txt").read_text() == "the end"


@pytest.mark.parametrize("folds", [10, 12])
def test_run_says_when_it_audits_no_more_models(folds):
    done = python("-m", "sanity_callbacks", "run", script(FOLDS), folds, 3, None)
    assert (done.returncode, done.stdout.count("skipped: the training of later models")) == (0, folds > 10), done.stdout
