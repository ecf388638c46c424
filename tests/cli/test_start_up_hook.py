"""The hook that every Python of the environment runs, in an environment that holds nothing else."""

import shutil
import venv
from pathlib import Path

import pytest
from support.runs import ROOT, execute, script

import _sanity_callbacks_hook as hook
from sanity_callbacks.config import search, settings
from sanity_callbacks.outputs import run_marker

MODULES = "import sys; print(*sorted(sys.modules))"


@pytest.fixture
def site(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv.create("env", symlinks=True)
    (folder,) = Path("env").glob("lib/*/site-packages")
    for file in ("sanity_callbacks.pth", "_sanity_callbacks_hook.py"):
        shutil.copy(ROOT / file, folder)
    return folder


def output(program, **variables):
    done = execute("env/bin/python", "-c", program, env=variables)
    assert done.returncode == 0, done.stdout
    return done.stdout


def test_it_loads_nothing_but_itself(site):
    hooked = set(output(MODULES).split())
    (site / "sanity_callbacks.pth").write_text("# Python loads a codec to read any such file.")
    assert hooked - set(output(MODULES).split()) == {"_sanity_callbacks_hook"}


@pytest.mark.parametrize(("switch", "finders"), [("", 1), ("0", 0), ("Off", 0)])
def test_the_switch_disables_it(site, switch, finders):
    assert output("import sys; print(sys.meta_path)", SANITY_CALLBACKS=switch).count("ImportWatcher") == finders


@pytest.mark.parametrize("broken", ["_sanity_callbacks_hook.py", "sanity_callbacks.py"])
def test_a_broken_install_breaks_no_import(site, broken):
    script("raise RuntimeError('broken')", site / broken)
    script("print('skorch is loaded')", site / "skorch.py")
    assert output("import skorch") == "skorch is loaded\n"


def test_its_names_are_the_packages():
    assert (hook.SWITCH_VARIABLE, hook.FLAGS_VARIABLE) == (search.SWITCH_VARIABLE, settings.FLAGS_VARIABLE)
    assert hook.MARKER_VARIABLE == run_marker.MARKER_VARIABLE


@pytest.mark.parametrize("word", hook.OFF_WORDS)
def test_its_words_for_off_are_the_packages(word, monkeypatch):
    monkeypatch.setenv(search.SWITCH_VARIABLE, word)
    assert settings.switch() is False
