"""A team's own rules: by import and by entry point, under every adapter."""

import functools
import re
import sys
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support.runs import (
    ROOT,
    Job,
    Stored,
    audited,
    audited_block,
    callback_for,
    cold_python,
    mlp,
    python,
    script,
    table,
)
from torch import nn

from sanity_callbacks import ConfigError, audit, plugin, watch
from sanity_callbacks.cli.main import main
from sanity_callbacks.plugin import Kind, Phase, When, on_call, on_crash, on_step, register
from sanity_callbacks.rules import RULES
from sanity_callbacks.step import registry

PAGE = (ROOT / "docs/custom-rules.md").read_text()
PIXELS, MOUNT = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
TRAINING = """
import torch
model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(12, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
rows = torch.utils.data.TensorDataset(torch.full((8, 3, 2, 2), 255.0), torch.arange(8) % 2)
for x, y in torch.utils.data.DataLoader(rows, 2):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
"""


@pytest.fixture(autouse=True)
def built_in_rules_only(monkeypatch):
    checks, rules = list(registry.CHECKS), dict(RULES)
    monkeypatch.setattr(registry, "_module_of_code", dict(registry._module_of_code))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("acme_rules", None)
    registry.CHECKS[:] = checks
    RULES.clear()
    RULES.update(rules)
    registry.checks_for.cache_clear()
    registry.is_named.cache_clear()


@pytest.fixture
def code():
    return register("acme/test", "A test.")


def load(text, module="acme_rules"):
    exec(text, {"__name__": module})


def pictures(scale):
    x = torch.rand(16, 3, 2, 2).clamp(0.1, 0.9)
    x[:, 0, 0, 0], x[:, 1, 0, 0] = 0, 1
    return Job(nn.Sequential(nn.Flatten(), mlp(inputs=12)), x * scale, table(16)[1])


def install(module_text):
    """A package in the working folder, with the entry point of the page."""
    group, name, module = re.search(r'entry-points."(.*)"]\n(\w+) = "(\w+)"', PAGE).groups()
    (info := Path("acme-1.0.dist-info")).mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[{group}]\n{name} = {module}\n")
    script(module_text, f"{module}.py")


def test_the_page_shows_the_example_and_every_public_name():
    assert (ROOT / "examples/acme_rules.py").read_text().endswith(PIXELS)
    members = [member.name for kind in (When, Kind, Phase) for member in kind]
    assert [name for name in (*plugin.__all__, *members) if name.lower() not in PAGE.lower()] == []


def test_the_example_under_every_adapter(adapter):
    load(PIXELS)
    outcome = audited(pictures(255), adapter)
    assert outcome.error and outcome.finding.code == "acme/pixel-range"
    assert re.fullmatch(r"`batch\[.*]` spans 0 to 255, but our images are in \[0, 1]", outcome.finding.message)
    assert audited(pictures(1), adapter).codes == []
    assert audited(pictures(255), adapter, ignore="acme/pixel-range").codes == []


def test_a_comment_ignores_it():
    load(PIXELS)
    with audit(nn.Identity(), pictures(255).x) as report:  # sanity: ignore[acme/pixel-range]
        pass
    assert report.ignored_findings == {"acme/pixel-range": 1}


def test_ignore_takes_a_code_that_is_not_loaded_but_no_misspelling():
    assert watch(ignore="acme/pixel-rang")
    load(PIXELS)
    assert watch(ignore="acme/other")
    for misspelt in ("acme/pixel-rang", "pixel-range"):
        with pytest.raises(ConfigError, match="did you mean 'acme/pixel-range'"):
            watch(ignore=misspelt)


def test_by_import_under_the_command(capsys):
    script(PIXELS, "acme_rules.py")
    script(f"import acme_rules\n{TRAINING}")
    done = python("-m", "sanity_callbacks", "check", "train.py")
    assert (done.returncode, "error[acme/pixel-range]" in done.stdout) == (1, True), done.stdout
    assert python("-m", "sanity_callbacks", "check", "--ignore", "acme/pixel-range", "train.py").returncode == 0
    assert main(["explain", "acme/pixel-range"]) == 2 and "--import" in capsys.readouterr().err
    assert main(["explain", "--import", "acme_rulez"]) == 2 and "cannot import 'acme_rulez'" in capsys.readouterr().err
    assert main(["explain", "--import", "acme_rules", "acme/pixel-range"]) == 0
    assert capsys.readouterr().out == (
        "## acme/pixel-range\n\nAn image is outside [0, 1]. Our models are trained on pixels divided by 255.\n"
    )


def test_by_entry_point():
    install(PIXELS)
    done = cold_python("-m", "sanity_callbacks", "check", script(TRAINING))
    assert (done.returncode, "error[acme/pixel-range]" in done.stdout) == (1, True), done.stdout
    assert "divided by 255" in cold_python("-m", "sanity_callbacks", "explain", "acme/pixel-range").stdout


