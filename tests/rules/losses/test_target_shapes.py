import torch
import torch.nn.functional as F
from support.conformance import TestConformance as TestConformance
from support.conformance import fault
from support.jobs import ctc, ids, tagger
from support.runs import CLASSES, ROWS, Job, audited_block, classifying, tiny_transformer
from torch import nn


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


@fault("target-shape", "nn.CrossEntropyLoss")
def class_indices_into_bce(mend):
    loss = F.cross_entropy if mend else lambda out, y: F.binary_cross_entropy_with_logits(out, y.float())
    return classifying(loss)


@fault("target-shape", "`squeeze` only with a `dim`")
def lone_row_squeezed(mend):
    return classifying(
        lambda out, y: F.cross_entropy(out[:1].squeeze(1) if mend else out[:1].squeeze(), y[:1]), device="cpu"
    )


@fault("target-shape", "the same rows", "(8, 4)")
def written_out_loss_of_another_width(mend):
    return classifying(lambda out, y: (out - y).square().mean(), 3 if mend else 4, lambda y: torch.rand(ROWS, 3))


@fault("target-shape", "one sign a row")
def pair_signs_in_a_column(mend):
    return classifying(
        lambda out, y: F.cosine_embedding_loss(out, out + 1, y.flatten() if mend else y),
        relabel=lambda y: y[:, None] % 2 * 2 - 1,
    )


@fault("target-shape", "(time, batch, classes)")
def ctc_with_the_batch_first(mend):
    transcripts = torch.tensor([[1, 2]] * ROWS)
    return ctc(transcripts) if mend else ctc(transcripts, lambda out: out.log_softmax(-1))


@fault("target-shape", "map each colour", "(8, 5, 5, 3)")
def masks_loaded_as_colours(mend):
    masks = torch.randint(2, (ROWS, 5, 5))
    return Job(
        nn.Conv2d(1, 2, 1), torch.rand(ROWS, 1, 5, 5), masks if mend else 128 * masks[..., None].repeat(1, 1, 1, 3)
    )


def test_a_loss_inside_a_library_is_not_the_users_to_change():
    model = tiny_transformer("DistilBertForSequenceClassification", hidden_dim=8, num_labels=3)
    batch = {"input_ids": torch.ones(4, 5).long(), "labels": torch.tensor([0.0, 1, 2, 0])}
    assert "make the labels int64" in audited_block(lambda: model(**batch), model, batch).finding.help
