"""A catalogue of mistakes. Each takes `mend`, and then applies the very advice that its finding gives."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import ACCELERATOR, CLASSES, FEATURES, ROWS, Job, Net, classifying, mlp, table
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torchmetrics.classification import BinaryAccuracy, MulticlassAccuracy, MulticlassAUROC, MultilabelAccuracy

FAULTS = []
VOCABULARY = 20


@dataclass
class Fault:
    make: Callable
    code: str
    advice: tuple  # the help has one of these
    mentions: tuple
    severity: str
    needs_device: bool
    foreseeable: bool


def fault(code, advice, *mentions, severity="error", needs_device=False, foreseeable=False):
    def add(make):
        choices = (advice,) if isinstance(advice, str) else advice
        FAULTS.append(Fault(make, code, choices, mentions, severity, needs_device or foreseeable, foreseeable))
        return make

    return add


def feeding(model, x):
    return Job(model, x, table()[1])


def ids(length=5):
    return torch.randint(VOCABULARY, (ROWS, length))


def reader(rows=VOCABULARY):
    return Net(lambda m, x: m.head(m.words(x).mean(1)), words=nn.Embedding(rows, 8), head=mlp(inputs=8))


def tagger():
    return nn.Sequential(nn.Embedding(VOCABULARY, 8), nn.Linear(8, CLASSES))


def pooled(layer, width):
    return Net(lambda m, x: m.head(m.stem(x).flatten(2).mean(2)), stem=layer, head=mlp(inputs=width))


def recurrent(state=lambda x: None, lengths=None):
    def forward(m, x):
        given = pack_padded_sequence(x, lengths(x), batch_first=True) if lengths else x
        return m.head(m.gru(given, state(x))[1][0])

    return Net(forward, gru=nn.GRU(FEATURES, 8, batch_first=True), head=mlp(inputs=8))


class Scored(nn.Module):
    def __init__(self, metric, score=lambda metric, out, y: metric(out, y), loss=F.cross_entropy):
        super().__init__()
        self.metric, self.score, self.loss = metric, score, loss

    def forward(self, out, y):
        self.score(self.metric, out, y)
        return self.loss(out, y)


# Placement.


@fault("model-device", ("Trainer(accelerator=", "pass `device="), "words", "cpu", needs_device=True)
def input_moved_and_model_not(mend):
    model = Net(lambda m, x: m.inner(x.to(ACCELERATOR)), inner=reader())
    return Job(model, ids(), table()[1], device=None if mend else "cpu")


@fault("model-device", "move its input to it", "stem", needs_device=True)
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


@fault("tensor-device", "nn.ModuleDict", 'self.metric["accuracy"]', foreseeable=True)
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


@fault("unregistered-module", "nn.ModuleList", "self.stages[0]", foreseeable=True)
def layers_in_a_list_on_a_device(mend):
    stages = [nn.Linear(FEATURES, FEATURES)]
    model = Net(lambda m, x: m.head(m.stages[0](x)), head=mlp(), stages=nn.ModuleList(stages) if mend else stages)
    return feeding(model, table()[0])


@fault("unregistered-module", "requires_grad_(False)", "self.stages[0]", severity="warning")
def trainable_layer_in_a_list(mend):
    stages = [nn.Linear(FEATURES, FEATURES).requires_grad_(not mend)]
    return Job(Net(lambda m, x: m.head(m.stages[0](x)), head=mlp(), stages=stages), *table(), device="cpu")


@fault("unregistered-module", "nn.ParameterList", "self.gains[0]", severity="warning")
def parameter_in_a_list(mend):
    gains = [nn.Parameter(torch.ones(FEATURES))]
    model = Net(lambda m, x: m.head(x * m.gains[0]), head=mlp(), gains=nn.ParameterList(gains) if mend else gains)
    return Job(model, *table(), device="cpu")


@fault("unregistered-module", "nn.Parameter(data.to(...))", "self.gain", "copy", severity="warning")
def parameter_cast_after_it_was_made(mend):
    data = torch.ones(FEATURES, dtype=torch.float64)
    gain = nn.Parameter(data.to(torch.float32)) if mend else nn.Parameter(data).to(torch.float32)
    return Job(Net(lambda m, x: m.head(x * m.gain), head=mlp(), gain=gain), *table(), device="cpu")


@fault("unregistered-module", "nn.Parameter(data.to(...))", "self.gain", severity="warning", needs_device=True)
def parameter_moved_after_it_was_made(mend):
    data = torch.ones(FEATURES)
    gain = nn.Parameter(data.to(ACCELERATOR)) if mend else nn.Parameter(data).to(ACCELERATOR)
    return feeding(Net(lambda m, x: m.head(x * m.gain), head=mlp(), gain=gain), table()[0])


@fault("unregistered-module", "build the layer once", "Linear", severity="warning")
def layer_built_in_forward(mend):
    def forward(m, x):
        return m.head((m.built if mend else nn.Linear(FEATURES, FEATURES))(x))

    return Job(Net(forward, head=mlp(), built=nn.Linear(FEATURES, FEATURES)), *table(), device="cpu")


@fault("unregistered-module", "build the layer once", "Linear", severity="warning")
def layer_built_in_forward_and_moved(mend):
    def forward(m, x):
        return m.head((m.built if mend else nn.Linear(FEATURES, FEATURES).to(x.device))(x))

    return feeding(Net(forward, head=mlp(), built=nn.Linear(FEATURES, FEATURES)), table()[0])


@fault("unregistered-module", "build the layer once", "built in the step", needs_device=True)
def layer_built_in_forward_on_a_device(mend):
    job = layer_built_in_forward(mend)
    job.device = None
    return job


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


@fault("tensor-device", "or move it with `.to(x.device)`", "criterion.weight", needs_device=True)
def criterion_built_too_late(mend):
    class Late(nn.Module):
        def forward(self, out, y):
            self.criterion = nn.CrossEntropyLoss(torch.ones(CLASSES))
            return (self.criterion.to(out.device) if mend else self.criterion)(out, y)

    return classifying(Late())


# Inputs.


@fault("input-dtype", "pass on `output` alone", "got a tuple")
def recurrent_state_passed_on(mend):
    def forward(m, x):
        return m.head(m.gru(x)[0] if mend else m.gru(x))

    return Job(Net(forward, gru=nn.GRU(FEATURES, FEATURES), head=mlp()), *table(), device="cpu")


@fault("tensor-device", "lengths.cpu()", "packing", foreseeable=True)
def lengths_on_the_device(mend):
    def lengths(x):
        counted = (x != 0).any(2).sum(1)
        return counted.cpu() if mend else counted

    return feeding(recurrent(lengths=lengths), torch.randn(ROWS, 3, FEATURES))


@fault("prediction-dtype", ("output[key]", "get_loss"), "dict")
def scores_in_a_dict(mend):
    model = Net(lambda m, x: {"scores": m.head(x)}, head=mlp())
    return Job(model, *table(), lambda out, y: F.cross_entropy(out["scores"] if mend else out, y))


@fault("prediction-dtype", ("output.logits", "get_loss"), "SimpleNamespace")
def scores_in_an_output_object(mend):
    model = Net(lambda m, x: SimpleNamespace(logits=m.head(x)), head=mlp())
    return Job(model, *table(), lambda out, y: F.cross_entropy(out.logits if mend else out, y))


@fault("input-dtype", "torch.as_tensor(x)", "got a list")
def list_into_a_layer(mend):
    model = Net(lambda m, x: m.head(torch.as_tensor(x.tolist()) if mend else x.tolist()), head=mlp())
    return Job(model, *table(), device="cpu")


@fault("input-dtype", "mask.bool()", "int64")
def integer_mask(mend):
    return classifying(lambda out, y: F.cross_entropy(out.masked_fill(y[:, None].bool() if mend else y[:, None], 0), y))


@fault("input-shape", "drop_last=True")
def batch_norm_of_one_row(mend):
    return Job(nn.Sequential(nn.BatchNorm1d(FEATURES), mlp()), *table(), loading={"batch_size": 2 if mend else 1})


@fault("input-shape", "hidden state", "gru")
def hidden_state_with_the_batch_first(mend):
    model = recurrent(state=lambda x: x.new_zeros((1, len(x), 8) if mend else (len(x), 1, 8)))
    return feeding(model, torch.randn(ROWS, 3, FEATURES))


@fault("input-dtype", ("x.to(torch.float32)", "X.astype(np.float32)"), "float64", "float32", "batch[0]")
def float64_features(mend):
    return feeding(mlp(), table()[0].to(torch.float32 if mend else torch.float64))


@fault("input-dtype", "/ 255", "uint8", "stem")
def uint8_pixels(mend):
    pixels = torch.randint(256, (ROWS, 3, 5, 5), dtype=torch.uint8)
    return feeding(pooled(nn.Conv2d(3, 4, 3), 4), pixels.to(torch.float32) / 255 if mend else pixels)


@fault("input-dtype", ("x.to(torch.int64)", "X.astype(np.int64)"), "words", "float32")
def float_ids(mend):
    return feeding(reader(), ids() if mend else ids().float())


@fault("input-dtype", ("x.to(torch.float32)", "X.astype(np.float32)"), "gru", "float64")
def float64_sequences(mend):
    return feeding(recurrent(), torch.randn(ROWS, 3, FEATURES, dtype=torch.float32 if mend else torch.float64))


@fault("input-dtype", "cast it where it is made", "self.shift", "float64")
def float64_constant_promotes_the_input(mend):
    model = Net(lambda m, x: m.head(x - m.shift), head=mlp())
    model.shift = torch.zeros(FEATURES, dtype=torch.float32 if mend else torch.float64)
    return Job(model, *table(), device="cpu")


@fault("input-dtype", "dtype=torch.float32", "weight", "float64")
def float64_class_weights(mend):
    return classifying(nn.CrossEntropyLoss(torch.ones(CLASSES, dtype=torch.float32 if mend else torch.float64)))


@fault("input-shape", "in_features = 9", "takes 6 features, but got 9")
def more_features_than_the_layer(mend):
    return feeding(mlp(inputs=9 if mend else FEATURES), torch.randn(ROWS, 9))


@fault("input-shape", "x.movedim(-1, 1)", "stem", "3 channels")
def channels_last(mend):
    pixels = torch.rand(ROWS, 5, 5, 3)
    return feeding(pooled(nn.Conv2d(3, 4, 3), 4), pixels.movedim(-1, 1) if mend else pixels)


@fault("input-shape", "x.unsqueeze(1)", "stem")
def no_channel_dimension(mend):
    pixels = torch.rand(ROWS, 5, 5)
    return feeding(pooled(nn.Conv2d(1, 4, 3), 4), pixels.unsqueeze(1) if mend else pixels)


@fault("input-shape", "x.flatten(1)", "(8, 2, 3)")
def rows_not_flattened(mend):
    x = torch.rand(ROWS, 2, 3)
    return feeding(mlp(), x.flatten(1) if mend else x)


@fault("input-shape", "x.movedim(1, -1)", "gru")
def features_before_time(mend):
    x = torch.rand(ROWS, FEATURES, 3)
    return feeding(recurrent(), x.movedim(1, -1) if mend else x)


@fault("input-shape", "x.unsqueeze(-1)", "(8,)")
def one_feature_without_a_dimension(mend):
    x = torch.rand(ROWS)
    return feeding(mlp(inputs=1), x.unsqueeze(-1) if mend else x)


@fault("input-shape", "3 channels in dimension 1", "takes 4 dimensions, but got 3")
def batch_norm_of_another_rank(mend):
    x = torch.rand(ROWS, 3, 4)
    return feeding(pooled(nn.BatchNorm2d(3), 3), x.view(ROWS, 3, 2, 2) if mend else x)


@fault("input-shape", "normalized_shape = 6", "LayerNorm")
def layer_norm_of_another_width(mend):
    return feeding(nn.Sequential(nn.LayerNorm(FEATURES if mend else 5), mlp()), table()[0])


@fault("input-shape", "embed_dim = 6", "attention")
def attention_of_another_width(mend):
    attention = nn.MultiheadAttention(FEATURES if mend else 8, 2, batch_first=True)
    model = Net(lambda m, x: m.head(m.attention(x, x, x)[0].mean(1)), attention=attention, head=mlp())
    return Job(model, torch.rand(ROWS, 3, FEATURES), table()[1], device="cpu")


@fault("input-shape", "size the layer", "Kernel size")
def picture_smaller_than_the_kernel(mend):
    return Job(pooled(nn.Conv2d(3, 4, 2 if mend else 5), 4), torch.rand(ROWS, 3, 2, 2), table()[1], device="cpu")


@fault("input-shape", "size the layer", "positions", "(1, 4, 6)")
def learned_positions_of_another_length(mend):
    positions = nn.Parameter(torch.zeros(1, 3 if mend else 4, FEATURES))
    model = Net(lambda m, x: m.head((x + m.positions).mean(1)), head=mlp(), positions=positions)
    return feeding(model, torch.rand(ROWS, 3, FEATURES))


# The loss's arguments.


@fault("target-dtype", ("y.long()", "y.astype(np.int64)"), "float32", "int64", "batch[1]")
def float_labels(mend):
    return classifying(nn.CrossEntropyLoss(), relabel=lambda y: y if mend else y.float())


@fault("target-dtype", ("y.long()", "y.astype(np.int64)"), "int32")
def int32_labels_by_keyword(mend):
    return classifying(
        lambda out, y: F.nll_loss(target=y, input=out.log_softmax(1)), relabel=lambda y: y if mend else y.int()
    )


@fault("target-dtype", ("y.long()", "y.astype(np.int64)"), "gather")
def float_labels_in_a_gather(mend):
    return classifying(
        lambda out, y: -out.log_softmax(1).gather(1, y[:, None]).mean(), relabel=lambda y: y if mend else y.float()
    )


@fault("target-dtype", "replace that cast with `.long()`", "Tensor.float")
def labels_cast_in_the_step(mend):
    return classifying(lambda out, y: F.cross_entropy(out, y.long() if mend else y.float()))


@fault("target-dtype", ("y.float()", "y.astype(np.float32)"), "int64")
def integer_binary_targets(mend):
    return classifying(
        nn.BCEWithLogitsLoss(), relabel=lambda y: F.one_hot(y).to(torch.float32 if mend else torch.int64)
    )


@fault("target-dtype", "regression loss", "float32")
def measurements_as_labels(mend):
    loss = (lambda out, y: F.mse_loss(out[:, 0], y)) if mend else F.cross_entropy
    return classifying(loss, relabel=lambda y: y + 0.5)


@fault("target-dtype", "BCEWithLogitsLoss", "multi-hot")
def multi_hot_labels(mend):
    loss = (lambda out, y: F.binary_cross_entropy_with_logits(out, y.float())) if mend else F.cross_entropy
    return classifying(loss, relabel=lambda y: F.one_hot(y) | F.one_hot((y + 1) % CLASSES))


@fault("target-dtype", ("y.float()", "y.astype(np.float32)"), "float64", "backward")
def float64_target_fails_only_in_backward(mend):
    with contextlib.suppress(RuntimeError):
        F.huber_loss(torch.ones(1, requires_grad=True), torch.zeros(1).double()).backward()
        pytest.skip("this torch accepts it")
    return classifying(nn.HuberLoss(), 1, lambda y: y[:, None].to(torch.float32 if mend else torch.float64))


@fault("target-dtype", "torch.as_tensor(y", "list")
def labels_as_a_list(mend):
    return classifying(
        lambda out, y: F.cross_entropy(out, torch.as_tensor(y.tolist(), device=out.device) if mend else y.tolist())
    )


@fault("prediction-dtype", "without the `Tensor.long`", "int64")
def logits_cast_to_long(mend):
    return classifying(lambda out, y: F.cross_entropy(out if mend else out.long(), y))


@fault("prediction-dtype", "without the `Tensor.argmax`", "int64")
def argmax_as_prediction(mend):
    return classifying(lambda out, y: F.cross_entropy(out if mend else out.argmax(1), y))


@fault("prediction-dtype", "the scores alone", "tuple")
def tuple_as_prediction(mend):
    return feeding(Net(lambda m, x: m.head(x) if mend else (m.head(x), x), head=mlp()), table()[0])


@fault("swapped-arguments", "loss(prediction, target)", "batch[1]")
def target_first(mend):
    return classifying(lambda out, y: F.cross_entropy(*((out, y) if mend else (y, out))))


@fault("swapped-arguments", "loss(prediction, target)")
def target_first_in_silence(mend):
    def loss(out, y):
        return F.binary_cross_entropy(*((out.sigmoid(), y) if mend else (y, out.sigmoid())))

    return classifying(loss, relabel=lambda y: F.one_hot(y).float())


@fault("one-hot-target", "y.argmax(1)", "(8, 4)")
def integer_one_hot(mend):
    return classifying(F.cross_entropy, relabel=lambda y: F.one_hot(y).argmax(1) if mend else F.one_hot(y))


@fault("target-shape", "y.squeeze(1)", "(8, 1)", "(8,)")
def labels_in_a_column(mend):
    return classifying(F.cross_entropy, relabel=lambda y: y if mend else y[:, None])


@fault("target-shape", "logits.movedim(-1, 1)", "(8, 5, 4)")
def classes_last(mend):
    return Job(tagger(), ids(), ids() % CLASSES, lambda out, y: F.cross_entropy(out.movedim(-1, 1) if mend else out, y))


@fault("target-shape", "logits.movedim(-1, 1)", severity="warning")
def classes_last_with_as_many_tokens(mend):
    return Job(
        tagger(),
        ids(CLASSES),
        ids(CLASSES) % CLASSES,
        lambda out, y: F.cross_entropy(out.movedim(-1, 1) if mend else out, y),
    )


@fault("target-shape", "y.flatten()")
def only_the_scores_flattened(mend):
    return Job(
        tagger(), ids(), ids() % CLASSES, lambda out, y: F.cross_entropy(out.flatten(0, 1), y.flatten() if mend else y)
    )


@fault("target-shape", "the same rows", "(4,)")
def other_batch_size(mend):
    return classifying(lambda out, y: F.cross_entropy(out[:4] if mend else out, y[:4]))


@fault("target-shape", ("y.view_as(prediction)", "y.reshape(-1, 1)"), "(8, 8)")
def regression_broadcast(mend):
    return classifying(nn.MSELoss(), 1, lambda y: y.float().reshape(-1, 1) if mend else y.float())


@fault("target-shape", "y.view_as(prediction)", "(8, 8)", severity="warning")
def written_out_broadcast(mend):
    return classifying(lambda out, y: (out - (y.view_as(out) if mend else y)).square().mean(), 1, torch.Tensor.float)


@fault("target-shape", "nn.CrossEntropyLoss")
def class_indices_into_bce(mend):
    loss = F.cross_entropy if mend else lambda out, y: F.binary_cross_entropy_with_logits(out, y.float())
    return classifying(loss)


@fault("target-shape", "`squeeze` only with a `dim`")
def lone_row_squeezed(mend):
    return classifying(
        lambda out, y: F.cross_entropy(out[:1].squeeze(1) if mend else out[:1].squeeze(), y[:1]), device="cpu"
    )


@fault("target-shape", "y.unsqueeze(1)")
def gather_without_a_class_dimension(mend):
    return classifying(lambda out, y: -out.log_softmax(1).gather(1, y.unsqueeze(1) if mend else y).mean())


@fault("target-shape", "the same rows", "(8, 4)")
def written_out_loss_of_another_width(mend):
    return classifying(lambda out, y: (out - y).square().mean(), 3 if mend else 4, lambda y: torch.rand(ROWS, 3))


@fault("target-shape", "one sign a row")
def pair_signs_in_a_column(mend):
    return classifying(
        lambda out, y: F.cosine_embedding_loss(out, out + 1, y.flatten() if mend else y),
        relabel=lambda y: y[:, None] % 2 * 2 - 1,
    )


@fault("prediction-dtype", "return the scores from `forward`", "NoneType")
def forward_returns_nothing(mend):
    return feeding(Net(lambda m, x: m.head(x) if mend else None, head=mlp()), table()[0])


def ctc(transcripts, arrange=lambda out: out.log_softmax(-1).transpose(0, 1)):
    def loss(out, y):
        return F.ctc_loss(arrange(out), y, torch.full((len(y),), 5), torch.full((len(y),), 2))

    return Job(tagger(), ids(), transcripts, loss, device="cpu")


@fault("target-shape", "(time, batch, classes)")
def ctc_with_the_batch_first(mend):
    transcripts = torch.tensor([[1, 2]] * ROWS)
    return ctc(transcripts) if mend else ctc(transcripts, lambda out: out.log_softmax(-1))


# Ranges.


@fault("label-range", ("subtract 1", "y - 1"), "class 4", "1 to 4", "2 of 8", "index 3")
def labels_from_one(mend):
    return classifying(F.cross_entropy, relabel=lambda y: y if mend else y + 1)


@fault("label-range", "ignore_index=-1", "class -1")
def padding_not_ignored(mend):
    return classifying(nn.CrossEntropyLoss(ignore_index=-1 if mend else -100), relabel=lambda y: y - 1)


@fault("label-range", "4 outputs", "classes 2, 3")
def head_too_small(mend):
    return classifying(F.cross_entropy, CLASSES if mend else 2)


@fault("label-range", "map them to 0 to 3", "classes 10, 20, 30")
def labels_are_codes(mend):
    return classifying(F.multi_margin_loss, relabel=lambda y: y if mend else y * 10)


@fault("label-range", "divide the mask by 255", "class 255")
def mask_of_0_and_255_as_classes(mend):
    return classifying(F.cross_entropy, 2, lambda y: (y % 2 * 255 // (255 if mend else 1)).byte())


@fault("label-range", "mask those entries out", "F.one_hot")
def padding_into_one_hot(mend):
    def loss(out, y):
        kept = y >= 0 if mend else slice(None)
        return -(F.one_hot(y[kept], CLASSES) * out[kept].log_softmax(1)).mean()

    return classifying(loss, relabel=lambda y: y - 1)


@fault("label-range", ("subtract 1", "y - 1"), "the model scores 4")
def labels_from_one_in_brackets(mend):
    return classifying(
        lambda out, y: -out.log_softmax(1)[torch.arange(len(y)), y].mean(), relabel=lambda y: y if mend else y + 1
    )


@fault("label-range", ("subtract 1", "y - 1"))
def label_lists_from_one(mend):
    return classifying(F.multilabel_margin_loss, relabel=lambda y: (y if mend else y + 1)[:, None].repeat(1, CLASSES))


@fault("label-range", "6 outputs", "class 5")
def ctc_label_beyond_the_alphabet(mend):
    job = ctc(torch.tensor([[1, 5, 99]] * ROWS))  # the 99 is padding, past the given length
    job.model[1] = nn.Linear(8, 6 if mend else CLASSES)
    return job


@fault("label-range", 'reduction="sum"', "every label", severity="warning")
def every_label_ignored(mend):
    def loss(out, y):
        return (
            F.cross_entropy(out, y, reduction="sum") / (y >= 0).sum().clamp(min=1) if mend else F.cross_entropy(out, y)
        )

    return classifying(loss, relabel=lambda y: y * 0 - 100)


@fault("index-range", "make room for at least 23", "words", "id 22")
def token_beyond_the_table(mend):
    x = ids()
    x[:, 0] = 22
    return feeding(reader(23 if mend else VOCABULARY), x)


@fault("index-range", "replace it with a valid id", "id -1", "EmbeddingBag")
def padding_as_an_id(mend):
    x = ids()
    x[:, 0] = 0 if mend else -1
    return Job(nn.Sequential(nn.EmbeddingBag(VOCABULARY, 8), mlp(inputs=8)), x, table()[1], device="cpu")


@fault("index-range", "cut the sequences to 4", "positions")
def sequence_beyond_the_positions(mend):
    def forward(m, x):
        return m.head((x + m.positions(torch.arange(x.shape[1], device=x.device))).mean(1))

    return feeding(
        Net(forward, positions=nn.Embedding(4, FEATURES), head=mlp()), torch.rand(ROWS, 4 if mend else 6, FEATURES)
    )


@fault("index-range", "make room for 6", "codes", "4 positions")
def sequence_beyond_a_sliced_table(mend):
    model = Net(lambda m, x: m.head((x + m.codes[:, : x.shape[1]]).mean(1)), head=mlp())
    model.register_buffer("codes", torch.zeros(1, 6 if mend else 4, FEATURES))
    return feeding(model, torch.rand(ROWS, 6, FEATURES))


def binary(relabel, loss=F.binary_cross_entropy_with_logits):
    return classifying(loss, 1, lambda y: relabel((y[:, None] % 2).float()))


@fault("target-range", "divide them by 255", "0 to 255")
def binary_mask_of_255(mend):
    return binary(lambda y: y if mend else y * 255)


@fault("target-range", "(y + 1) / 2", "-1 to 1")
def signed_binary_targets(mend):
    return binary(lambda y: y if mend else 2 * y - 1, lambda out, y: F.binary_cross_entropy(out.sigmoid(), y))


@fault("target-range", "subtract 1", "1 to 2")
def binary_targets_from_one(mend):
    return binary(lambda y: y if mend else y + 1)


@fault("target-range", "scale the targets into [0, 1]", "0 to 5")
def ratings_as_binary_targets(mend):
    return binary(lambda y: y if mend else y * 5)


@fault("target-range", "normalise each row", "sums span 2 to 2", severity="warning")
def probabilities_that_sum_to_two(mend):
    return classifying(F.cross_entropy, relabel=lambda y: F.one_hot(y) * (1.0 if mend else 2.0))


@fault("target-range", "apply `softmax`")
def logits_as_probabilities(mend):
    return classifying(
        F.cross_entropy, relabel=lambda y: (lambda z: z.softmax(1) if mend else z)(torch.randn(ROWS, CLASSES))
    )


@fault("target-range", "log_target=True")
def stored_log_probabilities(mend):
    def loss(out, y):
        return F.kl_div(out.log_softmax(1), y, reduction="batchmean", log_target=mend)

    return classifying(loss, relabel=lambda y: torch.randn(ROWS, CLASSES).log_softmax(1))


@fault("target-range", "raw counts", severity="warning")
def centred_counts(mend):
    return classifying(nn.PoissonNLLLoss(), 1, lambda y: y[:, None] - (0.0 if mend else 1.5))


@fault("target-range", "2 * y - 1", severity="warning")
def unsigned_margin_targets(mend):
    return binary(lambda y: 2 * y - 1 if mend else y, F.soft_margin_loss)


# Class counts.


@fault("num-classes", "4 outputs", "1000", "`num_classes` is 4")
def head_not_replaced(mend):
    return classifying(F.cross_entropy, CLASSES if mend else 1000, options={"num_classes": CLASSES})


@fault("num-classes", "correct the other count", "class weights are for 3")
def too_few_class_weights(mend):
    return classifying(nn.CrossEntropyLoss(torch.ones(CLASSES if mend else 3)))


@fault("num-classes", "correct the other count", "pos_weight")
def too_few_positive_weights(mend):
    return classifying(
        nn.BCEWithLogitsLoss(pos_weight=torch.ones(CLASSES if mend else 3)), relabel=lambda y: F.one_hot(y).float()
    )


@fault("num-classes", "2 for a binary task", "1 score")
def one_logit_with_indices(mend):
    return classifying(F.cross_entropy, 2 if mend else 1, lambda y: y % 2)


@fault("num-classes", "nn.BCEWithLogitsLoss", "1 score")
def one_logit_in_silence(mend):
    return binary(lambda y: y, F.binary_cross_entropy_with_logits if mend else F.cross_entropy)


# Metrics.


@fault("num-classes", "correct the other count", "MulticlassAccuracy", "is for 3")
def metric_for_fewer_classes(mend):
    return classifying(Scored(MulticlassAccuracy(CLASSES if mend else 3)))


@fault("label-range", "ignore_index=-100` to the metric")
def metric_does_not_ignore_padding(mend):
    metric = MulticlassAccuracy(CLASSES, ignore_index=-100 if mend else None)
    return classifying(Scored(metric), relabel=lambda y: y.where(torch.arange(ROWS) % 8 > 0, -100))


@fault("swapped-arguments", "metric(prediction, target)")
def metric_with_the_target_first(mend):
    return classifying(Scored(MulticlassAccuracy(CLASSES), lambda m, out, y: m(out, y) if mend else m(y, out)))


@fault("target-shape", "the same rows", "BinaryAccuracy")
def binary_metric_for_two_logits(mend):
    return classifying(Scored(BinaryAccuracy(), lambda m, out, y: m(out[:, 1] if mend else out, y)), 2, lambda y: y % 2)


@fault("target-dtype", "for the metric", "MulticlassAUROC")
def metric_with_float_targets(mend):
    return classifying(
        Scored(MulticlassAUROC(CLASSES), lambda m, out, y: m.update(out, y.long() if mend else y.float()))
    )


@fault("target-range", "0 or 1 for each label")
def multilabel_metric_with_counts(mend):
    scored = Scored(
        MultilabelAccuracy(CLASSES), lambda m, out, y: m(out, y.clamp(max=1) if mend else y), lambda out, y: out.mean()
    )
    return classifying(scored, relabel=lambda y: F.one_hot(y) * 2)


@fault("label-range", ("subtract 1", "y - 1"))
def labels_from_one_in_a_distribution(mend):
    def loss(out, y):
        return -torch.distributions.Categorical(logits=out).log_prob(y).mean()

    return classifying(loss, relabel=lambda y: y if mend else y + 1)


# Activations, gradients and NaN.


@fault("wrong-activation", "from before the `Tensor.sigmoid`", severity="warning")
def sigmoid_twice(mend):
    return binary(lambda y: y, lambda out, y: F.binary_cross_entropy((out if mend else out.sigmoid()).sigmoid(), y))


@fault("wrong-activation", "from before the `Tensor.softmax`", severity="warning")
def softmaxes_averaged_into_cross_entropy(mend):
    return classifying(lambda out, y: F.cross_entropy(torch.stack([out if mend else out.softmax(1)] * 2).mean(0), y))


@fault("wrong-activation", "dim=1", "rows of the batch", severity="warning")
def softmax_over_the_batch(mend):
    return classifying(lambda out, y: F.nll_loss(out.log_softmax(1 if mend else 0), y))


@fault("wrong-activation", "use `sigmoid`", "always gives 1", severity="warning")
def softmax_of_one_score(mend):
    return binary(lambda y: y, lambda out, y: F.binary_cross_entropy(out.sigmoid() if mend else out.softmax(1), y))


@fault("non-finite", "zero_infinity=True", "ctc_loss")
def transcript_longer_than_its_input(mend):
    def loss(out, y):
        return F.ctc_loss(out.log_softmax(-1).transpose(0, 1), y, [5] * len(y), [4] * len(y), zero_infinity=mend)

    return Job(tagger(), ids(), torch.ones(ROWS, 4, dtype=torch.int64), loss, device="cpu")


@fault("detached-loss", "raw output", "Variable")
def loss_wrapped_in_a_variable(mend):
    def loss(out, y):
        value = F.cross_entropy(out, y)
        return value if mend else torch.autograd.Variable(value, requires_grad=True)

    return classifying(loss, device="cpu")


@fault("wrong-activation", "from before the `Tensor.softmax`", "probabilities", severity="warning")
def softmax_before_cross_entropy(mend):
    return classifying(lambda out, y: F.cross_entropy(out if mend else out.softmax(1), y))


@fault("wrong-activation", "in place of `Tensor.softmax`", severity="warning")
def softmax_before_nll(mend):
    return classifying(lambda out, y: F.nll_loss(out.log_softmax(1) if mend else out.softmax(1), y))


@fault("wrong-activation", "apply `log_softmax` first", "logits", severity="warning")
def logits_into_nll(mend):
    return classifying(lambda out, y: F.nll_loss(out.log_softmax(1) if mend else out, y))


@fault("wrong-activation", "in place of the `log`")
def log_of_logits(mend):
    return classifying(lambda out, y: F.nll_loss(out.log_softmax(1) if mend else out.log(), y))


@fault("wrong-activation", "make the target with `softmax`", "log-probabilities")
def kl_with_log_softmax_on_both_sides(mend):
    def loss(out, y):
        return F.kl_div(out.log_softmax(1), y.softmax(1) if mend else y.log_softmax(1), reduction="batchmean")

    return classifying(loss, relabel=lambda y: torch.randn(ROWS, CLASSES))


@fault("wrong-activation", "nn.BCEWithLogitsLoss", "logits")
def logits_into_plain_bce(mend):
    return classifying(nn.BCEWithLogitsLoss() if mend else nn.BCELoss(), relabel=lambda y: F.one_hot(y).float())


@fault("wrong-activation", "`sigmoid` or `softmax`", "bernoulli")
def logits_into_bernoulli(mend):
    return classifying(lambda out, y: F.cross_entropy(out * torch.bernoulli(out.sigmoid() if mend else out), y))


@fault("non-finite", "nan_to_num", "the input, `batch[0]`", "(1, 2)")
def nan_in_the_input(mend):
    x, y = table()
    x[1, 2] = torch.nan
    return Job(mlp(), x.nan_to_num() if mend else x, y)


@fault("non-finite", "nan_to_num", "the target, `batch[1]`")
def nan_in_the_target(mend):
    y = torch.randn(ROWS, 1)
    y[3] = torch.nan
    return Job(mlp(1), table()[0], y.nan_to_num() if mend else y, F.mse_loss)


@fault("non-finite", "clamp(min=1e-8)", "Tensor.sqrt", "features")
def nan_from_a_layer(mend):
    features = Net(lambda m, x: (x.clamp(min=1e-8) if mend else x).sqrt() + 1)
    return feeding(Net(lambda m, x: m.head(m.features(x)), features=features, head=mlp()), table()[0])


@fault("non-finite", "initialisation", "the weights", "0.weight")
def nan_in_the_weights(mend):
    job = classifying(F.cross_entropy)
    nn.init.constant_(job.model[0].weight, 0.1 if mend else torch.nan)
    return job


@fault("non-finite", "no label on a masked score", "infinite")
def label_on_a_masked_score(mend):
    def loss(out, y):
        return F.nll_loss(out.log_softmax(1).index_fill(1, y.new_tensor([3]), -torch.inf), y)

    return classifying(loss, relabel=lambda y: y % 3 if mend else y)


@fault("detached-loss", "raw output", "Tensor.argmax")
def argmax_in_the_loss(mend):
    return classifying(lambda out, y: F.l1_loss(out[:, 0] if mend else out.argmax(1).float(), y.float()))


@fault("detached-loss", "raw output", "always zero", "torch.round")
def rounded_prediction(mend):
    return classifying(lambda out, y: F.mse_loss(out[:, 0] if mend else torch.round(out[:, 0]), y.float()))


@fault("detached-loss", "raw output", "always zero", "Tensor.sign")
def sign_of_the_prediction(mend):
    return classifying(lambda out, y: F.soft_margin_loss(out[:, 0] if mend else out[:, 0].sign(), y % 2 * 2.0 - 1))


@fault("detached-loss", "raw output", "Tensor.detach")
def requires_grad_hides_the_cut(mend):
    return classifying(lambda out, y: F.cross_entropy(out if mend else out.detach().requires_grad_(), y))


@fault("detached-loss", "raw output", "rebuilt")
def loss_rebuilt_from_a_number(mend):
    def loss(out, y):
        value = F.cross_entropy(out, y)
        return value if mend else torch.tensor(value.item(), requires_grad=True)

    return classifying(loss)


@fault("detached-loss", "requires_grad_(True)")
def everything_frozen(mend):
    job = classifying(F.cross_entropy)
    job.model.requires_grad_(False)[-1].requires_grad_(mend)
    return job


@fault("detached-loss", "from the model", "does not depend")
def loss_without_the_model(mend):
    return classifying(lambda out, y: F.cross_entropy(out, y) if mend else y.float().mean())
