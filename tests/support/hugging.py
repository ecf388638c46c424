"""Real Hugging Face Trainers, small enough to build in every test."""

from unittest import mock

import pytest
import torch
from torch import nn
from transformers import PrinterCallback, Trainer, TrainingArguments

from support.runs import BATCH, tiny_transformer

USUAL = {
    "output_dir": "out",
    "use_cpu": True,
    "report_to": [],
    "disable_tqdm": True,
    "save_strategy": "no",
    "num_train_epochs": 1,
    "per_device_train_batch_size": BATCH,
    "dataloader_pin_memory": False,
}


def texts(labels=(0, 1, 2) * 16, key="labels"):
    return [{"input_ids": [1 + row % 40, 2, 3, 4], key: label} for row, label in enumerate(labels)]


def bert_trainer(*callbacks, model=None, training=None, validation=None, kind=Trainer, **arguments):
    torch.manual_seed(0)
    model = model or tiny_transformer("BertForSequenceClassification", num_labels=3, intermediate_size=8)
    data = {"train_dataset": training or texts(), "eval_dataset": validation or texts()}
    return kind(model, TrainingArguments(**USUAL | arguments), callbacks=list(callbacks), **data)


class PairTrainer(Trainer):
    def get_train_dataloader(self):
        return self.batches

    def compute_loss(self, model, inputs, **kwargs):
        x, y = inputs
        loss = model.loss(model.net(x), y)
        return loss if loss is None else loss.to(self.args.device)


def train_on_pairs(task, batches, callbacks, device, **settings):
    model, device = nn.Module(), torch.device(device)
    model.net, model.loss = task.net, task.loss
    arguments = TrainingArguments(**USUAL, optim="sgd", learning_rate=0.05, **{"max_grad_norm": 0} | settings)
    with mock.patch.object(TrainingArguments, "device", device):
        trainer = PairTrainer(model, arguments, train_dataset=batches.dataset, callbacks=callbacks)
        trainer.remove_callback(PrinterCallback)
        trainer.batches = batches
        if any(map(nn.parameter.is_lazy, model.parameters())):
            pytest.skip("the Trainer takes no lazy layer")
        trainer.accelerator.free_memory = lambda: None  # its garbage collection takes longer than the training
        with mock.patch.object(type(trainer.accelerator), "device", device):
            trainer.train()
