import json
import re
from pathlib import Path

import pytest
from support.jobs import mislabelled
from support.runs import audited
from torch import nn

from sanity_callbacks import Report, audit


def test_the_report_file(framework):
    outcome = audited(mislabelled(), framework, report_path=Path("new/folder/report.json"))
    assert [path.name for path in Path("new/folder").iterdir()] == ["report.json"]
    assert Report.from_dict(json.loads(Path("new/folder/report.json").read_text())) == outcome.report


@pytest.mark.parametrize("path", ["file/report.json", "."])
def test_a_report_that_cannot_be_written_is_a_warning(framework, path):
    Path("file").touch()
    outcome = audited(mislabelled(lambda y: y), framework, report_path=path)
    assert outcome.error is None and len(outcome.warned) == 1
    assert "could not write the report" in outcome.warned[0]


def test_a_report_to_a_redirected_stream_keeps_the_log():
    with open("train.log", "w") as log:
        print("before", file=log, flush=True)
        with audit(nn.Identity(), report_path=f"/dev/fd/{log.fileno()}"):
            pass
        print("after", file=log)
    assert re.fullmatch(r'(?s)before\n.*"version": 1.*after\n', Path("train.log").read_text())
