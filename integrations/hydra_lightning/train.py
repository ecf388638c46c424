import sys
from pathlib import Path

import hydra
from hydra.utils import instantiate

sys.path.append(str(Path(__file__).resolve().parent.parent))  # for the model that the set-ups share


@hydra.main(config_path=".", config_name="config", version_base=None)
def main(config):
    instantiate(config.trainer).fit(instantiate(config.model))


if __name__ == "__main__":
    main()
