"""Small models and jobs that the rules' tests share."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from support.runs import CLASSES, FEATURES, ROWS, Job, Net, classifying, mlp, table

VOCABULARY = 20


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


def ctc(transcripts, arrange=lambda out: out.log_softmax(-1).transpose(0, 1)):
    def loss(out, y):
        return F.ctc_loss(arrange(out), y, torch.full((len(y),), 5), torch.full((len(y),), 2))

    return Job(tagger(), ids(), transcripts, loss, device="cpu")


def binary(relabel, loss=F.binary_cross_entropy_with_logits):
    return classifying(loss, 1, lambda y: relabel((y[:, None] % 2).float()))


def with_model(forward, x=None, **parts):
    return Job(Net(forward, **{"head": mlp()} | parts), table()[0] if x is None else x, table()[1])


def frozen(layer):
    return layer.eval().requires_grad_(False)


def mislabelled(relabel=lambda y: y + 1, loss=F.cross_entropy, model=None):
    x, y = table()
    return Job(model or mlp(), x, relabel(y), loss)
