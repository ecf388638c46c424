"""Nothing here mentions the audit: pyproject.toml attaches it."""

import sys

import lightning
from digits_model import Classifier

if __name__ == "__main__":
    lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False).fit(Classifier(*map(int, sys.argv[1:])))
