"""The docs, the layering, and what earlier releases stored."""

import ast
import json
import pickle
import re
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from skorch import NeuralNetClassifier
from support import ACCELERATOR, ROOT, Job, mlp, python, table
from torch import nn

from sanity_callbacks import Report, SanityError, SanityWarning, audit
from sanity_callbacks.options import DEFINITIONS
from sanity_callbacks.rules import RULES, pages
from sanity_callbacks.skorch import SanityCallback

PACKAGE, STORED = ROOT / "sanity_callbacks", ROOT / "tests/stored"


def test_the_rules_page_is_current():
    assert (ROOT / "docs/rules.md").read_text() == pages.manual(), "run `make docs`"


@pytest.mark.parametrize("code", RULES)
def test_each_rules_example(code):
    rule = RULES[code]
    if "device" in code and ACCELERATOR is None:
        pytest.skip("needs a second device")
    for text, expected in ((rule.failing, [code]), (rule.fixed, [])):
        names = {"torch": torch, "nn": nn, "F": F, "np": np, "pd": pd, "device": ACCELERATOR}
        names |= {"NeuralNetClassifier": NeuralNetClassifier, "SanityCallback": SanityCallback}
        exec(f"{pages.PREAMBLE}\n{rule.setup}", names)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SanityWarning)
            try:
                with audit(names["model"], (names["x"], names["y"]), enabled="net" not in names) as report:
                    exec(text, names)
            except SanityError as error:
                report = error.report
        assert [finding.code for finding in report.findings] == expected


def test_the_configuration_page_gives_every_option_once():
    rows = re.findall(r"^\| `([a-z_]+)` \|", (ROOT / "docs/configuration.md").read_text(), re.MULTILINE)
    assert rows == list(DEFINITIONS)


def test_links_in_the_docs_lead_somewhere():
    links = [
        page.parent / target
        for page in (ROOT / "README.md", *(ROOT / "docs").iterdir())
        for target in re.findall(r"\]\(([\w./-]+[./][\w./-]*)[)#]", page.read_text())
    ]
    assert links and [link for link in links if not link.exists()] == []


def test_only_the_adapters_import_a_framework():
    importers = set()
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            names += [node.module] if isinstance(node, ast.ImportFrom) else []
            if {name.partition(".")[0] for name in names} & {"lightning", "pytorch_lightning", "skorch"}:
                importers.add(path.name)
    assert importers == {"lightning_namespaces.py", "skorch.py"}


def test_a_missing_framework_names_the_extra(framework):
    hide = "import sys; sys.modules.update(lightning=None, pytorch_lightning=None, skorch=None, numpy=None)"
    done = python("-c", f"{hide}; from sanity_callbacks import audit; import sanity_callbacks.{framework}")
    assert re.search(rf"ImportError: .*sanity-callbacks\[{framework}\]", done.stdout), done.stdout


def test_a_stored_report_opens_whole():
    stored = json.loads((STORED / "report-1.json").read_text())
    assert Report.from_dict(stored).to_dict() == stored
    with pytest.raises(ValueError, match="format version is 99"):
        Report.from_dict(stored | {"version": 99})


def test_a_stored_callback_opens_whole(framework):
    callback = pickle.loads((STORED / f"{framework}-callback-1.pickle").read_bytes())
    assert (callback.num_classes, callback.ignore, callback.batches) == (4, ["non-finite"], None)
    assert callback.report.findings[0].code == "label-range"
    Job(mlp(), *table()).fit(framework, [callback])
    assert callback.report.checks and not callback.report.findings
