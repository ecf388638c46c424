import pytest
import torch
import torch.nn.functional as F
from support.runs import loader, tiny_transformer
from support.updating import sgd, update, watched
from torch import nn

ROWS, LENGTH, WORDS = 16, 8, 50


def texts(is_padded_on_the_left=False):
    mask = torch.arange(LENGTH) < (3 + torch.arange(ROWS) % 5)[:, None]
    mask = mask.flip(1) if is_padded_on_the_left else mask
    return torch.randint(2, WORDS, (ROWS, LENGTH)) * mask, mask.long()


def fine_tuned(ids, mask, labels, kind="GPT2LMHeadModel", **settings):
    def train():
        model = tiny_transformer(kind, **settings).train()
        optimizer = sgd(model)
        for batch in loader(ids, mask, labels):
            update(optimizer, model(batch[0], attention_mask=batch[1], labels=batch[2]).loss)

    return watched(train)


def by_hand(loss_of, *columns, device="cpu"):
    """`loss_of(scores, *batch)`, for a model that takes the first column as ids and the second as their mask."""

    def train():
        model = nn.Sequential(nn.Embedding(WORDS, 6), nn.Linear(6, WORDS)).to(device)
        optimizer = sgd(model)
        for batch in loader(*columns):
            batch = [column.to(device) for column in batch]
            update(optimizer, loss_of(model(batch[0] * batch[1].ge(0)), *batch))

    return watched(train)


def flat(scores, labels, **settings):
    return F.cross_entropy(scores.flatten(0, 1), labels.flatten(), **settings)


@pytest.mark.parametrize("on_the_left", [False, True])
def test_padding_that_the_loss_counts(on_the_left):
    ids, mask = texts(on_the_left)
    outcome = fine_tuned(ids, mask, ids.clone())
    assert outcome.codes == ["padding-in-loss"] and "-100" in outcome.finding.help
    assert fine_tuned(ids, mask, ids.masked_fill(mask == 0, -100)).codes == []


def test_tags_that_are_padded_with_a_class():
    ids, mask = texts()
    assert fine_tuned(ids, mask, ids % 2, "BertForTokenClassification", intermediate_size=8).codes == [
        "padding-in-loss"
    ]


def test_the_ids_are_their_own_labels_on_a_device(device):
    outcome = by_hand(lambda scores, ids, mask: flat(scores[:, :-1], ids[:, 1:]), *texts(), device=device)
    assert outcome.codes == ["padding-in-loss"]


def test_one_end_token_is_kept():
    ids, mask = texts()
    assert fine_tuned(ids, mask, ids.masked_fill(torch.arange(LENGTH) > mask.sum(1, keepdim=True), -100)).codes == []


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda scores, ids, mask: flat(scores[:, :-1], ids[:, 1:], ignore_index=0),
        lambda scores, ids, mask: (flat(scores[:, :-1], ids[:, 1:], reduction="none") * mask[:, 1:].flatten()).mean(),
        lambda scores, ids, mask: flat(scores[:, :-1], ids[:, 1:], weight=torch.arange(WORDS).clamp(max=1).float()),
        lambda scores, ids, mask: flat(scores[:, :-1], ids[:, 1:].masked_fill(mask[:, 1:] == 0, -100)),
        lambda scores, ids, mask: F.cross_entropy(scores[:, :-1][mask[:, 1:] == 1], ids[:, 1:][mask[:, 1:] == 1]),
    ],
)
def test_padding_that_is_left_out_by_other_means(loss_of):
    assert by_hand(loss_of, *texts()).codes == []


def test_segments_are_no_padding():
    ids = torch.randint(2, WORDS, (ROWS, LENGTH))
    assert by_hand(lambda scores, ids, _: flat(scores[:, :-1], ids[:, 1:]), ids, texts()[1]).codes == []


def test_an_encoders_mask_beside_a_decoders_labels():
    (ids, mask), (labels, _) = texts(), texts()
    settings = {"decoder_start_token_id": 0, "d_ff": 8, "d_kv": 8, "num_decoder_layers": 1}
    assert fine_tuned(ids, mask, labels, "T5ForConditionalGeneration", **settings).codes == []


