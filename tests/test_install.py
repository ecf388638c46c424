"""From a wheel and from a git URL, into new environments outside the checkout. Run by `make test-install`."""

import re
import sys

import pytest
from support import ROOT, execute, python, script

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
JOBS = {
    "lightning": TRAINER.format("lightning"),
    "pytorch_lightning": TRAINER.format("pytorch_lightning"),
    "skorch": "import skorch; skorch.NeuralNet(model, nn.CrossEntropyLoss).fit(x, y)",
    "neither": "from sanity_callbacks import audit\nwith audit(model): nn.functional.cross_entropy(model(x), y)",
}


def succeed(*command):
    done = execute(*command, timeout=None)  # an install takes as long as its downloads
    assert done.returncode == 0, done.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    assert python("-m", "build", "--outdir", folder, ROOT).returncode == 0
    return {"wheel": next(folder.glob("*.whl")).as_uri(), "git": f"git+file://localhost{ROOT}"}


@pytest.mark.parametrize("framework", JOBS)
def test_installed(framework, sources, tmp_path):
    succeed(sys.executable, "-m", "venv", "env")
    pip, command = tmp_path / "env/bin/pip", tmp_path / "env/bin/sanity-callbacks"
    pinned_torch = re.search(r"^torch==.*", (ROOT / "requirements-dev.txt").read_text(), re.MULTILINE)[0]
    extra = f"[{framework}]" if framework in ("lightning", "skorch") else ""
    others = ["pytorch-lightning"] if framework == "pytorch_lightning" else []
    script(f"{DATA}\n{JOBS[framework]}")
    for source in sources.values():
        succeed(pip, "install", "--no-compile", pinned_torch, f"sanity-callbacks{extra} @ {source}", *others)
        if framework == "lightning":  # which depends on the other namespace, and works without it
            succeed(pip, "uninstall", "-y", "pytorch-lightning")
        done = execute(command, "run", "train.py")
        assert done.returncode == 1 and "SanityError: error[label-range]" in done.stdout, done.stdout
        assert list(tmp_path.glob("env/lib/*/site-packages/sanity_callbacks/py.typed"))
        for absent in {"lightning", "skorch"} - {framework.removeprefix("pytorch_")}:
            done = execute(tmp_path / "env/bin/python", "-c", f"import sanity_callbacks.{absent}")
            assert f"sanity-callbacks[{absent}]" in done.stdout
        succeed(pip, "uninstall", "-y", "sanity-callbacks")
