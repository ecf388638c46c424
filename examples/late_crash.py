"""Handwritten digits in Lightning: one file with a bad label, the crash that it causes later, and the fixed run."""

import logging
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np
import torch
from digits_lightning import train
from sklearn.datasets import load_digits
from torch.utils.data import Dataset

from sanity_callbacks.lightning import SanityCallback


class DigitFiles(Dataset):
    """Each label is inside its file, so nothing can know it before the row is loaded."""

    def __init__(self, folder):
        self.files = sorted(path.name for path in folder.iterdir())
        self.folder = folder

    def __len__(self):
        return len(self.files)

    def __getitem__(self, row):
        *pixels, digit = np.load(self.folder / self.files[row])
        return torch.tensor(pixels, dtype=torch.float32) / 16, int(digit)


def main(folder):
    warnings.filterwarnings("ignore", module="lightning")
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    pixels, digits = load_digits(return_X_y=True)
    for row in range(1200):
        np.save(folder / f"{row:04}.npy", [*pixels[row], 11 if row == 1011 else digits[row]])

    print("One file of 1,200 holds the label 11:\n", flush=True)
    try:
        train(DigitFiles(folder), [SanityCallback()])
    except IndexError as error:
        print("".join(traceback.format_exception_only(error)))

    print("With that file corrected:\n", flush=True)
    np.save(folder / "1011.npy", [*pixels[1011], digits[1011]])
    model = train(DigitFiles(folder), [SanityCallback()])
    guesses = model.net(torch.tensor(pixels[1200:] / 16).float()).argmax(1).numpy()
    print(f"accuracy: {(guesses == digits[1200:]).mean():.3f}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
