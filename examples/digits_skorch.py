"""Handwritten digits in skorch: float labels, the message, and the fixed run."""

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from skorch import NeuralNetClassifier
from torch import nn

from sanity_callbacks import SanityError
from sanity_callbacks.skorch import SanityCallback


def make_net():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    return NeuralNetClassifier(
        module,
        criterion=nn.CrossEntropyLoss,
        optimizer=torch.optim.Adam,
        batch_size=32,
        max_epochs=6,
        callbacks=[SanityCallback()],
    )


def main():
    pixels, digits = load_digits(return_X_y=True)
    X, X_test, y, y_test = train_test_split((pixels / 16).astype(np.float32), digits.astype(np.float32), random_state=0)

    print("The labels were cast to float32 along with the pixels:\n")
    try:
        make_net().fit(X, y)
    except SanityError as error:
        print(error)

    print("\nWith int64 labels:\n")
    net = make_net().fit(X, y.astype(np.int64))
    print(f"accuracy: {net.score(X_test, y_test):.3f}\n")


if __name__ == "__main__":
    main()
