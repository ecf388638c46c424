"""Handwritten digits in Lightning: a stored row that is told of at once, and confirmed when its batch comes."""

import logging
import warnings

import torch
from digits_lightning import train
from sklearn.datasets import load_digits
from torch.utils.data import Dataset

from sanity_callbacks import SanityError
from sanity_callbacks.lightning import SanityCallback

ILLEGIBLE, IGNORED = -1, -100


class Digits(Dataset):
    """The stored labels cannot show what `__getitem__` will make of them, so a bad one is only a suspect."""

    def __init__(self, pixels, labels, replacements):
        self.pixels, self.labels, self.replacements = pixels, labels, replacements

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, row):
        label = int(self.labels[row])
        return self.pixels[row], self.replacements.get(label, label)


def main():
    warnings.filterwarnings("ignore", module="lightning")
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    pixels, digits = map(torch.as_tensor, load_digits(return_X_y=True))
    pixels, labels = pixels.float() / 16, digits[:1200].clone()
    labels[1011] = ILLEGIBLE

    print("One label of 1,200 is -1, for illegible:\n", flush=True)
    try:
        train(Digits(pixels[:1200], labels, {}), [SanityCallback()])
    except SanityError as error:
        print(error)

    print("\nWith a dataset that turns -1 into the label that the loss ignores:\n", flush=True)
    model = train(Digits(pixels[:1200], labels, {ILLEGIBLE: IGNORED}), [callback := SanityCallback()])
    print(f"remarks left at the end: {len(callback.report.remarks)}")
    print(f"accuracy: {(model.net(pixels[1200:]).argmax(1) == digits[1200:]).float().mean():.3f}\n")


if __name__ == "__main__":
    main()
