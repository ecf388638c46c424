import torch
import torch.nn.functional as F
from support.conformance import TestConformance as TestConformance
from support.conformance import fault
from support.jobs import feeding, ids, pooled, reader, recurrent
from support.runs import CLASSES, FEATURES, ROWS, Job, Net, audited_block, classifying, mlp, table
from torch import nn


@fault("input-dtype", "pass on `output` alone", "got a tuple")
def recurrent_state_passed_on(mend):
    def forward(m, x):
        return m.head(m.gru(x)[0] if mend else m.gru(x))

    return Job(Net(forward, gru=nn.GRU(FEATURES, FEATURES), head=mlp()), *table(), device="cpu")


@fault("input-dtype", "torch.as_tensor(x)", "got a list")
def list_into_a_layer(mend):
    model = Net(lambda m, x: m.head(torch.as_tensor(x.tolist()) if mend else x.tolist()), head=mlp())
    return Job(model, *table(), device="cpu")


@fault("input-dtype", "mask.bool()", "int64")
def integer_mask(mend):
    return classifying(lambda out, y: F.cross_entropy(out.masked_fill(y[:, None].bool() if mend else y[:, None], 0), y))


@fault("input-dtype", ("x.to(torch.float32)", "X.to(torch.float32)"), "float64", "float32", "batch[0]")
def float64_features(mend):
    return feeding(mlp(), table()[0].to(torch.float32 if mend else torch.float64))


@fault("input-dtype", "/ 255", "uint8", "stem")
def uint8_pixels(mend):
    pixels = torch.randint(256, (ROWS, 3, 5, 5), dtype=torch.uint8)
    return feeding(pooled(nn.Conv2d(3, 4, 3), 4), pixels.to(torch.float32) / 255 if mend else pixels)


@fault("input-dtype", ("x.to(torch.int64)", "X.to(torch.int64)"), "words", "float32")
def float_ids(mend):
    return feeding(reader(), ids() if mend else ids().float())


@fault("input-dtype", ("x.to(torch.float32)", "X.to(torch.float32)"), "gru", "float64")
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


def test_packed_weights_do_not_ask_for_uint8_features():
    layer = nn.Linear(4, 4, bias=False)
    layer.weight = nn.Parameter(torch.zeros(8, 1, dtype=torch.uint8), requires_grad=False)
    assert "quantised" in audited_block(lambda: layer(torch.ones(2, 4)), layer).finding.help


def test_a_half_precision_backbone_is_named_by_its_call():
    model = nn.Sequential(nn.Linear(2, 3).half(), nn.Linear(3, 2))
    assert "`F.linear` in `0`" in audited_block(lambda: model(torch.ones(1, 2).half()), model).finding.notes[0]
