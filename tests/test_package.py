"""The docs, the layering, and what earlier releases stored."""

import ast
import json
import pickle
import re
import warnings
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from skorch import NeuralNetClassifier
from support import rules_page
from support.runs import (
    ACCELERATOR,
    ADAPTERS,
    ROOT,
    Job,
    Task,
    callback_for,
    cold_python,
    mlp,
    python,
    script,
    table,
    unpickles_nets,
)
from torch import nn

from sanity_callbacks import Report, SanityWarning, audit, watch
from sanity_callbacks.config.options import DEFINITIONS
from sanity_callbacks.rules import RULES, TOPICS
from sanity_callbacks.skorch import SanityCallback
from sanity_callbacks.step.registry import CHECKS

PACKAGE, STORED = ROOT / "sanity_callbacks", ROOT / "tests/stored"


def test_the_rules_page_is_current():
    assert (ROOT / "docs/rules.md").read_text() == rules_page.manual(), "run `make docs`"


@pytest.mark.parametrize("code", [code for code in RULES if code != "unshared-gradient"])  # test_ddp.py runs that one
def test_each_rules_example(code):
    rule = RULES[code]
    if "device" in code and ACCELERATOR is None:
        pytest.skip("needs a second device")
    for text, expected in ((rule.failing, [code]), (rule.fixed, [])):
        names = {"torch": torch, "nn": nn, "F": F, "np": np, "pd": pd, "device": ACCELERATOR}
        names |= {"NeuralNetClassifier": NeuralNetClassifier, "SanityCallback": SanityCallback}
        exec(f"{rules_page.PREAMBLE}\n{rule.setup}", names)
        with warnings.catch_warnings(), suppress(*[Exception] * len(expected)):
            warnings.simplefilter("ignore", SanityWarning)
            with audit(names["model"], (names["x"], names["y"]), enabled="net" not in names) as report:
                exec(text, names)
        report = names["net"].callbacks[0].report if "net" in names else report
        assert [finding.code for finding in (*report.findings, *report.remarks)] == expected


def test_the_configuration_page_gives_every_option_once():
    rows = re.findall(r"^\| `([a-z_]+)` \|", (ROOT / "docs/configuration.md").read_text(), re.MULTILINE)
    assert rows == list(DEFINITIONS)


def test_links_in_the_docs_lead_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "integrations/README.md"]
    links = [
        (page, *link) for page in pages for link in re.findall(r"\]\((?!\w+\))([\w./-]*)#?([\w-]*)\)", page.read_text())
    ]

    def leads_somewhere(page, file, anchor):
        target = page.parent / file if file else page
        if not anchor:
            return target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        return anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

    assert len(links) > 100 and [link for link in links if not leads_somewhere(*link)] == []


def first_block(page, language, holding=""):
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return next(block for block in blocks if holding in block)


def test_the_readmes_program_prints_the_readmes_finding():
    assert first_block("README.md", "text") in python(script(first_block("README.md", "python"))).stdout


@pytest.mark.parametrize("switch", ["1", "0"])
def test_the_documented_test_passes_with_the_audit_on_and_off(switch):
    test = script(first_block("docs/team.md", "python", "def test_"), "test_step.py")
    done = python("-m", "pytest", test, env={"SANITY_CALLBACKS": switch, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    assert "1 passed" in done.stdout, done.stdout


def test_each_rule_file_has_a_place_in_the_order_and_a_test_file():
    files = [path for path in PACKAGE.glob("rules/*/[a-z]*.py") if path.parent.name != "common"]
    assert sorted(f"{path.parent.name}.{path.stem}" for path in files) == sorted(TOPICS)
    assert [topic for topic in TOPICS if not (ROOT / f"tests/rules/{topic.replace('.', '/test_')}.py").exists()] == []


def test_each_code_is_tested_beside_its_rule_or_the_scan():
    tested = "".join(path.read_text() for path in (ROOT / "tests").glob("[rs]*/**/test_*.py"))
    assert [code for code in RULES if f'"{code}"' not in tested] == []


def test_checks_declare_only_codes_that_exist():
    assert {code for check in CHECKS for code in check.codes | check.hides} == set(RULES)


def test_each_class_says_what_it_is():
    trees = [ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")]
    classes = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    assert [node.name for node in classes if not ast.get_docstring(node)] == []


def test_the_report_has_one_writer():
    writes = re.compile(r"report\.\w+(\[.*])?( [-+|]?= |\.(append|extend|remove|update|clear)\()")
    assert [path.name for path in PACKAGE.rglob("*.py") if writes.search(path.read_text())] == ["reporter.py"]


def test_the_public_docstrings_list_the_options(framework):
    for holder in (type(callback_for(framework)), audit, watch):
        assert re.findall(r"^    (\w+): ", holder.__doc__, re.MULTILINE) == list(DEFINITIONS)


def test_a_missing_framework_names_the_extra(framework):
    hide = "import sys; sys.modules.update(lightning=None, pytorch_lightning=None, skorch=None)"
    done = cold_python("-c", f"{hide}; from sanity_callbacks import audit; import sanity_callbacks.{framework}")
    assert re.search(rf"ImportError: .*sanity-callbacks\[{framework}\]", done.stdout), done.stdout


@pytest.mark.parametrize("name", sorted(path.name for path in STORED.glob("*.json")))
def test_a_stored_report_opens_whole(name):
    stored = json.loads((STORED / name).read_text())
    for run in (*stored.pop("earlier_runs", ()), stored):
        assert Report.from_dict(run).to_dict() == run
    with pytest.raises(ValueError, match="format version is 99"):
        Report.from_dict(stored | {"version": 99})


@pytest.mark.parametrize("framework", [name for name in ADAPTERS if name != "loop"])
def test_a_stored_callback_opens_whole(framework, monkeypatch):
    monkeypatch.setattr("support.Task", Task, raising=False)  # Lightning's was pickled with its model
    callback = pickle.loads((STORED / f"{framework}-callback-1.pickle").read_bytes())
    assert (callback.num_classes, callback.ignore, callback.batches) == (4, ["non-finite"], None)
    assert callback.report.findings[0].code == "label-range"
    Job(mlp(), *table()).fit(framework, [callback])
    assert callback.report.checks and not callback.report.findings


def test_a_pickled_report_opens_whole():
    report = pickle.loads((STORED / "report-1.pickle").read_bytes())
    (written,) = json.loads((STORED / "report-1-with-earlier-runs.json").read_text())["earlier_runs"]
    assert report.to_dict() == written | {"class_counts": report.to_dict()["class_counts"]}
    assert "error[label-range]" in str(report)


def test_a_pickled_report_keeps_its_evidence():
    report = pickle.loads((STORED / "report-1-with-evidence.pickle").read_bytes())
    assert report.to_dict() == json.loads((STORED / "report-1-with-evidence.json").read_text())
    assert report.evidence.batch == 3


@unpickles_nets
def test_a_pickled_net_opens_whole_and_trains_on():
    pytest.importorskip("skorch", "1.4", reason="an older skorch cannot read what that one has pickled")
    net = pickle.loads((STORED / "skorch-net-1.pickle").read_bytes())
    callback = dict(net.callbacks_)["sanity"]
    assert (callback.fail_on, callback.report.scanned_rows) == ("warning", 48)
    net.partial_fit(*table(40))
    assert callback.report.scanned_rows == 40
