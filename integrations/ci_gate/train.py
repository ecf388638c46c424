"""A long job that writes checkpoints. Under `check` it stops before its first update."""

import sys

import lightning
from digits_model import Classifier

if __name__ == "__main__":
    lightning.Trainer(max_epochs=1000, logger=False).fit(Classifier(*map(int, sys.argv[1:])))
