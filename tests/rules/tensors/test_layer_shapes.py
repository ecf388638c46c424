import torch
from support.conformance import TestConformance as TestConformance
from support.conformance import fault
from support.jobs import feeding, pooled, recurrent
from support.runs import FEATURES, ROWS, Job, Net, mlp, table
from torch import nn


@fault("input-shape", "drop_last=True")
def batch_norm_of_one_row(mend):
    return Job(nn.Sequential(nn.BatchNorm1d(FEATURES), mlp()), *table(), loading={"batch_size": 2 if mend else 1})


@fault("input-shape", "hidden state", "gru")
def hidden_state_with_the_batch_first(mend):
    model = recurrent(state=lambda x: x.new_zeros((1, len(x), 8) if mend else (len(x), 1, 8)))
    return feeding(model, torch.randn(ROWS, 3, FEATURES))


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
