"""distilbert under Hugging Face's Trainer: three classes for a head of two, the message, and the fixed run."""

import tempfile

import transformers
from datasets import Dataset

from sanity_callbacks import SanityError
from sanity_callbacks.transformers import SanityCallback

MODEL = "distilbert/distilbert-base-uncased"
VERDICTS = [
    ["awful", "dull", "a waste of an evening", "painful to sit through"],
    ["on at eight", "two hours long", "shot in Spain", "shown on Tuesday"],
    ["wonderful", "a delight", "moving and funny", "the best of the year"],
]


def fine_tune(**head):
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    rows = [
        {"text": f"the {thing} was {verdict}", "label": label}
        for label, verdicts in enumerate(VERDICTS)
        for verdict in verdicts
        for thing in ("film", "play")
    ]
    data = Dataset.from_list(rows).map(lambda batch: tokenizer(batch["text"]), batched=True)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL, **head)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, learning_rate=1e-4, num_train_epochs=6, save_strategy="no", report_to=[], disable_tqdm=True
        )
        trainer = transformers.Trainer(
            model, arguments, train_dataset=data, processing_class=tokenizer, callbacks=[SanityCallback()]
        )
        trainer.train()
        return (trainer.predict(data).predictions.argmax(1) == list(data["label"])).mean()


def main():
    transformers.logging.set_verbosity_error()
    print("The head keeps its default of 2 labels:\n", flush=True)
    try:
        fine_tune()
    except SanityError as error:
        print(error)

    print("\nWith `num_labels=3`:\n", flush=True)
    print(f"training accuracy: {fine_tune(num_labels=3):.3f}")


if __name__ == "__main__":
    main()
