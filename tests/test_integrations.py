import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from support.runs import ROOT, execute, loopback, python, warm_programs

from sanity_callbacks.config.options import DEFINITIONS

SET_UPS = {
    "lightning_cli": ("python train.py fit --config config.yaml", "--model.outputs 9"),
    "hydra_lightning": ("python train.py", "model.outputs=9"),
    "hydra_skorch": ("python train.py", "outputs=9"),
    "pyproject_switch": ("python train.py", "9"),
    "skorch_switch": ("python train.py", "9"),
    "hf_trainer": ("python train.py", "9"),
    "plain_loop": ("sanity-callbacks run train.py", "9"),
    "tracker": ("python train.py", "9"),
    "ci_gate": ("./gate.sh", "9"),
    "torchrun": ("./launch.sh", "9"),
}


def run(folder, command):
    if folder == "hf_trainer":
        pytest.importorskip("transformers")
    if folder == "tracker":
        pytest.importorskip("tensorboard")
    shutil.copytree(ROOT / "integrations", ".", dirs_exist_ok=True)
    os.chdir(folder)
    ranks = loopback()
    path = os.pathsep.join([str(warm_programs()), os.environ["PATH"]])
    return execute(*command.split(), env=ranks | {"PATH": path, "PORT": ranks["MASTER_PORT"]})


def texts_on_the_board():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator("runs/lightning_logs/version_0").Reload()
    latest = {tag: events.Tensors(tag)[-1].tensor_proto for tag in events.Tags()["tensors"]}
    return {tag.removesuffix("/text_summary"): text.string_val[0].decode() for tag, text in latest.items()}


def test_every_folder_is_run_and_listed():
    assert {path.name for path in (ROOT / "integrations").glob("[a-z]*/") if path.is_dir()} == set(SET_UPS)
    listing = (ROOT / "integrations/README.md").read_text()
    assert all(f"`{healthy}` | `{fault}`" in listing for healthy, fault in SET_UPS.values())


def test_a_clone_needs_no_symbolic_links():
    assert [path for path in (ROOT / "integrations").rglob("*") if path.is_symlink()] == []


@pytest.mark.parametrize("folder", SET_UPS)
def test_healthy(folder):
    done = run(folder, SET_UPS[folder][0])
    assert done.returncode == 0, done.stdout
    assert done.stdout.count("sanity_callbacks: no findings") == 1, done.stdout
    if folder.startswith("hydra"):
        assert next(Path().rglob("train.log")).read_text().count("no findings") == 1
    if folder == "tracker":
        assert "no findings" in texts_on_the_board()["sanity/summary"]
    if folder == "torchrun":
        assert [json.loads(path.read_text())["rank"] for path in sorted(Path("reports").iterdir())] == [0, 1]
    if folder == "ci_gate":
        assert "may be submitted" in done.stdout
        assert not list(Path().rglob("*.ckpt"))


@pytest.mark.parametrize("folder", SET_UPS)
def test_with_a_fault(folder):
    done = run(folder, " ".join(SET_UPS[folder]))
    assert done.returncode == 1
    assert "error[label-range]: target contains class 9" in done.stdout
    if folder.startswith("hydra"):
        assert done.stdout.count("error[label-range]") == 1
    if folder == "tracker":
        texts = texts_on_the_board()
        assert texts["sanity/error/label-range"].startswith("    error[label-range]: target contains class 9")
        assert "1 finding (label-range)" in texts["sanity/summary"]
    assert "may be submitted" not in done.stdout


def test_print_config_shows_the_options_as_given():
    printed = run("lightning_cli", SET_UPS["lightning_cli"][0] + " --print_config").stdout
    assert all(re.search(rf"^ +{name}:", printed, re.MULTILINE) for name in DEFINITIONS), printed
    assert "fail_on: warning" in printed
    assert "batches: null" in printed


@pytest.mark.parametrize(
    ("example", "code"),
    [
        ("digits_lightning", "label-range"),
        ("digits_skorch", "target-dtype"),
        ("rehearse_gpu", "tensor-device"),
        ("digits_loop", "stale-gradient"),
        ("late_crash", "label-range"),
        pytest.param(
            "out_of_memory", "out-of-memory", marks=pytest.mark.skipif(sys.platform != "linux", reason="rlimit")
        ),
    ],
)
def test_example(example, code):
    done = python(ROOT / "examples" / f"{example}.py")
    assert done.returncode == 0, done.stdout
    assert done.stdout.count(f"[{code}]") == 1
    assert "sanity_callbacks: no findings" in done.stdout
    assert float(re.findall(r"accuracy: ([\d.]+)", done.stdout)[-1]) > 0.9


def test_the_example_of_a_late_nan():
    done = python(ROOT / "examples/late_nan.py")
    assert (done.returncode, re.findall(r"(\w+)\[non-finite\]", done.stdout)) == (0, ["warning", "error"]), done.stdout
    assert '`audit_batch="21-22"`' in done.stdout and "the backward of `torch.sqrt`" in done.stdout
    assert float(re.findall(r"accuracy: ([\d.]+)", done.stdout)[-1]) > 0.9


def test_the_example_of_a_suspect_row():
    done = python(ROOT / "examples/suspect_row.py")
    told = re.findall(r"(\w+)\[label-range\]", done.stdout)
    assert (done.returncode, told) == (0, ["remark", "error"]), done.stdout
    assert "remarks left at the end: 0" in done.stdout and "is row 1011 of the dataset" in done.stdout
