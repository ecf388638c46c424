import pytest
import torch.nn.functional as F
from support.crashing import TestCrashes as TestCrashes
from support.crashing import assert_explained, computed, crash, crashed, ending_of
from support.late import Run, Stepping, serving
from support.runs import (
    BATCH,
    Job,
    audited_block,
    callback_for,
    loader,
    mlp,
    table,
)

from sanity_callbacks import SanityError

X, Y = table(BATCH)
PAIR, RECORD = [X, Y], {"image": X, "label": Y}


@crash("batch-structure", "3", "2", "tuple of 8 str")
def file_names_as_a_third_part(mend):
    return Job(mlp(), computed(lambda row: (X[0], 0, f"{row}.png")[: 2 if mend else 3]))


def unpacking(m, batch):
    x, y = batch
    return F.cross_entropy(m.head(x), y)


def moving(m, batch):
    x, _ = batch
    return m.head(x.float()).sum()


def two_views(m, batch):
    (first, second), _ = batch
    return m.head(first + second).sum()


MISREAD = {
    "one part": (unpacking, [X], ["list of 1", "unpacks 2"]),
    "a bare tensor": (unpacking, X, ["tensor of shape (8, 6)", "use `batch` as it is"]),
    "a dict of three": (unpacking, RECORD | {"id": Y}, ['"image", "label", "id"', 'batch["image"]']),
    "keys into a layer": (unpacking, RECORD, ["gives its keys", 'batch["image"]']),
    "a method of a key": (moving, RECORD, ["gives its keys"]),
    "one view": (two_views, PAIR, ["`batch[0]`", "unpacks 2"]),
    "another key": (lambda m, batch: batch["pixels"], RECORD, ['["pixels"]', '"image", "label"']),
    "a key of a list": (lambda m, batch: batch["image"], PAIR, ['["image"]', "x, y = batch"]),
    "a position of a dict": (lambda m, batch: batch[0], RECORD, ["[0]", "its keys"]),
    "a key of a tensor": (lambda m, batch: batch["image"], X, ["return a dict"]),
    "beyond the end": (lambda m, batch: batch[2], PAIR, ["list of 2", "[2]"]),
    "a method of a list": (lambda m, batch: batch.to("cpu"), PAIR, ["`.to`"]),
    "an attribute of a dict": (lambda m, batch: batch.image, RECORD, ["`.image`", 'batch["image"]']),
    "the whole batch": (lambda m, batch: m.head(batch), PAIR, ["passed on whole"]),
    "keywords from a list": (lambda m, batch: m.head(**batch), PAIR, ["`**` needs a dict"]),
    "an extra keyword": (lambda m, batch: m.head(**batch), {"input": X, "id": Y}, ['"id"', "no such argument"]),
    "names for labels": (lambda m, batch: batch[1].long(), [X, ("cat",) * 8], ["tuple of 8 str", "into numbers"]),
}


@pytest.mark.parametrize(("step", "batch", "mentions"), MISREAD.values(), ids=MISREAD)
@pytest.mark.parametrize("is_late", [False, True])
def test_a_misread_batch(step, batch, mentions, is_late):
    def once_well(m, given):
        return m.head(X).sum() if is_late and not m.global_step else step(m, given)

    run = Run(Stepping(once_well, head=mlp()), serving(batch, batch))
    outcome = ending_of(lambda callbacks: run.fit(*callbacks), callback_for("lightning"))
    assert_explained(outcome, "batch-structure", *mentions)
    assert isinstance(outcome.error, SanityError) is not is_late


def test_a_loop_that_unpacks_too_few():
    def loop(callbacks):
        with callbacks[0]:
            for _, (x, _) in enumerate(loader(X, Y, Y)):
                mlp()(x)

    assert_explained(ending_of(loop, callback_for("loop")), "batch-structure", "list of 3", "unpacks 2")


@pytest.mark.parametrize(
    "mistake", [lambda batch: {"rate": 1}["lr"], lambda batch: batch[0].sise, lambda batch: [1][2]]
)
def test_other_mistakes_are_not_the_batchs(mistake):
    assert audited_block(lambda: mistake(PAIR), batch=PAIR).codes == []


def test_skorch_takes_the_keys_of_a_dict_for_its_pair():
    outcome = crashed(Job(mlp(), computed(lambda row: {"x": X[0], "y": 0})), "skorch")
    assert_explained(outcome, "batch-structure", '"x", "y"', "return `(X, y)`")
