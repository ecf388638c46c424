from collections import UserDict, namedtuple
from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from support.runs import CLASSES, audited_block, mlp, table

from sanity_callbacks import SanityError, audit


@dataclass
class Record:
    labels: torch.Tensor


class Slotted:
    __slots__ = ("labels",)

    def __init__(self, labels):
        self.labels = labels


@pytest.mark.parametrize(
    ("wrap", "name", "path"),
    [
        (lambda y: (None, y), "batch[1]", "1"),
        (lambda y: (None, y), "batch[1]", "-1"),
        (lambda y: [None, {"mask": y}], 'batch[1]["mask"]', "1.mask"),
        (lambda y: UserDict(labels=y), 'batch["labels"]', "labels"),
        (namedtuple("Pair", "labels"), "batch.labels", "labels"),
        (Record, "batch.labels", "labels"),
        (Slotted, "batch.labels", "labels"),
        (lambda y: SimpleNamespace(labels=y), "batch.labels", "labels"),
        (lambda y: {"a\x1b[2J\nb": y}, 'batch["a\\x1b[2J\\nb"]', "a\x1b[2J\nb"),
    ],
)
def test_batches_of_any_kind(wrap, name, path):
    model, (x, y) = mlp(), table()
    y += 2
    with pytest.raises(SanityError) as at_the_loss, audit(model, wrap(y)):
        F.cross_entropy(model(x), y)
    with pytest.raises(SanityError) as at_the_start, audit(model, wrap(y), target=path, num_classes=CLASSES):
        pytest.fail("the step ran")
    assert f"`{name}` spans" in str(at_the_loss.value)
    assert f"`{name}` spans" in str(at_the_start.value)


class Lazy(Mapping):
    def __getitem__(self, key):
        pytest.fail("it was loaded")

    def __iter__(self):
        return iter(range(9))

    def __len__(self):
        return 9


class LazyDict(dict):
    def items(self):
        pytest.fail("it was loaded")


class Unprintable:
    def __repr__(self):
        raise ValueError


def called_mock():
    spy = Mock()
    spy("called")
    return spy


@pytest.mark.parametrize(
    "make",
    [
        Lazy,
        lambda: LazyDict(a=1),
        lambda: {Unprintable(): torch.ones(1)},
        called_mock,
        lambda: pytest.importorskip("omegaconf").OmegaConf.create({"path": "???"}),
    ],
)
def test_an_odd_attribute_is_not_loaded_and_hides_nothing(make):
    model, (x, y) = mlp(), table()
    model.extra = make()
    assert audited_block(lambda: F.cross_entropy(model(x), y + 1), model, (x, make())).codes == ["label-range"]