def test_a_broken_entry_point_is_listed_and_the_run_goes_on():
    install("import acme_missing")
    done = cold_python("-m", "sanity_callbacks", "check", script(TRAINING))
    assert done.returncode == 2
    assert "the rules of acme (a bug in acme_rules: ModuleNotFoundError: No module named 'acme_missing')" in done.stdout


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ("1 / 0", "<string>:3: ZeroDivisionError"),
        ("yield step.finding('acme/test', None, 'oops', notes=[1.5])", "must be strings"),
        ("yield 'oops'", "must yield `step.finding"),
        ("yield step.finding('label-range', None, 'oops')", "one of its codes"),
        ("yield step.finding('acme/test', None, 'oops', severity='info')", "a known severity"),
    ],
)
def test_a_bug_in_a_check_is_its_authors(code, monkeypatch, body, text):
    monkeypatch.delenv("SANITY_CALLBACKS_RAISE_BUGS")
    load(f"from sanity_callbacks.plugin import *\n@on_step(When.START, codes={code!r})\ndef odd(step): {body}")
    outcome = audited(pictures(1), "loop")
    assert outcome.codes == [] and outcome.skipped.startswith("odd (a bug in ") and text in outcome.skipped


def test_a_wrong_declaration_says_what_is_wrong(code):
    with pytest.raises(ValueError, match="needs a prefix"):
        register("label-range", "Ours.")
    with pytest.raises(ValueError, match="both test_plugin and acme_rules"):
        load("from sanity_callbacks.plugin import *\nregister('acme/test', 'Another.')")
    with pytest.raises(ValueError, match="`register` a rule"):
        on_step(When.START, codes="acme/typo")(lambda step: ())
    with pytest.raises(ValueError, match="`on_step` takes When"):
        on_step(When.AFTER, codes=code)
    for wrong in (When.START, "linear"):
        with pytest.raises(ValueError, match="`on_call` takes When"):
            on_call(wrong, codes=code)
    for name in ("add_", "+", "Linear", "F.linear", [F.linear]):
        with pytest.raises(ValueError, match="no call is named"):
            on_call(When.AFTER, name, codes=code)(lambda step, call: ())
    for decorator in (on_step(When.START, codes=code), on_crash(codes=code)):
        with pytest.raises(TypeError, match="must be a function, not a partial"):
            decorator(functools.partial(print))


def test_a_cell_that_runs_again_replaces_its_rule():
    load(PIXELS)
    load(PIXELS.replace("pixels.high > 1", "pixels.high > 255").replace("An image", "A picture"))
    assert audited(pictures(255), "loop").codes == []
    assert RULES["acme/pixel-range"].summary.startswith("A picture")


def test_the_checks_of_one_factory_all_run(code):
    seen = []
    for name in ("linear", "relu"):
        on_call(When.AFTER, name, codes=code)(lambda step, call: seen.append(call.name))
    audited_block(lambda: mlp()(table()[0]))
    assert seen == ["linear", "relu", "linear"]


def test_the_moments_of_a_step_and_what_they_show(adapter, code):
    job, seen = Job(mlp(), *table()), []

    @on_step(When.START, codes=code)
    @on_step(When.END, codes=code)
    def at_the_ends(step):
        step.state(list).append(step.stage)
        seen.append(list(step.state(list)))

    @on_call(When.BEFORE, "cross_entropy", codes=code)
    @on_call(When.AFTER, "cross_entropy", codes=code)
    def at_the_call(step, call):
        seen.append((step.describe(call.get("target"), "")[:6], call.result is None, job.model in step.modules))

    @on_step(When.LOSS, codes=code)
    def at_the_loss(step):
        yield step.finding(code, None, f"the loss has shape {tuple(step.objective.value.shape)}", severity="remark")

    assert [remark.message for remark in audited(job, adapter).report.remarks] == ["the loss has shape ()"]
    assert seen == [["train"], ("`batch", True, True), ("`batch", False, True), ["train", "train"]]


def test_the_crash_example_under_every_adapter(adapter):
    load(MOUNT)
    dataset, callback = Stored(list(range(4)) * 8), callback_for(adapter)
    dataset.transform = lambda label: open("/acme-data/1.png") if len(dataset.fetched) > 24 else label  # noqa: SIM115
    with pytest.raises(FileNotFoundError) as raised:
        Job(mlp(), dataset).fit(adapter, [callback])
    assert callback.report.codes == ["acme/no-mount"]
    assert raised.value.__notes__[0].startswith("error[acme/no-mount]")


def fail(error):
    raise error


