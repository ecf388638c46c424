"""The `sanity_callbacks` logger: it gets everything, and a console shows nothing twice."""

import io
import logging
import pickle
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch.nn.functional as F
from support.jobs import mislabelled
from support.nets import build
from support.runs import Job, Stored, audited, audited_block, callback_for, mlp, python, script, table

from sanity_callbacks import SanityWarning

LOGGER = logging.getLogger("sanity_callbacks")

SET_UPS = {
    "none": "",
    "root": "logging.basicConfig(level=logging.INFO)",
    "root at its usual level": "logging.basicConfig()",
    "stdout and a file": "logging.basicConfig(level=10, handlers=[logging.StreamHandler(sys.stdout), in_file])",
    "captured warnings": "logging.basicConfig(level=logging.INFO); logging.captureWarnings(True)",
    "ours, and captured warnings": "ours.addHandler(logging.StreamHandler()); logging.basicConfig(); "
    "logging.captureWarnings(True)",
    "ours": "ours.addHandler(logging.StreamHandler())",
    "ours on stdout, and the root": "ours.addHandler(logging.StreamHandler(sys.stdout)); logging.basicConfig(level=20)",
    "rich": "from rich.logging import RichHandler; logging.basicConfig(level=logging.INFO, handlers=[RichHandler()])",
}
TWO_RUNS = """
import logging, sys, torch, torch.nn.functional as F
sys.path.insert(0, {tests!r})
from support.runs import Job, callback_for, mlp, table
logging.getLogger("lightning.pytorch").setLevel(logging.INFO)
ours, in_file = logging.getLogger("sanity_callbacks"), logging.FileHandler("run.log")
{set_up}
x, y = table()
Job(mlp(), x, y * 0, lambda out, y: F.cross_entropy(out.softmax(1), y)).fit(sys.argv[1], [callback_for(sys.argv[1])])
Job(mlp(3), x, y).fit(sys.argv[1], [callback_for(sys.argv[1])])
"""


@contextmanager
def handled(handler, logger=LOGGER):
    logger.addHandler(handler)
    try:
        yield handler
    finally:
        logger.removeHandler(handler)


@pytest.fixture
def records():
    with handled(logging.Handler()) as handler:
        handler.emit = (kept := []).append
        yield kept


def told(records):
    return [
        (one.levelname, one.finding.code if hasattr(one, "finding") else one.getMessage()[18:29]) for one in records
    ]


def softened(out, y):
    return F.cross_entropy(out.softmax(1), y)


def with_a_warning_and_a_remark():
    x, y = table()
    return Job(mlp(), x, y * 0, softened)


def test_a_handler_gets_the_finding_the_summary_and_the_remark(adapter, records):
    report = audited(with_a_warning_and_a_remark(), adapter).report
    assert told(records) == [("WARNING", "wrong-activation"), ("INFO", "1 finding ("), ("INFO", "one-class")]
    warning, summary, remark = records
    assert (warning.finding, remark.finding, summary.report) == (*report.findings, *report.remarks, report)
    assert (warning.getMessage(), warning.pathname) == (str(warning.finding), __file__)
    assert pickle.loads(pickle.dumps(warning)).finding == warning.finding


def test_an_error_is_logged_with_its_summary(adapter, records):
    audited(mislabelled(), adapter)
    assert told(records) == [("ERROR", "label-range"), ("INFO", "1 finding (")]


def test_a_block_logs_what_it_does_not_print(records, capsys):
    model, (x, y) = mlp(), table()
    audited_block(lambda: F.cross_entropy(model(x), y).backward(), model)
    assert (told(records), capsys.readouterr()) == ([("INFO", "no findings")], ("", ""))


@pytest.mark.parametrize("code", ["label-range", None])
def test_a_later_crash_is_logged(adapter, records, code):
    calls = []

    def loss(out, y):
        calls.append(scores := {"mean": 1})
        if len(calls) == 4:
            return F.cross_entropy(out[:, :2], y) if code else scores["median"]
        return F.cross_entropy(out, y)

    with pytest.raises((IndexError, KeyError)):
        Job(mlp(), *table(), loss).fit(adapter, [callback := callback_for(adapter)])
    (crash,) = [record for record in records if record.levelno == logging.ERROR]
    assert crash.finding.code == code if code else crash.evidence == callback.report.evidence
    assert "no findings" in records[0].getMessage() and records[-1].getMessage() != records[0].getMessage()


