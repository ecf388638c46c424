"""Two gloo ranks on loopback."""

import json
import re
from pathlib import Path

import pytest
import torch
from support.runs import ROOT, loopback, python

JOBS = [
    ("ddp", False),
    ("ddp_spawn", False),
    *((engine, True) for engine in ("ddp", "accelerate", "trainer", "loop", "fsdp2", "dtensor")),
]
jobs = pytest.mark.parametrize(("engine", "torchrun"), JOBS)


def launch(engine, mode, torchrun, *prefix):
    if engine == "fsdp2" and not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("this torch cannot run FSDP2 on a CPU")
    if engine == "trainer":
        pytest.importorskip("transformers")
    ranks = loopback()
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", ranks["MASTER_ADDR"]]
    launcher += ["--master-port", ranks["MASTER_PORT"]]
    return python(*prefix, *launcher * torchrun, ROOT / "tests/support/ranks.py", engine, mode, env=ranks)


@jobs
def test_healthy_runs_are_bit_identical_and_print_once(engine, torchrun):
    plain, ours = (launch(engine, mode, torchrun) for mode in ("plain", "audited"))
    assert (plain.returncode, ours.returncode) == (0, 0), plain.stdout + ours.stdout
    assert re.search(r"weights \w+", ours.stdout)[0] in plain.stdout
    assert ours.stdout.count("sanity_callbacks: no findings") == (engine not in ("fsdp2", "dtensor"))
    reports = [json.loads(Path(name).read_text()) for name in ("report.json", "report.rank1.json")]
    assert [(report["rank"], report["findings"], report["checks"] > 0) for report in reports] == [
        (0, [], True),
        (1, [], True),
    ]


@jobs
def test_a_fault_on_one_rank_ends_the_job(engine, torchrun):
    done = launch(engine, "faulty", torchrun)
    assert done.returncode != 0
    assert re.search(r"error\[label-range\].*\n.*rank 1\)", done.stdout), done.stdout


@pytest.mark.parametrize(("engine", "torchrun"), JOBS[:6])
def test_check_waits_for_every_rank(engine, torchrun):
    done = launch(engine, "audited", torchrun, "-m", "sanity_callbacks", "check")
    assert (done.returncode, "weights" in done.stdout) == (0, False), done.stdout
    assert Path("report.rank1.json").exists()


@pytest.mark.parametrize(("engine", "torchrun"), [JOBS[0], JOBS[3]])
def test_run_reaches_the_child_processes(engine, torchrun):
    done = launch(engine, "plain", torchrun, "-m", "sanity_callbacks", "run", "--report", "run.json")
    assert done.returncode == 0, done.stdout
    assert json.loads(Path("run.rank1.json").read_text())["batches"]["train"] == 1


def test_check_names_the_rank():
    done = launch("ddp_spawn", "faulty", False, "-m", "sanity_callbacks", "check")
    assert (done.returncode, "rank 1" in done.stdout) == (1, True), done.stdout
