"""A report goes to logs and trackers, so it holds no secret and no free text."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support.crashing import LATE_ROW, changing, crashed
from support.runs import Job, audited, mlp, table

from sanity_callbacks.render import without_secrets

SENTENCE = "the patient hunter2 was seen on Monday"
ADDRESS = "https://ada:hunter2@example.invalid/cats/7.png?signature=hunter2&as=7.png"


def stored(outcome):
    return json.dumps(outcome.report.to_dict())


@pytest.mark.parametrize("text", [SENTENCE, ADDRESS])
@pytest.mark.parametrize("use", [open, torch.device, lambda text: (Path("data") / text).read_bytes()])
def test_a_row_that_an_error_quotes(use, text):
    outcome = crashed(Job(mlp(), changing(lambda x, y: use(text))), "loop")
    assert outcome.codes == ["unreadable-row"] and "hunter2" not in stored(outcome)


@pytest.mark.parametrize("path", ["cats/7.png", "My Drive/all of our cats 2.png", "labels"])
def test_a_missing_path_is_still_named(path):
    assert path in str(crashed(Job(mlp(), changing(lambda x, y: open(path))), "loop").finding)  # noqa: SIM115


def test_a_rows_address_keeps_only_its_host_and_path():
    data = changing(lambda x, y: (x, 9))
    data.files = [ADDRESS] * len(data)
    outcome = crashed(Job(mlp(), data), "lightning")
    assert f"row {LATE_ROW} (https://...@example.invalid/cats/7.png?...)" in str(outcome.finding)


def test_a_secret_on_the_users_line():
    def loss(out, y):
        return F.cross_entropy(out, y + len(dict(token="hunter2")))  # noqa: C408

    outcome = audited(Job(mlp(), *table(), loss), "loop")
    assert 'token="..."' in outcome.finding.source and "hunter2" not in stored(outcome)


@pytest.mark.parametrize(
    "text", ['pad_token="<pad>"', "x @ w.T", "y[:, 0] if ok else z  # why?", 'batch["token"]', "C:/data/a.png"]
)
def test_what_only_looks_like_a_secret(text):
    assert without_secrets(text) == text
