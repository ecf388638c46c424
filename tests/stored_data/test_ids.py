"""Ids beyond a table, and sequences beyond a table of positions, wherever they are stored."""

from collections import UserDict
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from skorch import NeuralNetClassifier
from skorch.helper import SliceDict
from support.jobs import VOCABULARY, ids
from support.late import LATE, Cases, Run, Stepping, assert_foreseen, assert_trains_on, batches, holding, with_late
from support.runs import CLASSES, ROWS, Evaluated, Net, callback_for, outcome_of, table, tiny_transformer, trainer
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import ConcatDataset, TensorDataset, default_collate, random_split

BAD, PLACES = 23, 6
LABELS = torch.arange(ROWS) % CLASSES
fault, healthy = Cases(), Cases()


def bad_ids():
    return with_late(ids(), BAD, 2)


def texts(late=(1, BAD)):
    return with_late([[1, 2, 3, 4][: 2 + row % 3] for row in range(ROWS)], list(late))


def padded(sequences):
    return pad_sequence([torch.as_tensor(sequence) for sequence in sequences], batch_first=True)


def pad(rows):
    return padded(text for text, _ in rows), torch.tensor([label for _, label in rows])


def pairs(sequences):
    return list(zip(sequences, LABELS.tolist(), strict=True))


def reading(embed=lambda m, x: m.words(x), **parts):
    def step(m, batch):
        x, y = (batch["input_ids"], batch["label"]) if isinstance(batch, dict) else batch[:2]
        return F.cross_entropy(m.head(embed(m, x).mean(1)), y)

    return Stepping(step, **{"words": nn.Embedding(VOCABULARY, 8), "head": nn.Linear(8, CLASSES)} | parts)


@dataclass
class Example:
    tokens: list
    label: int


def arrow(sequences):
    return pytest.importorskip("datasets").Dataset.from_dict({"input_ids": sequences, "label": LABELS.tolist()})


def pad_records(rows):
    return {"input_ids": padded(row["input_ids"] for row in rows), "label": torch.tensor([r["label"] for r in rows])}


def hdf5():
    h5py = pytest.importorskip("h5py")
    file = h5py.File(f"{len(h5py.h5f.get_obj_ids())}.h5", "w")
    file["tokens"], file["label"] = bad_ids().numpy(), LABELS.numpy()
    return holding(lambda self, row: (self.file["tokens"][row], self.file["label"][row]), file=file)


def framed(tokens):
    frame = pd.DataFrame({"number": range(ROWS), "tokens": tokens, "label": LABELS.numpy()})
    return holding(lambda self, row: (self.frame["tokens"].iloc[row], self.frame["label"].iloc[row]), frame=frame)


def encoded(self, row):
    return {key: torch.tensor(values[row]) for key, values in self.encodings.items()} | {"label": self.labels[row]}


STORES = {
    "hdf5": lambda: batches(hdf5()),
    "tokenizer's output": lambda: batches(
        holding(encoded, encodings=UserDict(input_ids=bad_ids().tolist(), mask=[[1] * 5] * ROWS), labels=LABELS)
    ),
    "two lists": lambda: batches(
        holding(lambda self, row: (self.texts[row], self.labels[row]), texts=texts(), labels=LABELS), collate_fn=pad
    ),
    "list of tensors": lambda: batches(pairs(map(torch.tensor, texts())), collate_fn=pad),
    "list of dicts": lambda: batches([{"input_ids": x, "label": y} for x, y in pairs(texts())], collate_fn=pad_records),
    "label first": lambda: batches(
        [pair[::-1] for pair in pairs(texts())], collate_fn=lambda rows: pad([row[::-1] for row in rows])
    ),
    "dataclasses": lambda: batches(
        [Example(*pair) for pair in pairs(texts())], collate_fn=lambda rows: pad([(r.tokens, r.label) for r in rows])
    ),
    "pair of arrays": lambda: batches(
        holding(lambda self, row: [part[row] for part in self.parts], parts=(bad_ids(), LABELS))
    ),
    "lists in a frame": lambda: batches(framed(texts()), collate_fn=pad),
    "ragged arrow": lambda: batches(arrow(texts()), collate_fn=pad_records),
    "shuffled arrow": lambda: batches(arrow(texts()).shuffle(seed=0).with_format("torch"), collate_fn=pad_records),
    "int16 array": lambda: batches(
        holding(lambda self, row: (self.x[row].astype(int), self.y[row]), x=bad_ids().short().numpy(), y=LABELS)
    ),
    "one row a batch": lambda: batches(pairs(map(torch.tensor, texts([1, 2, 3, 4, BAD]))), batch_size=1),
    "concatenation": lambda: batches(ConcatDataset([TensorDataset(ids(), LABELS), TensorDataset(bad_ids(), LABELS)])),
    "random split": lambda: batches(random_split(TensorDataset(bad_ids(), LABELS), [46, 2])[0]),
    "workers": lambda: batches(pairs(texts()), collate_fn=pad, num_workers=1, multiprocessing_context="fork"),
}


