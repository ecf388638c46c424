import numpy as np
import torch
import torch.nn.functional as F
from support.asserting import moved
from support.conformance import TestConformance as TestConformance
from support.conformance import fault, healthy
from support.jobs import Scored, feeding, frozen, ids, reader, recurrent, with_model
from support.runs import (
    ACCELERATOR,
    CLASSES,
    FEATURES,
    ROWS,
    Job,
    Net,
    assert_unchanged,
    audited_block,
    classifying,
    mlp,
    table,
)
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torchmetrics.classification import MulticlassAccuracy


@fault(
    "model-device",
    ("Trainer(accelerator=", "pass `device=", "let the Trainer move", "model.to("),
    "words",
    "cpu",
    needs_device=True,
)
def input_moved_and_model_not(mend):
    model = Net(lambda m, x: m.inner(x.to(ACCELERATOR)), inner=reader())
    return Job(model, ids(), table()[1], device=None if mend else "cpu")


@fault("model-device", ("move its input to it", "model.to("), "stem", needs_device=True)
def layer_sent_to_the_host(mend):
    def forward(m, x):
        m.stem.cpu()
        return m.head(m.stem(x.cpu()).to(x.device) if mend else m.stem(x))

    return feeding(Net(forward, stem=nn.Linear(FEATURES, FEATURES).requires_grad_(False), head=mlp()), table()[0])


@fault("model-device", "assign the module to an attribute", "teacher.weight", foreseeable=True)
def layer_in_a_closure(mend):
    teacher = nn.Linear(FEATURES, FEATURES).requires_grad_(False)
    model = Net(lambda m, x: m.head(teacher(x)), head=mlp(), adopted=teacher if mend else None)
    return feeding(model, table()[0])


@fault("tensor-device", "drop the `Tensor.cpu`", "batch[0]", foreseeable=True)
def input_sent_to_the_host(mend):
    return feeding(Net(lambda m, x: m.head(x if mend else x.cpu()), head=mlp()), table()[0])


@fault("target-device", "torch.as_tensor(data, device=x.device)", "LongTensor", "cpu", foreseeable=True)
def target_rebuilt_on_the_host(mend):
    def loss(out, y):
        rebuilt = torch.as_tensor(y.tolist(), device=out.device) if mend else torch.LongTensor(y.tolist())
        return F.cross_entropy(out, rebuilt)

    return classifying(loss)


@fault("target-device", "target.to(prediction.device)", "the prediction", needs_device=True)
def prediction_sent_to_the_host(mend):
    return classifying(lambda out, y: F.cross_entropy(out.cpu(), y.to("cpu") if mend else y))


@fault("tensor-device", "assign the module to an attribute", "criterion.weight", foreseeable=True)
def class_weights_in_a_stray_criterion(mend):
    criterion = nn.CrossEntropyLoss(weight=torch.ones(CLASSES))
    return classifying(criterion if mend else lambda out, y: criterion(out, y))


@fault("tensor-device", "move it where it is used", "balance", foreseeable=True)
def class_weights_in_a_closure(mend):
    balance = torch.ones(CLASSES)
    return classifying(lambda out, y: F.cross_entropy(out, y, weight=balance.to(out.device) if mend else balance))


@fault("tensor-device", "pass `device=x.device`", "gru", "torch.zeros", foreseeable=True)
def hidden_state_on_the_host(mend):
    model = recurrent(state=lambda x: torch.zeros(1, len(x), 8, device=x.device if mend else None))
    return feeding(model, torch.randn(ROWS, 3, FEATURES))


