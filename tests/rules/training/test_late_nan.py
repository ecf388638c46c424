import ast
import re

import pytest
import torch
import torch.nn.functional as F
from support.crashing import computed
from support.runs import BATCH, CLASSES, FEATURES, Job, Net, audited, mlp, seed, table

ROWS, LATE = 160, 13
LATE_ROWS = f"rows {LATE * BATCH} to {LATE * BATCH + BATCH - 1}"


def with_a_late_row(loss, row, **settings):
    """Its values are made as they are loaded, so no scan can foresee it."""
    x, y = table(ROWS)
    x[LATE * BATCH + 2] = row
    model = Net(lambda m, x: m.head(x) - m.head.bias, head=torch.nn.Linear(FEATURES, CLASSES))
    return Job(model, computed(lambda at: (x[at], y[at]), ROWS), loss=loss, **settings)


def root(out, y):
    return F.cross_entropy(out, y) + torch.sqrt(out.square().sum(1)).mean()


def log(out, y):
    return F.cross_entropy(out, y) - 0.01 * torch.log(out.abs().sum(1)).mean()


SUDDEN = {
    "root": (root, 0, "torch.sqrt", f"NaN since batch {LATE + 1}", "the backward of `torch.sqrt`"),
    "log": (log, 0, "torch.log", f"infinite or NaN since batch {LATE}", "began in `torch.log`"),
    "input": (F.cross_entropy, torch.nan, None, f"NaN since batch {LATE}", "began in the input"),
}


def advised_batches(finding):
    return ast.literal_eval(re.search(r"`audit_batch=(.*?)`", finding.help)[1])


@pytest.mark.parametrize("case", SUDDEN)
def test_a_sudden_nan_is_placed_and_the_rerun_names_it(adapter, case):
    loss, row, suspect, since, cause = SUDDEN[case]
    seed()
    outcome = audited(with_a_late_row(loss, row), adapter)
    finding, text = outcome.finding, str(outcome.finding)
    assert (finding.code, finding.severity, len(outcome.warned)) == ("non-finite", "warning", 1)
    assert since in finding.message and f"batch {LATE} holds {LATE_ROWS}" in text
    assert (suspect in text) if suspect else ("suspects" not in text)
    assert ("a loss of 0.0" in text) == (adapter == "transformers")
    seed()
    rerun = audited(job := with_a_late_row(loss, row), adapter, audit_batch=advised_batches(finding))
    assert rerun.error and cause in rerun.finding.message and rerun.finding.batch == LATE
    assert all(weight.isfinite().all() for weight in job.model.parameters())


@pytest.mark.parametrize("framework", ["lightning", "transformers"])
def test_the_advised_batches_cover_a_window_of_accumulation(framework, monkeypatch):
    from support import runs

    def run(**options):
        seed()
        return audited(with_a_late_row(root, 0, training={"gradient_accumulation_steps": 4}), framework, **options)

    pytest.importorskip(framework)
    monkeypatch.setitem(runs.QUIET, "accumulate_grad_batches", 4)
    finding = run().finding
    assert "NaN since batch 16" in finding.message and advised_batches(finding) == "12-16"
    assert "the backward of `torch.sqrt`" in run(audit_batch="12-16").finding.message


def test_divergence_gives_the_losses_and_the_rate(adapter):
    x = 30 * torch.randn(ROWS, FEATURES)
    outcome = audited(Job(mlp(), x, x[:, :CLASSES], F.mse_loss), adapter)
    text = str(outcome.finding)
    assert "training has diverged" in text and re.search(r"e\+\d\d", text) and "0.05" in text
    assert "suspects" not in text and "lower" in outcome.finding.help


def test_a_loss_that_runs_away_below_zero_is_not_blamed_on_the_rate():
    x = 3 * torch.randn(10 * ROWS, FEATURES)
    finding = audited(Job(mlp(), x, x[:, :CLASSES], lambda out, y: -F.mse_loss(out, y)), "loop").finding
    assert "no floor" in finding.help and "rate" not in str(finding)


@pytest.mark.parametrize(
    ("term", "is_suspect"),
    [
        (lambda p: (p + 1e-8).sqrt(), False),
        (lambda p: p.clamp(min=1e-8).log(), False),
        (lambda p: p / (p.sum() + 1e-8).sqrt(), False),
        (lambda p: p / 3 + p**2, False),
        (lambda p: (p + p.flip(0)).sqrt(), True),
        (lambda p: p**0.5, True),
        (lambda p: 1 / p, True),
        (lambda p: p / p.sum(), True),
        (lambda p: (1 - p).log(), True),
        (lambda p: p.acos(), True),
        (lambda p: p.clamp(min=0).sqrt(), True),
        (lambda p: p.clamp(-1, 1).acos(), True),
    ],
)
def test_only_unguarded_calls_are_suspects(term, is_suspect):
    def loss(out, y):
        return F.cross_entropy(out, y) + 1e-3 * term(out.sigmoid()).mean()

    assert ("suspects" in str(audited(with_a_late_row(loss, torch.nan), "loop").finding)) == is_suspect