def test_each_fold_is_logged_though_none_is_printed(X, y, records, capsys):
    for _ in range(3):
        build(verbose=0).fit(X, y)
    assert (told(records), capsys.readouterr()) == ([("INFO", "no findings")] * 3, ("", ""))


def test_a_warning_that_a_filter_raises_is_still_logged(records):
    with pytest.raises(SanityWarning):
        with_a_warning_and_a_remark().fit("loop", [callback_for("loop")])
    assert told(records)[0] == ("WARNING", "wrong-activation")


def test_the_loggers_level_silences_the_summary(records, capsys):
    LOGGER.setLevel(logging.WARNING)
    try:
        audited(with_a_warning_and_a_remark(), "loop")
    finally:
        LOGGER.setLevel(logging.NOTSET)
    assert (told(records), capsys.readouterr().err) == ([("WARNING", "wrong-activation")], "")


def test_the_roots_handlers_follow_the_roots_level():
    with handled(logging.StreamHandler(io.StringIO()), logging.root) as handler:
        audited(with_a_warning_and_a_remark(), "loop")
    assert "wrong-activation" in handler.stream.getvalue() and "one-class" not in handler.stream.getvalue()
    assert handler.filters == []


def test_a_console_handler_leaves_the_warning_to_filters_and_recorders(capsys):
    with handled(logging.StreamHandler(sys.stderr), logging.root):
        assert len(audited(with_a_warning_and_a_remark(), "loop").warned) == 1
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with_a_warning_and_a_remark().fit("loop", [callback_for("loop")])
    assert "warning[" not in capsys.readouterr().err


def test_a_console_handler_that_drops_the_record_hides_nothing(capsys):
    with handled(logging.StreamHandler(sys.stderr)) as handler:
        handler.addFilter(lambda record: False)
        audited(Job(mlp(), *table()), "loop")
    assert capsys.readouterr().err.count("no findings") == 1


def test_a_handler_that_raises_does_not_end_the_run(capsys):
    with handled(logging.Handler()):  # its `emit` is not implemented
        assert audited(Job(mlp(), *table()), "loop").error is None
    said = capsys.readouterr().err
    assert "a log handler raised NotImplementedError" in said and "no findings" in said


@pytest.mark.parametrize("set_up", SET_UPS)
@pytest.mark.parametrize("way_in", ["lightning", "loop"])
def test_a_console_shows_each_thing_once(way_in, set_up, request):
    if set_up == "rich":
        pytest.importorskip("rich")
    text = TWO_RUNS.format(tests=str(request.config.rootpath / "tests"), set_up=SET_UPS[set_up])
    said = python(script(text), way_in, env={"COLUMNS": "400"}).stdout
    things = ["warning[wrong-activation]", "1 finding (wrong-activation)", "remark[one-class]", "error[label-range]"]
    assert [said.count(thing) for thing in [*things, "1 finding (label-range)"]] == [1] * 5, said
    if "file" in set_up:
        with open("run.log") as file:
            logged = file.read()
        assert [logged.count(thing) for thing in things] == [1] * 4, logged


def test_a_dict_config_after_the_import_loses_nothing(request):
    text = f"""
        import logging.config, sys
        sys.path.insert(0, {str(request.config.rootpath / "tests")!r})
        from support.runs import Job, callback_for, mlp, table
        callback = callback_for("lightning")
        logging.getLogger("lightning.pytorch").setLevel(logging.INFO)
        handlers = dict(file={{"class": "logging.FileHandler", "filename": "run.log"}})
        logging.config.dictConfig(dict(version=1, handlers=handlers, root=dict(level="INFO", handlers=["file"])))
        Job(mlp(), *table()).fit("lightning", [callback])
    """
    said = python(script(text)).stdout
    assert (said.count("no findings"), Path("run.log").read_text().count("no findings")) == (1, 1), said


def test_a_remark_that_the_run_disproves_is_withdrawn(records):
    labels = [0, 1, 2, 3] * 12
    labels[37] = 9
    audited(Job(mlp(), Stored(labels, lambda label: min(label, 3))), "lightning")
    (remark,) = [record.finding for record in records if hasattr(record, "finding")]
    assert [record.withdrawn for record in records if hasattr(record, "withdrawn")] == [remark]
