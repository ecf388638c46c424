import hydra
from hydra.utils import instantiate
from sklearn.datasets import load_digits


@hydra.main(config_path=".", config_name="config", version_base=None)
def main(config):
    pixels, digits = load_digits(return_X_y=True)
    instantiate(config.net).fit((pixels / 16).astype("float32"), digits.astype("int64"))


if __name__ == "__main__":
    main()
