"""What each tool says of the same planted mistakes, in a Lightning fit of 8 batches on a CPU."""

import warnings
from dataclasses import dataclass

import lightning
import torch
import torch_audit
import torcheck
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from workloads import tiny_mlp

from sanity_callbacks.lightning import SanityCallback

MISTAKES = (
    "none",
    "a label out of range in the first batch",
    "a label out of range in a late row",
    "float64 inputs",
    "NaN in a late row",
    "a NaN gradient from sqrt at 0",
    "softmax before cross_entropy",
    "an optimizer that holds a copy of the model",
    "weights that stop changing after step 4",
)


class Task(lightning.LightningModule):
    def __init__(self, mistake, tool):
        super().__init__()
        self.net, self.mistake, self.tool = tiny_mlp()[0], mistake, tool

    def train_dataloader(self):
        x, y = torch.randn(256, 20), torch.arange(256) % 4
        if "label" in self.mistake:
            y[200 if "late" in self.mistake else 3] = 4
        if "NaN in" in self.mistake:
            x[200, 0] = torch.nan
        return DataLoader(TensorDataset(x.double() if "float64" in self.mistake else x, y), 32)

    def training_step(self, batch, index):
        scores = self.net(batch[0])
        if "sqrt" in self.mistake:
            scores = scores + torch.sqrt(scores.var(1, keepdim=True) * 0)
        loss = nn.functional.cross_entropy(scores.softmax(1) if "softmax" in self.mistake else scores, batch[1])
        return loss * (index < 4) if "stop changing" in self.mistake else loss

    def configure_optimizers(self):
        optimizer = torch.optim.SGD((tiny_mlp()[0] if "copy" in self.mistake else self.net).parameters(), lr=0.01)
        self.tool.attach(self.net, optimizer)
        return optimizer


@dataclass
class Tool:
    """One that needs only arguments of the Trainer. The errors and warnings of the fit are all that it says."""

    settings: dict

    def attach(self, model, optimizer):
        pass

    def findings(self):
        return []


class Torcheck(Tool):
    def attach(self, model, optimizer):
        registry = torcheck.Registry()
        registry.register(optimizer)
        registry.add_module(model, module_name="model", changing=True, check_nan=True, check_inf=True)


class TorchAudit(Tool):
    def attach(self, model, optimizer):
        self.auditor = torch_audit.autopatch(model, optimizer=optimizer, every_n_steps=1, reporters=[])

    def findings(self):
        return [f"{found.rule_id} {found.message}" for found in self.auditor.finish(report=False).findings]


TOOLS = {
    "nothing": lambda: Tool({}),
    "fast_dev_run": lambda: Tool({"fast_dev_run": True}),
    "detect_anomaly": lambda: Tool({"detect_anomaly": True}),
    "torcheck": lambda: Torcheck({}),
    "torch-audit": lambda: TorchAudit({}),
    "sanity_callbacks": lambda: Tool({"callbacks": [SanityCallback()]}),
}


def said_by(tool, mistake):
    torch.manual_seed(0)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer, errors = lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet | tool.settings), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            trainer.fit(Task(mistake, tool))
        except Exception as error:
            errors = [f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())]
    texts = [*(str(warning.message) for warning in caught), *errors, *tool.findings()]
    return list(dict.fromkeys(text.strip().partition("\n")[0] for text in texts))


if __name__ == "__main__":
    usual = {name: said_by(make(), "none") for name, make in TOOLS.items()}  # what a healthy fit gets too
    for mistake in MISTAKES[1:]:
        print(mistake)
        for name, make in TOOLS.items():
            said = [text for text in said_by(make(), mistake) if text not in usual[name]]
            print(f"  {name:<18}{' | '.join(text[:110] for text in said[:3]) or '-'}")
