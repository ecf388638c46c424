"""Correct runs that a careless audit would flag or change."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import CLASSES, FEATURES, ROWS, Job, Net, assert_unchanged, classifying, mlp, table
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

HEALTHY = []


def healthy(make):
    HEALTHY.append(make)
    return make


def with_model(forward, x=None, **parts):
    return Job(Net(forward, **{"head": mlp()} | parts), table()[0] if x is None else x, table()[1])


@healthy
def dropout_and_shuffling():
    return Job(nn.Sequential(nn.BatchNorm1d(FEATURES), nn.Dropout(0.5), mlp()), *table(), loading={"shuffle": True})


@healthy
def soft_labels_and_masked_rows():
    return classifying(F.cross_entropy, relabel=lambda y: torch.randn(ROWS, CLASSES).softmax(1) * (y > 0)[:, None])


@healthy
def soft_labels_weighted_in_the_step():
    return classifying(lambda out, y: F.cross_entropy(out, F.one_hot(y, CLASSES) * (y[:, None] + 0.5)))


@healthy
def a_declared_head_with_a_hand_written_loss():
    def loss(out, y):
        return -(out[0].log_softmax(1) * y).sum() + F.cross_entropy(out[1], y.argmax(1) % 2)

    model = Net(lambda m, x: (m.head(x), m.domain(x)), head=mlp(), domain=mlp(2))
    return Job(model, table()[0], torch.randn(ROWS, CLASSES).softmax(1), loss, {"num_classes": CLASSES})


@healthy
def straight_through_rounding():
    return classifying(lambda out, y: F.cross_entropy(out.round() + out - out.detach(), y))


@healthy
def rounding_below_a_trained_head():
    return with_model(lambda m, x: m.head(m.stem(x).sign()), stem=nn.Linear(FEATURES, FEATURES))


@healthy
def gradient_carried_over_rounding_by_a_hook():
    def loss(out, y):
        rounded, carried = out.round(), []
        rounded.register_hook(carried.append)
        out.register_hook(lambda _: carried[0])
        return F.cross_entropy(rounded, y)

    return classifying(loss)


@healthy
def cast_of_a_registered_parameter_kept_in_an_attribute():
    job = with_model(
        lambda m, x: m.head(x * m.cast.to(x.device)), gain=nn.Parameter(torch.ones(FEATURES, dtype=torch.float64))
    )
    job.model.cast, job.device = job.model.gain.float(), "cpu"
    return job


@healthy
def lengths_brought_to_the_host_in_every_way():
    def forward(m, x):
        counted = (x != 0).any(2).sum(1)
        ways = (counted.cpu(), counted.to("cpu"), counted.tolist(), counted.cpu().numpy(), torch.full((len(x),), 3))
        packed = (pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False) for lengths in ways)
        return m.head(sum(m.gru(sequences)[1][0] for sequences in packed))

    return with_model(forward, torch.randn(ROWS, 3, FEATURES), gru=nn.GRU(FEATURES, FEATURES))


@healthy
def uint8_labels():
    return classifying(F.cross_entropy, relabel=torch.Tensor.byte)


@healthy
def log_softmax_into_cross_entropy():
    return classifying(lambda out, y: F.cross_entropy(out.log_softmax(1), y))


@healthy
def cross_entropy_written_with_nll_and_logsumexp():
    return classifying(lambda out, y: F.nll_loss(out, y) + out.logsumexp(1).mean())


@healthy
def focal_loss():
    return classifying(lambda out, y: F.nll_loss((1 - out.softmax(1)) ** 2 * out.log_softmax(1), y))


@healthy
def negative_labels_counted_from_the_end():
    return classifying(lambda out, y: -out.log_softmax(1)[torch.arange(len(y)), y].mean(), relabel=lambda y: y - 1)


@healthy
def missing_binary_labels_masked_by_weight():
    return classifying(
        lambda out, y: F.binary_cross_entropy_with_logits(out, y, weight=(y >= 0).float()),
        relabel=lambda y: torch.randint(-1, 2, (ROWS, CLASSES)).float(),
    )


@healthy
def one_target_for_all_outputs():
    return classifying(F.l1_loss, relabel=lambda y: y[:, None].float())


@healthy
def pairwise_differences():
    return classifying(lambda out, y: (out[:, 0].unsqueeze(1) - y).square().mean(), relabel=torch.Tensor.float)


@healthy
def a_list_ranked_by_one_score_each():
    return classifying(
        lambda out, y: F.cross_entropy(out.squeeze(1), y.softmax(0)), relabel=torch.Tensor.float, outputs=1
    )


@healthy
def reverse_kl_from_a_fixed_prior():
    def loss(out, y):
        return F.kl_div(torch.full_like(out, 1 / CLASSES).log(), out.softmax(1), reduction="batchmean")

    return classifying(loss)


@healthy
def a_zero_stands_for_a_skipped_batch():
    return classifying(lambda out, y: torch.zeros((), requires_grad=True) if out.sum().item() else out.sum())


@healthy
def gradient_cached_and_passed_on_by_a_hook():
    def loss(out, y):
        cached = out.detach().requires_grad_()
        cached.register_hook(out.backward)
        return F.cross_entropy(cached, y)

    return classifying(loss)


@healthy
def nan_that_never_reaches_the_loss():
    x = table()[0]
    x[::3, 0] = torch.nan
    return with_model(lambda m, x: m.head(x.nan_to_num()), x)


@healthy
def all_labels_ignored_and_guarded():
    return classifying(lambda out, y: F.cross_entropy(out, y).nan_to_num(), relabel=lambda y: y * 0 - 100)


@healthy
def reentrant_checkpoint():
    return with_model(lambda m, x: checkpoint(m.head, m.stem(x), use_reentrant=True), stem=nn.LazyLinear(FEATURES))


@healthy
def loss_inside_a_checkpoint():
    return classifying(lambda out, y: checkpoint(F.cross_entropy, out, y, use_reentrant=False))


@healthy
def spectral_norm_is_not_read():
    return with_model(lambda m, x: m.head(m.stem(x)), stem=spectral_norm(nn.Linear(FEATURES, FEATURES)))


@healthy
def the_model_is_copied_in_the_step():
    def forward(m, x):
        with torch.no_grad():
            soft = copy.deepcopy(m.head)(x)
        return m.head(x) + 0.1 * soft

    return with_model(forward)


@healthy
def host_scalars_and_indices():
    return with_model(lambda m, x: m.head(x[:, torch.randperm(FEATURES)] * m.scale), scale=torch.tensor(2.0))


@healthy
def moves_of_every_kind():
    def forward(m, x):
        noise = torch.randn(FEATURES).to(x) + torch.ones(FEATURES).type_as(x) + x.new_zeros(FEATURES)
        legacy = torch.autograd.Variable(torch.FloatTensor([1.0]).to(x.device))
        return m.head(torch.from_numpy(x.cpu().numpy()).to(x.device) + noise * legacy)

    return with_model(forward)


@healthy
def a_move_to_the_host_by_name():
    return classifying(lambda out, y: F.cross_entropy(out, y) * float(y.to("cpu").numpy().max()))


@healthy
def a_move_behind_a_test_of_its_device():
    def forward(m, x):
        if m.shift.device != x.device:
            m.shift = m.shift.to(x.device)
        return m.head(x + m.shift)

    return with_model(forward, shift=torch.ones(FEATURES))


@healthy
def a_move_behind_a_test_for_cuda():
    def forward(m, x):
        mask = torch.ones(FEATURES)
        if x.is_cuda:
            mask = mask.cuda()
        return m.head(x * mask)

    return with_model(forward)


def frozen(layer):
    return layer.eval().requires_grad_(False)


def encoder():
    return frozen(nn.TransformerEncoder(nn.TransformerEncoderLayer(FEATURES, 2, 16, batch_first=True), 2))


@healthy
def padded_encoder_on_its_fused_path():
    """At padded positions the fused path gives zeros, and the other path does not."""

    def forward(m, x):
        padding = (torch.arange(5, device=x.device) >= 3).expand(len(x), 5)
        return m.head(m.encoder.eval()(x, src_key_padding_mask=padding).mean(1))

    return with_model(forward, torch.randn(ROWS, 5, FEATURES), encoder=encoder())


@healthy
def attention_on_its_fused_path():
    def forward(m, x):
        with torch.no_grad():
            mixed = m.attention.eval().forward(x, x, x, need_weights=False)[0]
        return m.head(mixed.mean(1))

    return with_model(
        forward, torch.randn(ROWS, 5, FEATURES), attention=nn.MultiheadAttention(FEATURES, 2, batch_first=True)
    )


@pytest.mark.parametrize("rehearse_gpu", [False, True], ids=["audit", "rehearsal"])
@pytest.mark.parametrize("make", HEALTHY, ids=lambda make: make.__name__)
def test_clean_and_bit_identical(make, framework, rehearse_gpu):
    assert_unchanged(make, framework, rehearse_gpu=rehearse_gpu)


def test_unregistered_layers_that_are_meant_so(framework):
    def make():
        in_eval, owned = nn.Linear(FEATURES, FEATURES).eval(), nn.Linear(FEATURES, FEATURES)
        parts = {"stages": [in_eval, owned, nn.Tanh()], "optimizer": torch.optim.SGD(owned.parameters(), lr=0.1)}
        return with_model(lambda m, x: m.head(nn.Sequential(*m.stages)(x)), **parts)

    assert_unchanged(make, framework)


def test_an_offloaded_layer(framework, device):
    def make():
        def forward(m, x):
            return m.head(m.stem.cpu()(x.cpu()).to(x.device))

        return with_model(forward, stem=frozen(nn.Linear(FEATURES, FEATURES)))

    assert_unchanged(make, framework, device)
