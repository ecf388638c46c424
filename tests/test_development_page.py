"""docs/development.md is true: its examples run, and what it names exists."""

import re

import pytest
import torch
from support.runs import ROOT, loader, mlp, python, script, table

from sanity_callbacks import SanityError
from sanity_callbacks.config.options import Options
from sanity_callbacks.plugin import When

PAGE, PACKAGE = (ROOT / "docs/development.md").read_text(), ROOT / "sanity_callbacks"
RULE, ADAPTER = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


def test_it_lists_every_moment():
    sources = [path.read_text() for path in PACKAGE.rglob("*.py")]
    decorators = {name for text in sources for name in re.findall(r"^def (on_\w+)", text, re.MULTILINE)}
    listed = re.findall(r"^\| `(on_\w+)(?:\(When\.(\w+)\))?`", PAGE, re.MULTILINE)
    assert {decorator for decorator, _ in listed} == decorators
    assert {when for _, when in listed if when} == set(When.__members__)


def test_its_layout_has_every_part_and_its_paths_exist():
    paths = set(re.findall(r"`([\w/]+(?:/|\.py))`", PAGE)) - {"internals.py"}
    assert [path for path in paths if not (ROOT / path).exists() and not (PACKAGE / path).exists()] == []
    assert {part.name for part in PACKAGE.glob("[a-z]*")} - {path.rstrip("/") for path in paths} == {"py.typed"}


def test_its_rule():
    use = f"""
        import sanity_callbacks, torch
        exec({RULE!r}, {{"__name__": "sanity_callbacks.rules.tensors.histograms"}})
        with sanity_callbacks.audit(torch.nn.Identity()):
            torch.ones(3).histc(bins=0)
    """
    assert "error[no-bins]: `histc` got 0 bins" in python(script(use)).stdout


def fit(x, y):
    exec(ADAPTER, names := {"__name__": "tiny"})
    model = mlp()
    names["fit"](model, torch.optim.SGD(model.parameters(), lr=0.1), loader(x, y), Options())


def test_its_adapter_on_a_healthy_run(capsys):
    fit(*table())
    assert capsys.readouterr().out.startswith("sanity_callbacks: no findings on cpu; audited Sequential: first")


def test_its_adapter_on_a_first_batch_finding():
    x, y = table()
    with pytest.raises(SanityError, match=r"(?s)error\[label-range].*pass `first_label=1` to `fit`"):
        fit(x, y + 1)


def test_its_adapter_on_a_later_crash():
    x, y = table()
    y[20] = 9
    with pytest.raises(IndexError, match=r"(?s)error\[label-range].*train batch 2"):
        fit(x, y)