@fault(
    "tensor-device", 'self.register_buffer("frame_codes"', "`self.frame_codes`", "self.frame_codes =", foreseeable=True
)
def constant_in_a_plain_attribute(mend):
    class Frames(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = mlp()
            if mend:
                self.register_buffer("frame_codes", torch.ones(FEATURES))
            else:
                self.frame_codes = torch.ones(FEATURES)

        def forward(self, x):
            return self.head(x + 2 * self.frame_codes)

    return feeding(Frames(), table()[0])


@fault("tensor-device", "move it where it is used", 'self.stats["mean"]', foreseeable=True)
def constant_in_a_dict(mend):
    def forward(m, x):
        return m.head(x - (m.stats["mean"].to(x.device) if mend else m.stats["mean"]))

    return feeding(Net(forward, head=mlp(), stats={"mean": torch.zeros(FEATURES)}), table()[0])


@fault("tensor-device", ("nn.ModuleDict", "assign the module"), '["accuracy"]', foreseeable=True)
def metric_in_a_plain_dict(mend):
    metrics = {"accuracy": MulticlassAccuracy(CLASSES)}
    return classifying(
        Scored(nn.ModuleDict(metrics) if mend else metrics, lambda m, out, y: m["accuracy"].update(out, y))
    )


@fault("tensor-device", ".detach().cpu().numpy()", "NumPy", foreseeable=True)
def numpy_of_a_device_tensor(mend):
    def loss(out, y):
        np.bincount(y.detach().cpu().numpy() if mend else y.numpy())
        return F.cross_entropy(out, y)

    return classifying(loss)


@fault("tensor-device", "build the metric once", foreseeable=True)
def metric_built_in_the_step(mend):
    return classifying(
        Scored(
            MulticlassAccuracy(CLASSES), lambda m, out, y: (m if mend else MulticlassAccuracy(CLASSES)).update(out, y)
        )
    )


@fault("tensor-device", ".to(torch.float32)", "FloatTensor", needs_device=True)
def cast_to_a_host_type(mend):
    model = Net(lambda m, x: m.head(x.to(torch.float32) if mend else x.type(torch.FloatTensor)), head=mlp())
    return feeding(model, table()[0])


@fault(
    "tensor-device", ("`.to(x.device)`", "nn.ModuleList", "assign the module"), "criterion.weight", needs_device=True
)
def criterion_built_too_late(mend):
    class Late(nn.Module):
        def forward(self, out, y):
            self.criterion = nn.CrossEntropyLoss(torch.ones(CLASSES))
            return (self.criterion.to(out.device) if mend else self.criterion)(out, y)

    return classifying(Late())


@fault("tensor-device", "lengths.cpu()", "packing", foreseeable=True)
def lengths_on_the_device(mend):
    def lengths(x):
        counted = (x != 0).any(2).sum(1)
        return counted.cpu() if mend else counted

    return feeding(recurrent(lengths=lengths), torch.randn(ROWS, 3, FEATURES))


@healthy
def lengths_brought_to_the_host_in_every_way():
    def forward(m, x):
        counted = (x != 0).any(2).sum(1)
        ways = (counted.cpu(), counted.to("cpu"), counted.tolist(), counted.cpu().numpy(), torch.full((len(x),), 3))
        packed = (pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False) for lengths in ways)
        return m.head(sum(m.gru(sequences)[1][0] for sequences in packed))

    return with_model(forward, torch.randn(ROWS, 3, FEATURES), gru=nn.GRU(FEATURES, FEATURES))


@healthy
def host_scalars_and_indices():
    return with_model(lambda m, x: m.head(x[:, torch.randperm(FEATURES)] * m.scale), scale=torch.tensor(2.0))


@healthy
def moves_of_every_kind():
    def forward(m, x):
        noise = torch.randn(FEATURES).to(x) + torch.ones(FEATURES).type_as(x) + x.new_zeros(FEATURES)
        legacy = torch.autograd.Variable(torch.FloatTensor([1.0]).to(x.device))
        return m.head(torch.from_numpy(x.cpu().numpy()).to(x.device) + noise * legacy)

    return with_model(forward)


@healthy
def a_move_to_the_host_by_name():
    return classifying(lambda out, y: F.cross_entropy(out, y) * float(y.to("cpu").numpy().max()))


@healthy
def a_move_behind_a_test_of_its_device():
    def forward(m, x):
        if m.shift.device != x.device:
            m.shift = m.shift.to(x.device)
        return m.head(x + m.shift)

    return with_model(forward, shift=torch.ones(FEATURES))


@healthy
def a_move_behind_a_test_for_cuda():
    def forward(m, x):
        mask = torch.ones(FEATURES)
        if x.is_cuda:
            mask = mask.cuda()
        return m.head(x * mask)

    return with_model(forward)


def test_an_offloaded_layer(framework, device):
    def make():
        def forward(m, x):
            return m.head(m.stem.cpu()(x.cpu()).to(x.device))

        return with_model(forward, stem=frozen(nn.Linear(FEATURES, FEATURES)))

    assert_unchanged(make, framework, device)


def test_a_batch_that_was_not_moved(device):
    model, (x, _) = mlp().to(device), table()
    assert audited_block(lambda: model(x), model, x).codes == ["input-device"]


def test_a_kernels_name_is_no_placement_fault(device):
    outcome = audited_block(lambda: moved([1.0, 2.0]) & torch.tensor(1))
    assert outcome.error and not [code for code in outcome.codes if code.endswith("-device")]