@pytest.mark.parametrize("store", STORES)
def test_where_ids_are_kept(store):
    assert_foreseen(lambda: Run(reading(), STORES[store]()), "index-range", "id 23", "`words`", "first row ", "1 of ")


@fault("id 23", "bag")
def bags_laid_end_to_end():
    def collate(rows):
        lengths = torch.tensor([len(text) for text, _ in rows])
        return torch.cat([torch.tensor(text) for text, _ in rows]), lengths.cumsum(0) - lengths, pad(rows)[1]

    def step(m, batch):
        return F.cross_entropy(m.bag(batch[0], batch[1]), batch[2])

    return Run(Stepping(step, bag=nn.EmbeddingBag(VOCABULARY, CLASSES)), batches(pairs(texts()), collate_fn=collate))


@fault("id 23", "table")
def a_parameter_indexed_with_brackets():
    return Run(reading(lambda m, x: m.table[x], table=nn.Parameter(torch.randn(20, 8))), batches(bad_ids(), LABELS))


@fault("id 23")
def time_first():
    return Run(reading(lambda m, x: m.words(x.t()).transpose(0, 1)), batches(bad_ids(), LABELS))


def by_column(pick):
    def embed(m, x):
        return torch.stack([layer(column) for layer, column in zip(m.tables, pick(x), strict=True)], 1)

    x = torch.randint(3, (ROWS, 3))
    x[:, 0] += 20
    task = reading(embed, tables=nn.ModuleList(nn.Embedding(size, 8) for size in (30, 3, 3)))
    return Run(task, batches(with_late(x, 7, 2), LABELS))


@fault("id 7", "tables.2")
def a_table_for_each_column():
    return by_column(lambda x: [x[:, at] for at in range(x.shape[1])])


@fault("id 7", "tables.2")
def unbound_columns():
    return by_column(lambda x: x.unbind(1))


@fault("id 7", "tables.2")
def columns_of_a_slice():
    return by_column(lambda x: [x[:, 0], x[:, 1:].long()[:, 0], x[..., -1]])


@fault("id -1", '"shop"')
def a_missing_category():
    frame = pd.DataFrame({"shop": pd.Categorical(with_late(["a", "b"] * 24, None)).codes, "label": LABELS.numpy()})
    dataset = holding(lambda self, row: (torch.tensor([int(self.frame.shop[row])]), self.frame.label[row]), frame=frame)
    return Run(reading(), batches(dataset))


@fault("id 23", '"tokens"')
def a_nullable_column():
    dataset = framed(pd.array(bad_ids()[:, 2].numpy(), dtype="Int64"))
    return Run(reading(lambda m, x: m.words(x)[:, None]), batches(dataset))


@fault("contains id 23,", "1 of 48", f"row {LATE}")
def one_code_is_mended_and_another_is_not():
    x = bad_ids()
    x[::3, 0] = -1
    return Run(reading(), batches(holding(lambda self, row: (self.x[row].clamp(min=0), self.y[row]), x=x, y=LABELS)))


@fault("id 23", "entry 185 of `Held.stream`")
def chunks_of_one_stream():
    stream = torch.cat([bad_ids().flatten(), torch.zeros(1).long()])
    dataset = holding(lambda self, row: (self.stream[row * 5 :][:5], self.stream[row * 5 + 1 :][:5]), stream=stream)

    def step(m, batch):
        return F.cross_entropy(m.head(m.words(batch[0])).flatten(0, 1), batch[1].flatten())

    return Run(Stepping(step, words=nn.Embedding(VOCABULARY, 8), head=nn.Linear(8, VOCABULARY)), batches(dataset))


def on_bad_ids(embed, **parts):
    return Run(reading(embed, **parts), batches(bad_ids(), LABELS))


@healthy("as it was loaded")
def hashed_in_the_step():
    return on_bad_ids(lambda m, x: m.words(x % VOCABULARY))


@healthy("the step may rewrite")
def clamped_only_when_it_must():
    return on_bad_ids(lambda m, x: m.words(x.clamp(max=19) if x.max() >= VOCABULARY else x))


@healthy()
def clamped_in_place_through_numpy():
    def embed(m, x):
        np.clip(x.numpy(), 0, 19, out=x.numpy())
        return m.words(x)

    return on_bad_ids(embed)


@healthy()
def clamped_through_a_view():
    def embed(m, x):
        x.view(-1).clamp_(max=19)
        return m.words(x)

    return on_bad_ids(embed)


@healthy()
def sliced_off():
    return on_bad_ids(lambda m, x: m.words(x[:, :2]))