def shifted_by_the_dataset():
    text = torch.randint(2, WORDS, (ROWS, LENGTH + 1))
    return text[:, :-1], torch.ones(ROWS, LENGTH, dtype=torch.long), text[:, 1:]


def test_labels_that_are_shifted_twice():
    ids, mask, labels = shifted_by_the_dataset()
    assert fine_tuned(ids, mask, labels).codes == ["shifted-labels"]
    assert fine_tuned(ids, mask, ids.clone()).codes == []
    outcome = by_hand(lambda scores, ids, mask, labels: flat(scores[:, :-1], labels[:, 1:]), ids, mask, labels)
    assert outcome.codes == ["shifted-labels"]


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda scores, ids, mask, labels: flat(scores, labels),
        lambda scores, ids, mask, labels: flat(scores[:, 1:], labels[:, 1:]),
        lambda scores, ids, mask, labels: flat(scores[:, :-1], labels[:, 1:]) + flat(scores, labels),
    ],
    ids=["no shift", "the first position is dropped from both", "a second head looks further"],
)
def test_labels_that_are_shifted_once(loss_of):
    assert by_hand(loss_of, *shifted_by_the_dataset()).codes == []


def test_the_first_loss_is_a_mean_beside_chance():
    outcome = by_hand(lambda scores, ids, mask: flat(scores, ids, reduction="sum", ignore_index=0), *texts())
    (loss,) = outcome.report.first_step.losses
    assert loss.mean == pytest.approx(loss.value / texts()[1][:8].sum().item())
    assert f"first loss {loss.mean:.2f} for each label (chance 3.91)" in str(outcome.report)


def test_labels_that_are_shifted_in_the_step_and_by_the_model():
    def train():
        model = tiny_transformer("GPT2LMHeadModel").train()
        optimizer = sgd(model)
        for (text,) in loader(torch.randint(WORDS, (ROWS, LENGTH))):
            update(optimizer, model(text[:, :-1], labels=text[:, 1:]).loss)

    assert watched(train).codes == ["shifted-labels"]


def test_a_head_that_looks_two_tokens_ahead_on_purpose():
    ids, mask, _ = shifted_by_the_dataset()
    assert by_hand(lambda scores, ids, mask: flat(scores[:, :-2], ids[:, 2:]), ids, mask).codes == []


def test_scores_that_are_masked():
    def loss_of(scores, ids, mask):
        return F.nll_loss((scores.log_softmax(-1) * mask[..., None]).flatten(0, 1), ids.flatten())

    assert by_hand(loss_of, *texts()).codes == []


def test_a_mask_of_floats():
    ids, mask = texts()
    assert fine_tuned(ids, mask.float(), ids.clone()).codes == ["padding-in-loss"]


@pytest.mark.parametrize("ignored", [-100, 0])
def test_a_mask_that_the_step_makes(ignored):
    def train():
        model = nn.Sequential(nn.Embedding(WORDS, 6), nn.Linear(6, WORDS))
        optimizer = sgd(model)
        for (ids,) in loader(texts()[0]):
            scores = model[1](model[0](ids) * (ids != 0)[..., None])
            update(optimizer, flat(scores[:, :-1], ids[:, 1:], ignore_index=ignored))

    assert watched(train).codes == ["padding-in-loss"] * bool(ignored)


def test_a_mask_that_marks_what_to_predict():
    ids, mask = texts()
    labels = torch.zeros_like(ids).masked_fill(mask == 1, -100)
    assert by_hand(lambda scores, ids, mask, labels: flat(scores, labels), ids, mask, labels).codes == []


def test_a_draft_head_that_is_given_the_next_token():
    def loss_of(scores, ids, mask, labels):
        return flat((scores[:, 1:] + scores[:, :-1]).tanh(), labels[:, 1:])

    assert by_hand(loss_of, *shifted_by_the_dataset()).codes == []
