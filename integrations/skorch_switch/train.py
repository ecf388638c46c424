"""Nothing here mentions the audit: pyproject.toml attaches it."""

import sys

from sklearn.datasets import load_digits
from skorch import NeuralNetClassifier
from torch import nn

if __name__ == "__main__":
    pixels, digits = load_digits(return_X_y=True)
    head = nn.Linear(64, int(sys.argv[1]) if sys.argv[1:] else 10)
    NeuralNetClassifier(head, criterion=nn.CrossEntropyLoss, max_epochs=1).fit((pixels / 16).astype("float32"), digits)