@healthy()
def negative_ids_wrap_in_brackets():
    return Run(reading(lambda m, x: m.words.weight[x]), batches(with_late(ids(), -1, 0), LABELS))


@healthy("by a number from the batch")
def padding_cut_off_by_each_rows_length():
    def step(m, batch):
        x, y, length = batch
        return F.cross_entropy(m.head(m.words(x[:, : int(length)]).mean(1)), y)

    task = reading()
    task.step = step
    return Run(task, batches(with_late(ids(), -1, 3), LABELS, with_late(torch.full((ROWS,), 4), 3), batch_size=1))


@healthy("the loading code may change it")
def dropped_by_the_collate_function():
    def collate(rows):
        return default_collate([row for row in rows if row[0].max() < VOCABULARY])

    return Run(reading(), batches(bad_ids(), LABELS, collate_fn=collate))


@healthy()
def another_column_has_large_numbers():
    frame = pd.DataFrame({"customer": range(1000, 1000 + ROWS), "shop": LABELS.numpy(), "label": LABELS.numpy()})
    dataset = holding(lambda self, row: (self.frame.iloc[row].to_numpy()[1:2].copy(), row % CLASSES), frame=frame)
    return Run(reading(), batches(dataset))


@healthy("could not be read as numbers")
def a_missing_text_is_filled_in():
    stored = with_late(texts(), None)
    dataset = holding(lambda self, row: (self.texts[row] or [0], self.labels[row]), texts=stored, labels=LABELS)
    return Run(reading(), batches(dataset, collate_fn=pad))


def on_a_long_text(embed, dataset=pairs, collate=pad, **parts):
    task = reading(embed, **{"places": nn.Embedding(PLACES, 8)} | parts)
    return Run(task, batches(dataset(texts([1] * 9)), collate_fn=collate))


def with_places(m, x):
    return m.words(x) + m.places(torch.arange(x.shape[1]))


