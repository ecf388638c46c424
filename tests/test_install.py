"""From a wheel, from a git URL and editable, into new environments outside the checkout. Run by `make test-install`."""

import re
import sys

import pytest
from support.runs import ROOT, cold_python, execute, script

pytestmark = pytest.mark.install

DATA = (
    "import torch; from torch import nn; x, y = torch.randn(40, 6), torch.arange(40) % 4 + 1; model = nn.Linear(6, 4)"
)
TRAINER = """
import {0} as L
class Task(L.LightningModule):
    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self.model(batch[0]), batch[1])
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)
task = Task(); task.model = model
L.Trainer(accelerator="cpu", max_epochs=1).fit(task, torch.utils.data.DataLoader(list(zip(x, y)), batch_size=8))
"""
HUGGING_FACE = """
from transformers import Trainer, TrainingArguments
class Own(Trainer):
    def compute_loss(self, model, inputs, **kwargs):
        return nn.functional.cross_entropy(model(inputs["input"]), inputs["labels"])
rows = [{"input": row, "label": int(label)} for row, label in zip(x, y)]
Own(model, TrainingArguments("out", use_cpu=True), train_dataset=rows).train()
"""
JOBS = {
    "lightning": TRAINER.format("lightning"),
    "pytorch_lightning": TRAINER.format("pytorch_lightning"),
    "skorch": "import skorch; skorch.NeuralNet(model, nn.CrossEntropyLoss).fit(x, y)",
    "transformers": HUGGING_FACE,
    "neither": "nn.functional.cross_entropy(model(x), y).backward()",
}


@pytest.fixture(autouse=True)
def outside_the_checkout(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


def succeed(*command):
    done = execute(*command, timeout=None)  # an install takes as long as its downloads
    assert done.returncode == 0, done.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    assert cold_python("-m", "build", "--outdir", folder, ROOT).returncode == 0
    return {"wheel": next(folder.glob("*.whl")).as_uri(), "git": f"git+file://localhost{ROOT}", "editable": ROOT}


@pytest.mark.parametrize("framework", JOBS)
def test_installed(framework, sources, tmp_path):
    succeed(sys.executable, "-m", "venv", "env")
    pip, command = tmp_path / "env/bin/pip", tmp_path / "env/bin/sanity-callbacks"
    pinned_torch = re.search(r"^torch==.*", (ROOT / "requirements-dev.txt").read_text(), re.MULTILINE)[0]
    extra = f"[{framework}]" if framework in ("lightning", "skorch", "transformers") else ""
    others = ["pytorch-lightning"] if framework == "pytorch_lightning" else []
    script(f"{DATA}\n{JOBS[framework]}")
    for kind, source in sources.items():
        wanted = ["-e", f"{source}{extra}"] if kind == "editable" else [f"sanity-callbacks{extra} @ {source}"]
        succeed(pip, "install", "--no-compile", pinned_torch, *wanted, *others)
        if framework == "lightning":  # which depends on the other namespace, and works without it
            succeed(pip, "uninstall", "-y", "pytorch-lightning")
        done = execute(command, "run", "train.py")
        assert done.returncode == 1 and "SanityError: error[label-range]" in done.stdout, done.stdout
        config = script("enabled = true", "sanity_callbacks.toml")
        done = execute(tmp_path / "env/bin/python", "train.py")
        assert ("error[label-range]" in done.stdout) is (framework != "neither"), done.stdout
        (tmp_path / config).unlink()
        assert kind == "editable" or list(tmp_path.glob("env/lib/*/site-packages/sanity_callbacks/py.typed"))
        for absent in {"lightning", "skorch", "transformers"} - {framework.removeprefix("pytorch_")}:
            done = execute(tmp_path / "env/bin/python", "-c", f"import sanity_callbacks.{absent}")
            assert f"sanity-callbacks[{absent}]" in done.stdout
        succeed(pip, "uninstall", "-y", "sanity-callbacks")
        assert not list(tmp_path.glob("env/lib/*/site-packages/*sanity_callbacks*"))
