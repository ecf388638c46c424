"""Seeded random calls, with torch and the simulated device as the oracles."""

import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from support.runs import Job, Net, audited, mlp, script, table
from torch import nn

from sanity_callbacks import SanityError, SanityWarning, audit

FLOATS = [torch.float32, torch.float32, torch.float32, torch.float64, torch.float16, torch.bfloat16]
DTYPES = [*FLOATS, *[torch.int64] * 4, torch.int32, torch.uint8, torch.int8, torch.bool, torch.uint16]
PLAIN = (
    "cross_entropy nll_loss binary_cross_entropy binary_cross_entropy_with_logits kl_div mse_loss l1_loss "
    "smooth_l1_loss huber_loss poisson_nll_loss multi_margin_loss multilabel_margin_loss multilabel_soft_margin_loss "
    "soft_margin_loss hinge_embedding_loss"
)
LOSSES = {name: getattr(F, name) for name in PLAIN.split()} | {
    "margin_ranking_loss": lambda out, y: F.margin_ranking_loss(out, out * 2, y),
    "cosine_embedding_loss": lambda out, y: F.cosine_embedding_loss(out, out * 2, y),
    "gaussian_nll_loss": lambda out, y: F.gaussian_nll_loss(out, y, torch.ones_like(out)),
    "linear_cross_entropy": lambda out, y: F.linear_cross_entropy(out, out.new_ones(3, out.size(-1)), y),
    "ctc_loss": lambda out, y: F.ctc_loss(out.expand(2, *out.shape), y.clamp(0, 1), [2] * len(y), [1] * len(y)),
    "one_hot": lambda out, y: out.sum() * F.one_hot(y, 3).sum(),
    "gather": lambda out, y: out.gather(-1, y),
    "brackets": lambda out, y: out[..., y],
    "embedding": lambda out, y: F.embedding(y, out),
}


def random_call(rng):
    shape = rng.choice([(4, 3), (4, 3), (4, 3), (4, 1), (4,), (4, 3, 2), (4, 3, 3), (1, 3), (0, 3)])
    target_shape = rng.choice([shape, shape, shape[:1] + shape[2:], shape[:1] + shape[2:], (*shape[:1], 1), (5,), ()])
    low, high = rng.choice([(0, 2), (0, 2), (0, 3), (1, 4), (-1, 2), (-100, -99), (0, 256)])
    target = torch.randint(low, high, target_shape).to(rng.choice(DTYPES))
    activation = rng.choice([torch.clone, torch.sigmoid, lambda out: out.log_softmax(-1)])
    return shape, rng.choice([*FLOATS, torch.int64]), activation, target, rng.random() < 0.1


@pytest.mark.parametrize("name", LOSSES)
def test_losses_against_torch(name):
    if name == "linear_cross_entropy" and not hasattr(F, name):
        pytest.skip("newer than this torch")
    rng, outcomes = random.Random(name), set()
    for _ in range(150):
        shape, dtype, activation, target, swap = case = random_call(rng)
        model = Net(lambda m, _: m.scores * 1, scores=nn.Parameter(torch.randn(shape)))

        def step(model=model, dtype=dtype, activation=activation, target=target, swap=swap):
            pair = activation(model(None)).to(dtype), target
            loss = LOSSES[name](*(pair[::-1] if swap else pair))
            if loss.requires_grad:
                loss.sum().backward()

        try:
            step()
            rejection = None
        except Exception as error:
            rejection = error
        raised = None
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SanityWarning)
            try:
                with audit(model, target) as report:
                    step()
            except Exception as error:
                raised = error
        outcomes.add(rejection is None)
        if raised is not None and not isinstance(raised, SanityError):
            assert (type(raised), str(raised)) == (type(rejection), str(rejection)), case
            assert not any("`Tensor.backward` failed" in note for note in getattr(raised, "__notes__", ())), case
        if rejection is None:
            assert not [finding for finding in report.findings if "dtype" in finding.code], case
        else:
            assert raised is not None, case
    assert outcomes == {True, False}


MAKERS = [
    "torch.zeros(6)",
    "torch.randn(6)",
    "torch.ones(6, device={t}.device)",
    "torch.ones(6, device=x.device)",
    "torch.FloatTensor([1, 2, 3, 4, 5, 6])",
    "torch.from_numpy(numpy.ones(6, dtype='float32'))",
    "torch.tensor(2.0)",
    "torch.zeros_like({t})",
    "{t}.new_ones(6)",
    "x[0]",
    "m.bias.detach()",
    "{t}.to(x.device)",
    "{t}.to({u})",
    "{t}.to({u}.device)",
    "{t}.type_as({u})",
    "{t}.cpu()",
    "{t}.double().float()",
    "{t}.sum()",
    "{t} + {u}",
    "{t} * {u}",
    "{t}.clone().add_({u}.sum())",
    "torch.where({t} > 0, {u}, 1.0)",
    "torch.stack([{t}.sum(), {u}.sum()]).sum()",
    "torch.cat([{t}.reshape(-1), {u}.reshape(-1)]).mean()",
    "{t}.expand(6)[torch.randperm(6)]",
    "{t}.expand(6)[{u}.expand(6).long() * 0]",
    "{t}.expand(6) @ {u}.expand(6)",
    "torch.tensor({t}.numpy())",
]


def random_forward(rng, name):
    lines = ["t0 = torch.ones(6)", "t1 = x.mean(0)"]
    for number in range(2, rng.randint(4, 8)):
        first, second = (f"t{rng.randrange(number)}" for _ in range(2))
        lines.append(f"t{number} = {rng.choice(MAKERS).format(t=first, u=second)}")
    last = f"t{len(lines) - 1}" + rng.choice(["", ".to(x.device)"])
    body = "".join(f"    {line}\n" for line in [*lines, f"return m.head(x + {last}.clamp(-1, 1))"])
    text = f"import numpy, torch\ndef forward(m, x):\n{body}"
    namespace = {}
    exec(compile(text, script(text, name), "exec"), namespace)
    return namespace["forward"], text


def test_a_rehearsal_warns_exactly_when_the_device_fails(framework, sim, tmp_path):
    rng, failures = random.Random(framework), 0
    for number in range(150):
        forward, text = random_forward(rng, str(tmp_path / f"step{number}.py"))

        def job(forward=forward):
            return Job(Net(forward, head=mlp(), bias=nn.Parameter(torch.ones(6))), *table(8))

        try:
            job().fit(framework, [], "sim:0")
            fails = False
        except (RuntimeError, TypeError) as error:
            assert "device" in str(error), text
            fails = True
        rehearsed = audited(job(), framework, rehearse_gpu=True)
        assert (bool(rehearsed.warned), rehearsed.error) == (fails, None), f"{text}\n{rehearsed.report}"
        if fails:
            assert audited(job(), framework, "sim:0").codes[0] in rehearsed.codes, text
        failures += fails
    assert 40 < failures < 110