@pytest.mark.parametrize("failing_batch", [0, 3])
@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (lambda out: fail(KeyError("own")), (Kind.PYTHON, Phase.STEP, None)),
        (lambda out: out.histc(bins=0), (Kind.TORCH, Phase.STEP, "histc")),
        (lambda out: fail(torch.OutOfMemoryError("full")), (Kind.OUT_OF_MEMORY, Phase.STEP, None)),
        (
            lambda out: fail(RuntimeError("CUDA error: device-side assert triggered")),
            (Kind.DEVICE_ASSERT, Phase.STEP, None),
        ),
        (
            lambda out: fail(RuntimeError("CUDA error: an illegal memory access")),
            (Kind.DEVICE_FAILURE, Phase.STEP, None),
        ),
        (lambda out: out.relu().add_(1), (Kind.TORCH, Phase.BACKWARD, "backward")),
    ],
)
def test_a_crash_is_seen_once_with_its_kind_and_phase(adapter, code, fault, expected, failing_batch):
    seen, by_default, batches = [], [], iter(range(99))

    @on_crash(codes=code, kind=~Kind(0))
    def note(step, crash):
        seen.append((crash.kind, crash.phase, crash.call and crash.call.name))

    on_crash(codes=code)(lambda step, crash: by_default.append(crash.kind))
    job = Job(mlp(), *table(), lambda out, y: F.cross_entropy(fault(out) if next(batches) == failing_batch else out, y))
    with pytest.raises((KeyError, RuntimeError)):
        job.fit(adapter, [callback_for(adapter)])
    assert seen == [expected]
    assert by_default == [kind for kind in expected[:1] if kind in Kind.PYTHON | Kind.TORCH]


def test_an_out_of_memory_error_keeps_its_type_and_gains_the_finding(adapter, code):
    @on_crash(codes=code, kind=Kind.OUT_OF_MEMORY)
    def advise(step, crash):
        yield step.finding(code, crash.site, "the shared GPUs are small")

    callback = callback_for(adapter)
    with pytest.raises(torch.OutOfMemoryError) as raised:
        Job(mlp(), *table(), lambda out, y: fail(torch.OutOfMemoryError("full"))).fit(adapter, [callback])
    assert (raised.value.args, callback.report.codes) == (("full",), [code])
    assert "the shared GPUs are small" in raised.value.__notes__[0]


def test_the_phases_of_a_plain_loop(code):
    seen = []
    on_crash(codes=code)(lambda step, crash: seen.append(crash.phase))
    weight = nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2).to_sparse()
    works = {
        Phase.COLLATE: lambda: next(iter(torch.utils.data.DataLoader([torch.ones(1), torch.ones(2)], 2))),
        Phase.UPDATE: lambda: torch.optim.Adam([weight]).step(),
        Phase.STEP: lambda: [torch.optim.LBFGS([weight]).step(lambda: 1 / 0) for _ in torch.utils.data.DataLoader([1])],
        Phase.OTHER: lambda: 1 / 0,
    }
    for work in works.values():
        with pytest.raises((RuntimeError, ZeroDivisionError)), watch():
            work()
    assert seen == list(works)


def test_checks_of_one_name_on_two_lines_both_run(code):
    seen = []
    on_step(When.START, codes=code)(lambda step: seen.append("start"))
    on_step(When.END, codes=code)(lambda step: seen.append("end"))
    audited_block(lambda: None)
    assert seen == ["start", "end"]


@pytest.mark.parametrize("when", [When.BEFORE, When.AFTER])
def test_a_remark_stays_a_remark_and_changes_no_other_finding(adapter, code, when):
    def loss(out, y):
        F.mse_loss(out[:, :1], y.float())  # it is only logged, so it is a warning
        out.tanh()
        return F.cross_entropy(out, y)

    on_call(when, "tanh", codes=code)(lambda step, call: step.finding(code, call.site, "seen", "", "a note", "remark"))
    outcome = audited(Job(mlp(), *table(), loss), adapter)
    assert (outcome.error, outcome.finding.code, outcome.finding.severity) == (None, "target-shape", "warning")
    assert [(remark.code, remark.notes) for remark in outcome.report.remarks] == [(code, ("a note",))]


@pytest.mark.parametrize("failing_batch", [0, 3])
@pytest.mark.parametrize(("fault", "codes"), [(lambda out: out.view(7), ["tensor-shape"]), (lambda out: {}[1], [])])
def test_a_remark_on_a_crash_is_shown_beside_the_diagnosis(adapter, code, fault, codes, failing_batch):
    on_crash(codes=code)(lambda step, crash: [step.finding(code, None, "ask the team", severity="remark")])
    batches, callback = iter(range(99)), callback_for(adapter)
    job = Job(mlp(), *table(), lambda out, y: F.cross_entropy(fault(out) if next(batches) == failing_batch else out, y))
    with pytest.raises(RuntimeError if codes else KeyError, match=r"remark\[acme/test]: ask the team"):
        job.fit(adapter, [callback])
    assert callback.report.codes == codes


def test_what_a_check_keeps_is_freed_after_the_second_update(adapter, code):
    kept, is_alive = [], []

    @on_call(When.AFTER, "relu", codes=code)
    def keep(step, call):
        step.state(list).append(copy := call.result.clone())
        kept.append(weakref.ref(copy))

    def loss(out, y):
        is_alive.append(kept[0]() is not None)
        return F.cross_entropy(out, y)

    audited(Job(mlp(), *table(), loss), adapter)
    assert (is_alive[0], is_alive[-1]) == (True, False)
