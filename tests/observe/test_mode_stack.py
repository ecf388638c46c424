"""Torch's stack of function modes stays the user's, and the compiler takes up none of our frames."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from support.loops import learner, update
from support.runs import CLASSES, FEATURES, Job, Net, Watching, audited, loader, mlp, outcome_of, seed, table
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from sanity_callbacks import audit, watch
from sanity_callbacks.observe.observer import Observer


class Counting(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.linears = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.linears += function is F.linear
        return function(*args, **kwargs or {})


def users_modes():
    return [type(mode).__name__ for mode in _get_current_function_mode_stack() if not isinstance(mode, Observer)]


def training(around_the_model, around_the_update, around_the_fetch):
    """Gives the user's modes at each point of a loop whose parts run inside these blocks."""
    (model, optimizer), batches, seen = learner(), iter(loader(*table())), []
    for _ in range(4):
        with around_the_fetch:
            x, y = next(batches)
            seen.append(users_modes())
        with around_the_model:
            scores = model(x)
            seen.append(users_modes())
        seen.append(users_modes())
        with around_the_update:
            update(optimizer, F.cross_entropy(scores.softmax(1), y))
            seen.append(users_modes())
    return seen


@pytest.mark.parametrize("part", range(3))
@pytest.mark.parametrize("block", [Counting, lambda: torch.device("cpu")], ids=["own", "device"])
def test_a_step_may_open_and_end_inside_a_mode(part, block):
    def run():
        blocks = [block() if at == part else contextlib.nullcontext() for at in range(3)]
        return training(*blocks), getattr(blocks[part], "linears", None), users_modes()

    def run_watched():
        with watching:
            results.append(run())

    watching, results = Watching(), []
    assert outcome_of(watching, run_watched).codes == ["wrong-activation"]
    assert results == [run()]


def test_a_dry_run_on_the_meta_device_ends_with_its_block():
    with watch() as report:
        with torch.device("meta"):
            model, optimizer = learner()
            for _ in range(3):
                update(optimizer, model(torch.zeros(2, FEATURES)).sum())
        model, optimizer = learner()
        for x, y in loader(*table()):
            update(optimizer, F.cross_entropy(model(x), y))
    assert (model[0].weight.device.type, report.codes, report.batches) == ("cpu", [], {"train": 1})
    assert report.scanned_rows


@pytest.fixture
def default_device():
    """Torch 2.6 cannot tell its default device once that has been set to None."""
    yield
    torch.set_default_device(None)
    del torch._GLOBAL_DEVICE_CONTEXT.device_context


def test_the_default_device_may_change_within_a_step(adapter, default_device):
    def forward(m, x):
        torch.set_default_device("meta")
        devices.append(torch.zeros(1).device.type)
        torch.set_default_device(None)
        devices.append(torch.zeros(1).device.type)
        return m.head(x).softmax(1)

    devices = []
    assert audited(Job(Net(forward, head=mlp()), *table()), adapter).codes == ["wrong-activation"]
    assert devices == ["meta", "cpu"] * 6


def test_a_default_device_that_is_set_in_the_block_outlasts_it(default_device):
    with audit(model := mlp()):
        model(table()[0])
        torch.set_default_device("meta")
    assert (torch.zeros(1).device.type, users_modes()) == ("meta", ["DeviceContext"])


def test_a_mode_around_a_whole_fit_sees_what_it_would_have(adapter):
    def linears(run):
        with Counting() as mode:
            run(Job(mlp(), *table()))
            assert _get_current_function_mode_stack() == [mode]
        return mode.linears

    assert linears(lambda job: audited(job, adapter)) == linears(lambda job: job.fit(adapter, [])) == 12


def compiling(part, block):
    """Gives the weights, and the files of the code that the compiler was handed."""
    seed()
    torch.compiler.reset()
    model, files = mlp(), []
    optimizer = torch.optim.Adam(model.parameters())

    def backend(graph, inputs):
        files.append(torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().f_code.co_filename)
        return graph.forward

    def compiled(name, function):
        return torch.compile(function, backend=backend) if name == part else function

    forward, step = compiled("model", model), compiled("step", lambda: optimizer.step())
    whole = compiled("whole", lambda x, y: (F.cross_entropy(forward(x), y).backward(), step(), optimizer.zero_grad()))
    with block:
        for _ in range(4):
            whole(torch.randn(8, FEATURES), torch.arange(8) % CLASSES)
    return model[0].weight, files


@pytest.mark.parametrize("part", ["model", "step", "whole"])
def test_the_compiler_takes_up_no_frame_of_ours(part):
    (plain, _), (weight, files) = compiling(part, contextlib.nullcontext()), compiling(part, watch())
    assert files and torch.equal(weight, plain)
    if part == "whole" and torch.__version__ < "2.7":
        pytest.skip("this torch cannot keep its compiler out of a frame's callees")
    assert [file for file in files if "sanity_callbacks" in file] == []
