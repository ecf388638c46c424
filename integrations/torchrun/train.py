import sys
from pathlib import Path

import lightning

sys.path.append(str(Path(__file__).resolve().parent.parent))  # for the model that the set-ups share
from digits_model import Classifier

if __name__ == "__main__":
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, logger=False, enable_checkpointing=False
    )
    trainer.fit(Classifier(*map(int, sys.argv[1:])))
