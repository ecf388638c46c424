import torch
import torch.nn.functional as F
from conformance import TestConformance as TestConformance
from conformance import fault
from jobs import feeding, ids, pooled, reader, recurrent
from support import CLASSES, FEATURES, ROWS, Job, Net, audited_block, classifying, mlp, table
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


@fault("input-shape", "drop_last=True")
def batch_norm_of_one_row(mend):
    return Job(nn.Sequential(nn.BatchNorm1d(FEATURES), mlp()), *table(), loading={"batch_size": 2 if mend else 1})


@fault("input-shape", "hidden state", "gru")
def hidden_state_with_the_batch_first(mend):
    model = recurrent(state=lambda x: x.new_zeros((1, len(x), 8) if mend else (len(x), 1, 8)))
    return feeding(model, torch.randn(ROWS, 3, FEATURES))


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


def test_packed_weights_do_not_ask_for_uint8_features():
    layer = nn.Linear(4, 4, bias=False)
    layer.weight = nn.Parameter(torch.zeros(8, 1, dtype=torch.uint8), requires_grad=False)
    assert "quantised" in audited_block(lambda: layer(torch.ones(2, 4)), layer).finding.help


def test_a_half_precision_backbone_is_named_by_its_call():
    model = nn.Sequential(nn.Linear(2, 3).half(), nn.Linear(3, 2))
    assert "`F.linear` in `0`" in audited_block(lambda: model(torch.ones(1, 2).half()), model).finding.notes[0]
