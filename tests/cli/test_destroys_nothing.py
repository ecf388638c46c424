"""`check` runs a true beginning of the script, and ends it before any harm to a file."""

from pathlib import Path

import pytest
from support.runs import cold_python, python, script
from support.trainings import TRAININGS

HEAD = """
import os, pathlib, pickle, shutil, subprocess, sys, tempfile, numpy, pandas, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
x, y = torch.randn(64, 6), torch.arange(64) % 4
data, calls = TensorDataset(x, y), 0

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(6, 4)
    def forward(self, input, labels=None):
        global calls, model
        calls, model = calls + 1, self
        if calls == 2:
            exec(sys.argv[1])
        scores = self.head(input)
        return scores if labels is None else (nn.functional.cross_entropy(scores, labels),)
"""
LOOP = """
model = Model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def train_epoch(batches):
    for batch in batches:
        optimizer.zero_grad()
        model(*batch)[0].backward()
        optimizer.step()
"""
HARMS = {
    "os.remove('runs/old.pt')": "remove `runs/old.pt`",
    "pathlib.Path('runs/old.pt').unlink()": "remove `runs/old.pt`",
    "shutil.rmtree('runs')": "remove `runs/old.pt`",
    "os.rename('runs', 'backup')": "rename `runs/old.pt`",
    "shutil.copy('train.py', 'runs/old.pt')": "overwrite `runs/old.pt`",
    "open('runs/old.pt', 'w')": "overwrite `runs/old.pt`",
    "torch.save(x, 'runs/old.pt')": "overwrite `runs/old.pt`",
    "tempfile.NamedTemporaryFile(dir='.').close(); shutil.rmtree('runs')": "remove `runs/old.pt`",
    "pandas.DataFrame({'a': [1]}).to_parquet('runs/old.pt')": "overwrite `runs/old.pt`",
    "h5py.File('runs/old.pt', 'a')": "overwrite `runs/old.pt`",
    "subprocess.run(['rm', '-r', 'runs'])": "run `rm -r runs`",
    "torch.save(model.state_dict(), 'new.pt')": "save weights to `new.pt`",
    "torch.save({'epoch': 1, 'net': model}, open('new.pt', 'wb'))": "save weights to `new.pt`",
    "pickle.dump(model, open('new.pt', 'wb'))": "save weights to `new.pt`",
    "import safetensors.torch as st; st.save_file(model.state_dict(), 'new.pt')": "save weights to `new.pt`",
}


def files():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.name != "train.py"}


def check(text, action="pass", python=python):
    Path("runs").mkdir()
    Path("runs/old.pt").write_bytes(b"the only copy")
    return python("-m", "sanity_callbacks", "check", script(HEAD + text), action)


LIBRARIES = {"safetensors": "safetensors", "h5py": "h5py", "parquet": "pyarrow"}
UNTOUCHED = {"runs/old.pt": b"the only copy"}


@pytest.mark.parametrize("action", HARMS)
def test_a_harm_before_the_second_update_is_named(action):
    needed = [name for word, name in LIBRARIES.items() if word in action and pytest.importorskip(name)]
    done = check("".join(f"import {name}\n" for name in needed) + TRAININGS["loop"], action)
    assert (done.returncode, HARMS[action] in done.stdout, files()) == (2, True, UNTOUCHED), done.stdout


LATE_IMPORTS = {
    "h5py": "import h5py; h5py.File('runs/old.pt', 'w')",
    "pyarrow": "import pyarrow, pyarrow.parquet as pq; pq.write_table(pyarrow.table({'a': [1]}), 'runs/old.pt')",
    "safetensors": "import safetensors.numpy as st; st.save_file({'a': numpy.ones(2)}, 'runs/old.pt')",
}


@pytest.mark.parametrize("library", LATE_IMPORTS)
def test_a_writer_that_is_imported_where_it_is_used(library):
    pytest.importorskip(library)
    done = check(TRAININGS["loop"], LATE_IMPORTS[library], cold_python)
    assert (done.returncode, files()) == (2, UNTOUCHED), done.stdout


@pytest.mark.parametrize("action", ["os.remove('runs/old.pt')", "torch.save(model.state_dict(), 'new.pt')"])
def test_under_every_adapter(adapter, action):
    done = check(TRAININGS[adapter], action)
    assert (done.returncode, HARMS[action] in done.stdout, files()) == (2, True, UNTOUCHED), done.stdout


def test_what_destroys_nothing_ends_nothing(adapter):
    actions = [
        "best = {name: weight.clone() for name, weight in model.state_dict().items()}",
        "torch.save(x, 'sample.pt'); torch.save(x + 1, 'sample.pt')",
        "numpy.save('draft.npy', x.numpy()); os.replace('draft.npy', 'sample.npy')",
        "os.makedirs('scratch'); open('scratch/a', 'w').close(); shutil.rmtree('scratch')",
        "open('runs/old.pt', 'ab').close()",
        "tempfile.TemporaryFile(dir='runs').close()",
    ]
    done = check(TRAININGS[adapter], "\n".join(actions))
    assert (done.returncode, sorted(files())) == (0, ["runs/old.pt", "sample.npy", "sample.pt"]), done.stdout


def test_a_harm_after_the_second_update_only_ends_the_run():
    done = check(LOOP + "train_epoch(DataLoader(data, 32))\nshutil.rmtree('runs')")
    assert (done.returncode, files()) == (0, UNTOUCHED), done.stdout


def test_no_epoch_is_cut_so_that_later_code_runs():
    evaluation = "print('the epoch is over')\nwith torch.no_grad():\n    model.eval()(x, y)"
    done = check(f"{LOOP}train_epoch(DataLoader(data, 8))\n{evaluation}")
    assert done.returncode == 0 and "the epoch is over" not in done.stdout, done.stdout
    assert "the evaluation" in done.stdout


def test_before_the_first_step_the_script_does_as_it_likes():
    done = check("shutil.rmtree('runs')" + TRAININGS["loop"])
    assert (done.returncode, files()) == (0, {}), done.stdout


@pytest.mark.parametrize(("mending", "status"), [("label", 1), ("[0, 1, 2, 3][label]", 1), ("min(label, 3)", 0)])
def test_a_suspect_row_is_loaded_to_settle_it(mending, status):
    rows = f"""
class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.labels = [9 if row == 50 else row % 4 for row in range(64)]
    def __len__(self):
        return 64
    def __getitem__(self, row):
        label = self.labels[row]
        print("loads", row, "in", "the script" if os.getpid() == script else "another process")
        return x[row], {mending}
script = os.getpid()
"""
    done = check(rows + LOOP + "train_epoch(DataLoader(Rows(), 8))")
    assert (done.returncode, "loads 50 in the script" in done.stdout) == (status, True), done.stdout
    assert ("label-range" in done.stdout) == bool(status)
