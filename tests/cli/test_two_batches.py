"""`check` goes through the backward and the update of two batches, and stops before anything is saved."""

from pathlib import Path

import pytest
from support import python, script

MODEL = """
import sys, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
x, y = torch.randn(64, 6), torch.arange(64) % 4

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.state = nn.Linear(6, 4), 0
    def forward(self, input, labels=None):
        scores = (self.head(input) + self.state).tanh()
        if "in-place" in sys.argv:
            scores += 1
        if "carried" in sys.argv:
            self.state = scores.mean(0)
        return scores if labels is None else (nn.functional.cross_entropy(scores, labels),)
"""
TRAININGS = {
    "lightning": """
import lightning
class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Model()
    def training_step(self, batch, index):
        return self.model(*batch)[0]
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)
saver = lightning.pytorch.callbacks.ModelCheckpoint(".", every_n_train_steps=1)
trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, logger=False, callbacks=[saver])
trainer.fit(Task(), DataLoader(TensorDataset(x, y), 8))
""",
    "skorch": """
import skorch
saver = skorch.callbacks.Checkpoint(monitor=None)
skorch.NeuralNet(Model(), nn.CrossEntropyLoss, batch_size=8, train_split=None, callbacks=[saver]).fit(x, y)
""",
    "transformers": """
from transformers import Trainer, TrainingArguments
rows = [{"input": row, "label": int(label)} for row, label in zip(x, y)]
Trainer(Model(), TrainingArguments("out", use_cpu=True, save_steps=1), train_dataset=rows).train()
""",
    "loop": """
model = Model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for epoch in range(2):
    for batch in DataLoader(TensorDataset(x, y), 8):
        optimizer.zero_grad()
        model(*batch)[0].backward()
        optimizer.step()
    torch.save(model.state_dict(), "model.pt")
""",
}


@pytest.mark.parametrize(
    ("fault", "status", "text"),
    [("none", 0, "first fit only"), ("in-place", 1, "error[inplace-edit]"), ("carried", 1, "error[stale-graph]")],
)
def test_check(adapter, fault, status, text):
    done = python("-m", "sanity_callbacks", "check", script(MODEL + TRAININGS[adapter]), fault)
    assert (done.returncode, text in done.stdout) == (status, True), done.stdout
    assert [path.name for path in Path().rglob("*") if path.is_file()] == ["train.py"]
