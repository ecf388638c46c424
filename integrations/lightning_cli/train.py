from digits_model import Classifier
from lightning.pytorch.cli import LightningCLI

if __name__ == "__main__":
    LightningCLI(Classifier, save_config_callback=None)
