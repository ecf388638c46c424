"""A real torchvision ImageFolder. `make test-vision` builds the environment that this needs."""

from pathlib import Path

import pytest
from support.runs import Job, assert_unchanged, audited
from torch import nn
from torch.utils.data import Subset

torchvision = pytest.importorskip("torchvision")


def job(classes, rows=range(36), **loading):
    from PIL import Image

    for shade, name in enumerate(("ash", "birch", "cedar")):
        Path("trees", name).mkdir(parents=True, exist_ok=True)
        for number in range(12):
            Image.new("RGB", (8, 8), (80 * shade, 20 * number, 0)).save(f"trees/{name}/{number:02}.png")
    steps = torchvision.transforms
    folder = torchvision.datasets.ImageFolder("trees", steps.Compose([steps.RandomCrop(4), steps.ToTensor()]))
    return Job(nn.Sequential(nn.Flatten(), nn.Linear(48, classes)), Subset(folder, rows), loading=loading)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_one_folder_too_many(framework, num_workers):
    message = str(audited(job(2, num_workers=num_workers), framework).error)
    assert "12 of 36 rows are affected, first row 24 of `ImageFolder.samples` (trees/cedar/00.png)" in message


def test_healthy(framework):
    assert assert_unchanged(lambda: job(3, shuffle=True), framework).report.scanned_rows == 36
    assert_unchanged(lambda: job(2, rows=range(24)), framework)
