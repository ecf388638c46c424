"""A real Jupyter kernel, with the outputs that it sends to a notebook."""

import os
import re

import pytest
from support.runs import ROOT

jupyter_client = pytest.importorskip("jupyter_client")
pytest.importorskip("ipykernel")

SETUP = """\
import lightning, torch, torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset
from sanity_callbacks import audit
from sanity_callbacks.lightning import SanityCallback

class Task(lightning.LightningModule):
    def __init__(self, activation):
        super().__init__()
        self.head, self.activation = torch.nn.Linear(6, 4), activation
    def training_step(self, batch, index):
        return F.cross_entropy(self.activation(self.head(batch[0])), batch[1])
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

x, y = torch.randn(32, 6), torch.arange(32) % 4

def fit(labels, activation=torch.nn.Identity()):
    callback = SanityCallback()
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=[callback], **quiet)
    trainer.fit(Task(activation), DataLoader(TensorDataset(x, labels), batch_size=8))
    return callback.report
"""
LOSS_LINE = "return F.cross_entropy(self.activation(self.head(batch[0])), batch[1])"


@pytest.fixture(scope="module")
def run_cell(tmp_path_factory):
    """Gives the cell's printed text, and its result or error."""
    folder = tmp_path_factory.mktemp("kernel")
    manager = jupyter_client.KernelManager(connection_file=str(folder / "kernel.json"), ip="127.0.0.1")
    manager.start_kernel(cwd=folder, env=os.environ | {"IPYTHONDIR": str(folder), "PYTHONPATH": str(ROOT)})
    client = manager.client()

    def run(code):
        messages = []
        client.execute_interactive(code, timeout=200, output_hook=messages.append)
        printed = "".join(message["content"]["text"] for message in messages if message["msg_type"] == "stream")
        endings = [message["content"] for message in messages if message["msg_type"] in ("execute_result", "error")]
        return printed, endings[0] if endings else None

    try:
        client.start_channels()
        client.wait_for_ready(timeout=200)
        assert run(SETUP)[1] is None
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def traceback_of(error):
    return re.sub(r"\x1b\[[\d;]*m", "", "\n".join(error["traceback"]))


def test_a_report_displays_as_html(run_cell):
    _, result = run_cell("fit(y)")
    html = result["data"]["text/html"]
    assert "<table" in html and "chance 1.39" in html and "Cell In[1], line 11" in html
    assert result["data"]["text/plain"].endswith("(chance 1.39)")


def test_each_cell_has_one_healthy_line(run_cell):
    printed = [run_cell("for fold in range(2): fit(y)")[0] for _ in range(2)]
    assert [text.count("sanity_callbacks: no findings") for text in printed] == [1, 1]


def test_an_error_shows_the_finding_and_the_users_frames(run_cell):
    _, error = run_cell("fit(y + 1)")
    text = traceback_of(error)
    assert error["ename"] == "SanityError" and len(text.splitlines()) <= 20
    assert re.findall(r"^Cell .*, in (\S+)", text, re.MULTILINE) == ["fit", "Task.training_step"]
    assert "IndexError: Target 4 is out of bounds" in text and "--> Cell In[1], line 11 (train batch 0)" in text
    assert "site-packages" not in text and "ipykernel" not in text


def test_an_error_in_a_block_shows_the_cell_once(run_cell):
    _, error = run_cell("task = Task(torch.nn.Identity())\nwith audit(task):\n    task.training_step((x, y + 1), 0)")
    text = traceback_of(error)
    assert len(re.findall("^Cell ", text, re.MULTILINE)) == 2
    assert "task.training_step((x, y + 1), 0)" in text


def test_a_warning_names_the_cell_and_shows_its_line_once(run_cell):
    printed, _ = run_cell("fit(y, torch.nn.Softmax(1));")
    assert "SanityWarning: warning[wrong-activation]" in printed and "Cell In[1], line 11" in printed
    assert printed.count(LOSS_LINE) == 1 and "ipykernel_" not in printed
