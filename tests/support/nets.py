"""skorch nets for the tests that are about skorch alone."""

from pathlib import Path

import pytest
from skorch import NeuralNetClassifier
from torch import nn

from sanity_callbacks import SanityError
from sanity_callbacks.skorch import SanityCallback
from support.runs import mlp


def build(module=None, kind=NeuralNetClassifier, **settings):
    defaults = {"max_epochs": 2, "batch_size": 8, "verbose": 0, "callbacks": [("sanity", SanityCallback())]}
    if kind is NeuralNetClassifier:
        defaults["criterion"] = nn.CrossEntropyLoss
    return kind(module or mlp(), **defaults | settings)


def report_of(net):
    return dict(net.callbacks_)["sanity"].report


def finding_of(net, X, y):
    with pytest.raises(SanityError) as raised:
        net.fit(X, y)
    (finding,) = raised.value.report.findings
    assert Path(__file__).parents[1] in Path(finding.file).parents
    return finding
