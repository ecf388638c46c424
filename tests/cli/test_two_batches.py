"""`check` goes through the backward and the update of two batches, and stops before anything is saved."""

from pathlib import Path

import pytest
from support.runs import python, script
from support.trainings import TRAININGS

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


@pytest.mark.parametrize(
    ("fault", "status", "text"),
    [("none", 0, "first fit only"), ("in-place", 1, "error[inplace-edit]"), ("carried", 1, "error[stale-graph]")],
)
def test_check(adapter, fault, status, text):
    done = python("-m", "sanity_callbacks", "check", script(MODEL + TRAININGS[adapter]), fault)
    assert (done.returncode, text in done.stdout) == (status, True), done.stdout
    assert [path.name for path in Path().rglob("*") if path.is_file()] == ["train.py"]
