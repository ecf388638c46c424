import sys
from pathlib import Path

from lightning.pytorch.cli import LightningCLI

sys.path.append(str(Path(__file__).resolve().parent.parent))  # for the model that the set-ups share
from digits_model import Classifier

if __name__ == "__main__":
    LightningCLI(Classifier, save_config_callback=None)
