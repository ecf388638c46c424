import hydra
from hydra.utils import instantiate


@hydra.main(config_path=".", config_name="config", version_base=None)
def main(config):
    instantiate(config.trainer).fit(instantiate(config.model))


if __name__ == "__main__":
    main()