class Waves(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.register_buffer("table", torch.randn(*shape))

    def forward(self, x):
        return x + self.table[: x.size(0)]


@fault("length 9", "6 positions", f'row {LATE} of `Dataset["input_ids"]`')
def a_long_text_in_arrow():
    return on_a_long_text(with_places, arrow, pad_records)


@fault("length 9", "waves.table")
def a_sliced_buffer():
    return on_a_long_text(lambda m, x: m.words(x) * 2.8 + m.waves.table[:, : x.size(1)], waves=Waves(1, PLACES, 8))


@fault("length 9", "waves.table")
def a_sliced_buffer_with_time_first():
    return on_a_long_text(lambda m, x: m.waves(m.words(x.t())).transpose(0, 1), waves=Waves(PLACES, 1, 8))


@fault("length 9", "places")
def positions_expanded_over_the_rows():
    def embed(m, x):
        rows, length = x.shape
        assert length <= 100
        return m.places(torch.arange(0, length).unsqueeze(0).expand(rows, length)) + m.words(x)

    return on_a_long_text(embed)


@fault("length 9", "places")
def positions_repeated_over_the_rows():
    return on_a_long_text(lambda m, x: m.words(x) + m.places(torch.arange(x.size(1)).repeat(len(x), 1)))


@fault("length 9", "5 positions")
def positions_that_count_from_one():
    return on_a_long_text(lambda m, x: m.words(x) + m.places(torch.arange(1, x.shape[1] + 1)))


@fault("length 9", "places")
def a_long_recording():
    clips = [torch.randn(len(text), 3) for text in texts([1] * 9)]
    task = reading(with_places, words=nn.Linear(3, 8), places=nn.Embedding(PLACES, 8))
    return Run(task, batches(pairs(clips), collate_fn=pad))


@healthy()
def always_cut_in_the_step():
    return on_a_long_text(lambda m, x: with_places(m, x[:, :PLACES]))


@healthy()
def only_the_end_is_kept():
    return on_a_long_text(lambda m, x: with_places(m, x[:, -PLACES:]))


@healthy("the loading code may change it")
def cut_only_when_it_must():
    return on_a_long_text(lambda m, x: with_places(m, x if x.shape[1] <= PLACES else x[:, :PLACES]))


@healthy()
def cut_to_the_lesser_length():
    return on_a_long_text(lambda m, x: with_places(m, x[:, : min(x.size(1), PLACES)]))


@healthy()
def cut_into_pieces():
    return on_a_long_text(lambda m, x: torch.cat([with_places(m, piece) for piece in x.split(PLACES, dim=1)], 1))


@healthy()
def positions_are_clamped():
    return on_a_long_text(lambda m, x: m.words(x) + m.places(torch.arange(x.shape[1]).clamp(max=PLACES - 1)))


@healthy()
def positions_wrap_around():
    return on_a_long_text(lambda m, x: m.words(x) + m.places(torch.arange(x.shape[1]) % PLACES))


@healthy("the loading code may change it")
def the_table_grows():
    def make_room(waves, x):
        if waves.table.shape[0] < x.shape[1]:
            waves.table = torch.ones(x.shape[1], 8)

    def embed(m, x):
        make_room(m.waves, x)
        return m.words(x) + m.waves.table[: x.shape[1]]

    return on_a_long_text(embed, waves=Waves(PLACES, 8))


@healthy()
def the_table_is_made_for_each_batch():
    return on_a_long_text(lambda m, x: m.words(x) + torch.ones(x.shape[1] + 2, 8)[: x.shape[1]])


@healthy()
def a_prompt_as_long_as_the_first_batch():
    def embed(m, x):
        return torch.cat([m.places(torch.arange(4)).expand(len(x), -1, -1), m.words(x)], 1)

    return on_a_long_text(embed)


@healthy()
def a_long_batch_is_left_out():
    def step(m, batch):
        return (
            None if len(batch[0][0]) > PLACES else F.cross_entropy(m.head(with_places(m, batch[0]).mean(1)), batch[1])
        )

    run = on_a_long_text(None)
    run.task.step = step
    return run


@pytest.mark.parametrize("case", fault)
def test_a_fault_is_foreseen(case):
    make, *mentions = fault[case]
    assert_foreseen(make, "index-range", *mentions)


@pytest.mark.parametrize("case", healthy)
def test_a_look_alike_trains_on(case):
    assert_trains_on(*healthy[case])


@pytest.mark.parametrize("kind", ["Bert", "DistilBert", "GPT2"])
@pytest.mark.parametrize(("late", "mention"), [([3, 57], "id 57"), ([3] * 15, "length 15")])
def test_a_librarys_tables(kind, late, mention):
    def collate(rows):
        batch = pad_records(rows)
        return {"input_ids": batch["input_ids"], "attention_mask": batch["input_ids"] > 0, "labels": batch["label"]}

    def make():
        sizes = {"max_position_embeddings": 12, "num_labels": CLASSES, "pad_token_id": 0}
        model = tiny_transformer(f"{kind}ForSequenceClassification", **sizes)
        task = Stepping(lambda m, batch: m.model(**batch).loss, model=model)
        return Run(task, batches(arrow(texts(late)), collate_fn=collate))

    assert_foreseen(make, "index-range", mention, f"row {LATE}")


@pytest.mark.parametrize("form", [dict, SliceDict, pd.DataFrame])
def test_skorchs_named_inputs(form):
    class Shops(nn.Module):
        def __init__(self):
            super().__init__()
            self.shops = nn.Embedding(VOCABULARY, CLASSES)

        def forward(self, shop, price):
            return self.shops(shop.flatten()) * price.view(-1, 1)

    columns = {"shop": bad_ids()[:, 2].numpy(), "price": np.full(ROWS, 99, dtype=np.float32)}
    callback = callback_for("skorch")
    net = NeuralNetClassifier(Shops, criterion=nn.CrossEntropyLoss, batch_size=8, callbacks=[callback])
    outcome = outcome_of(
        callback, lambda: net.fit(SliceDict(**columns) if form is SliceDict else form(columns), LABELS)
    )
    assert f'first row {LATE} of `X["shop"]`' in str(outcome.error)


def test_a_model_that_mends_ids_only_in_evaluation():
    class Lenient(nn.EmbeddingBag):
        def forward(self, x):
            return super().forward(x if self.training else x.clamp(max=VOCABULARY - 1))

    callback = callback_for("skorch")
    net = NeuralNetClassifier(Lenient(VOCABULARY, CLASSES), criterion=nn.CrossEntropyLoss, callbacks=[callback])
    net.set_params(train_split=lambda rows, y: [torch.utils.data.Subset(rows, part) for part in (range(30), [LATE])])
    outcome = outcome_of(callback, lambda: net.set_params(max_epochs=1, verbose=0).fit(bad_ids(), table()[1]))
    assert "differently in evaluation" in outcome.told_first and (outcome.codes, outcome.report.remarks) == ([], [])


@pytest.mark.parametrize(("stage", "split"), [("validate", "validation"), ("test", "test"), ("predict", "prediction")])
def test_the_loader_of_an_evaluation(stage, split):
    callback = callback_for("lightning")
    task = Evaluated(Net(lambda m, x: m.words(x).mean(1), words=nn.Embedding(VOCABULARY, CLASSES)))
    outcome = outcome_of(callback, lambda: getattr(trainer(callback), stage)(task, batches(bad_ids(), LABELS)))
    assert outcome.warned[0].startswith(f"warning[index-range]: the {split} data contains id 23")
    assert (outcome.finding.severity, outcome.finding.batch) == ("error", LATE // 8)
