"""A small vision transformer on the digits. Nothing here mentions the audit: pyproject.toml attaches it."""

import sys

from sklearn.datasets import load_digits
from transformers import Trainer, TrainingArguments, ViTConfig, ViTForImageClassification

if __name__ == "__main__":
    digits = load_digits()
    pictures = (digits.images[:, None] / 16).astype("float32")
    rows = [
        {"pixel_values": picture, "label": int(digit)} for picture, digit in zip(pictures, digits.target, strict=True)
    ]
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    labels = int(sys.argv[1]) if sys.argv[1:] else 10
    model = ViTForImageClassification(ViTConfig(image_size=8, patch_size=4, num_channels=1, num_labels=labels, **sizes))
    arguments = TrainingArguments("out", num_train_epochs=1, per_device_train_batch_size=64, report_to=[])
    Trainer(model, arguments, train_dataset=rows).train()
