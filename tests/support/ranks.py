"""A two-rank job for test_distributed.py: `ranks.py ENGINE MODE`, where MODE is plain, audited or faulty."""

import hashlib
import os
import sys

import lightning
import torch
import torch.nn.functional as F
from torch import distributed, nn
from torch.utils.data import DataLoader, TensorDataset

ENGINE, MODE = sys.argv[1:3]


def rank():
    return distributed.get_rank()


def loss(out, y):
    return F.cross_entropy(out, y + 1 if MODE == "faulty" and rank() == 1 else y)


def print_weights(model):
    whole = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    if rank() == 0:
        print("weights", hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in whole)).hexdigest(), flush=True)


def parts():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.2), nn.Linear(8, 4))
    return model, torch.randn(64, 6), torch.arange(64) // 2 % 4


class Task(lightning.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def setup(self, stage):
        torch.manual_seed(1)

    def training_step(self, batch, index):
        return loss(self.net(batch[0]), batch[1])

    def on_train_end(self):
        print_weights(self)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def with_lightning():
    from sanity_callbacks.lightning import SanityCallback

    model, x, y = parts()
    callbacks = [] if MODE == "plain" else [SanityCallback(report_path="report.json")]
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy=ENGINE, max_epochs=1, callbacks=callbacks, **quiet
    )
    trainer.fit(Task(model), DataLoader(TensorDataset(x, y), batch_size=8))


def with_accelerate():
    from accelerate import Accelerator
    from skorch import NeuralNet
    from skorch.hf import AccelerateMixin

    from sanity_callbacks.skorch import SanityCallback

    class Net(AccelerateMixin, NeuralNet):
        pass

    accelerator, (model, x, y) = Accelerator(cpu=True), parts()
    callbacks = [] if MODE == "plain" else [SanityCallback(report_path="report.json")]
    net = Net(model, lambda: loss, accelerator=accelerator, callbacks=callbacks, max_epochs=1, batch_size=8)
    print_weights(net.fit(x, y).module_)


def with_trainer():
    from transformers import Trainer, TrainingArguments

    from sanity_callbacks.transformers import SanityCallback

    class Own(Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            return loss(model(inputs["input"]), inputs["labels"])

    model, x, y = parts()
    rows = [{"input": row, "label": int(label)} for row, label in zip(x, y, strict=True)]
    arguments = TrainingArguments("out", use_cpu=True, ddp_backend="gloo", save_strategy="no", disable_tqdm=True)
    callbacks = [] if MODE == "plain" else [SanityCallback(report_path="report.json")]
    Own(model, arguments, train_dataset=rows, callbacks=callbacks).train()
    print_weights(model)


def with_a_loop():
    from sanity_callbacks import watch

    distributed.init_process_group("gloo")
    model, x, y = parts()
    wrapped, optimizer = nn.parallel.DistributedDataParallel(model), torch.optim.SGD(model.parameters(), lr=0.1)
    with watch(enabled=MODE != "plain", report_path="report.json"):
        for inputs, labels in DataLoader(TensorDataset(x + rank(), y), batch_size=8):
            optimizer.zero_grad()
            loss(wrapped(inputs), labels).backward()
            optimizer.step()
    print_weights(model)


def with_shards():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    from sanity_callbacks import audit

    distributed.init_process_group("gloo")
    mesh, (model, x, y) = init_device_mesh("cpu", (2,)), parts()
    if ENGINE == "fsdp2":
        fully_shard(model[0], mesh=mesh)
        fully_shard(model, mesh=mesh)
    else:
        parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        # Rank 1 alone audits the second step: a collective of ours would hang there, or pair up with the wrong one.
        with audit(model, (x, y), enabled=MODE != "plain" and step <= rank(), report_path="report.json"):
            loss(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
    print_weights(model)
    distributed.barrier()
    os._exit(0)  # gloo's threads can abort an ordinary exit


if __name__ == "__main__":
    engines = {"accelerate": with_accelerate, "trainer": with_trainer, "loop": with_a_loop}
    (engines | {"fsdp2": with_shards, "dtensor": with_shards}).get(ENGINE, with_lightning)()
