"""pyproject.toml attaches the audit, and one handler sends what it says to the run's TensorBoard folder."""

import logging
import sys
from pathlib import Path

import lightning
from lightning.pytorch.loggers import TensorBoardLogger
from tracking import TensorBoardHandler

sys.path.append(str(Path(__file__).resolve().parent.parent))  # for the model that the set-ups share
from digits_model import Classifier

if __name__ == "__main__":
    board = TensorBoardLogger("runs")
    trainer = lightning.Trainer(max_epochs=1, logger=board, enable_checkpointing=False)
    logging.getLogger("sanity_callbacks").addHandler(TensorBoardHandler(board.experiment))
    trainer.fit(Classifier(*map(int, sys.argv[1:])))
