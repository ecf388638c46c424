"""Nothing here mentions the audit: pyproject.toml attaches it."""

import sys
from pathlib import Path

import lightning

sys.path.append(str(Path(__file__).resolve().parent.parent))  # for the model that the set-ups share
from digits_model import Classifier

if __name__ == "__main__":
    lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False).fit(Classifier(*map(int, sys.argv[1:])))
