import codecs
from pathlib import Path

import lightning
import pytest
import pytorch_lightning
from support.runs import QUIET, Job, Task, audited, loader, mlp, table, trainer

from sanity_callbacks import ConfigError, SanityError, audit
from sanity_callbacks.config.options import DEFINITIONS, Options
from sanity_callbacks.config.settings import Settings, settle
from sanity_callbacks.lightning import SanityCallback
from sanity_callbacks.session.callback import rule_codes

OWN, SHARED = Path("sanity_callbacks.toml"), Path("pyproject.toml")
CLEAN = 'num_classes = 7\nignore = ["label-range"]\n'


def settled(**options):
    return settle(Options(**options), rule_codes)


def test_every_option_is_settled():
    assert Settings._fields == tuple(DEFINITIONS)


@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
        lambda text: text.encode("utf-16-le"),
        lambda text: text.replace("_", "-").encode(),
        lambda text: text.replace("label-range", "LABEL_Range").encode(),
        lambda text: text.replace('["label-range"]', '"label-range"').encode(),
    ],
)
@pytest.mark.parametrize(
    ("path", "header"),
    [
        (OWN, ""),
        (OWN, "[tool.sanity_callbacks]\n"),
        (OWN, "[sanity_callbacks]\n"),
        (SHARED, "[tool.sanity_callbacks]\n"),
    ],
)
def test_files_as_people_save_them(save, path, header):
    path.write_bytes(save(header + CLEAN))
    assert (settled().num_classes, settled().ignore) == (7, ("label-range",))


@pytest.mark.parametrize(
    "text",
    [
        "[tool]\nsanity_callbacks = {num_classes = 7}",
        "[Tool.Sanity_Callbacks]\nnum_classes = 7",
        "tool.sanity_callbacks.num_classes = 7",
        '[ tool . "sanity-callbacks" ]\nnum_classes = 7',
    ],
)
def test_other_ways_to_write_the_table(text):
    SHARED.write_text(text)
    assert settled().num_classes == 7


def test_the_nearest_file_that_is_ours_wins(monkeypatch):
    Path("a/b").mkdir(parents=True)
    OWN.write_text('batches = 2\nreport_path = "out.json"')
    SHARED.write_text("[tool.sanity_callbacks]\nbatches = 3")
    Path("a/pyproject.toml").write_text('[project]\ndependencies = ["sanity-callbacks"]')
    top = Path.cwd()
    monkeypatch.chdir("a/b")
    assert (settled().batches, settled().report_path) == (2, str(top / "out.json"))
    monkeypatch.setenv("SANITY_CALLBACKS_CONFIG", str(top / SHARED))
    assert settled().batches == 3


def test_precedence(monkeypatch):
    OWN.write_text("enabled = false\nbatches = 2")
    assert (settled().enabled, settled(enabled=True).enabled, settled(enabled=True, batches=5).batches) == (
        False,
        True,
        5,
    )
    monkeypatch.setenv("SANITY_CALLBACKS", "1")
    assert (settled().enabled, settled(enabled=False).enabled) == (True, False)
    monkeypatch.setenv("SANITY_CALLBACKS", "0")
    OWN.write_text("broken")
    assert not settled(enabled=True).enabled
    monkeypatch.setenv("SANITY_CALLBACKS", "maybe")
    with pytest.raises(ConfigError, match="SANITY_CALLBACKS must be 0 or 1"):
        settled()


@pytest.mark.parametrize(
    ("path", "content", "text"),
    [
        (OWN, "num_clases = 3", "unknown option 'num_clases'; did you mean 'num_classes'"),
        (OWN, 'enabled = true\nignore = ["label-rnage"]', "'ignore'.*did you mean 'label-range'"),
        (OWN, 'enabled = "yes"', "'enabled' must be true or false"),
        (OWN, "enabled = True", "not valid TOML.*enabled = True"),
        (OWN, "enabeld = true", "did you mean 'enabled'"),
        (OWN, "enabled = true\nnum-classes = 3\nnum_classes = 4", "given twice"),
        (OWN, "batches = 2\n[tool.sanity_callbacks]\nenabled = true", "'batches' is outside the table"),
        (OWN, "enabled = true\nignore = " + "[" * 5000, "not valid TOML"),
        (OWN, "#" * 1_000_001, "larger than 1 MB"),
        (OWN, "enabled = true\n# caf\xe9".encode("latin-1"), "line 2 is neither UTF-8 nor UTF-16"),
        (SHARED, "[tool.sanity_callback]\nenabled = true", r"did you mean \[tool.sanity_callbacks\]"),
        (SHARED, "[tools.sanity_callbacks]\nenabled = true", r"did you mean \[tool.sanity_callbacks\]"),
        (SHARED, "[sanity_callbacks]\nenabled = true", r"must be named \[tool.sanity_callbacks\]"),
        (SHARED, "[tool.sanity_callbacks]\n[tool.sanity-callbacks]", "more than one table"),
        (SHARED, "[tool.sanity_callbacks]\nenabled = ", "not valid TOML"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_config(path, content, text):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(ConfigError, match=f"{path}: .*{text}"):
        settled()
    with pytest.raises(ConfigError):
        trainer()


def test_a_bad_value_in_an_idle_file_waits_for_an_audit():
    OWN.write_text("batches = 0")
    assert trainer().callbacks == []
    with pytest.raises(ConfigError, match="'batches' must be at least 1"):
        trainer(SanityCallback()).fit(Task(mlp()), loader(*table()))


@pytest.mark.parametrize(
    ("content", "enabled"),
    [
        ("[tool.sanity_callbacks]\nenabled = false\n[tool.other]\nenabled = true", False),
        ("[tool.other]\nenabled = true\n[tool.sanity-callbacks]\nrehearse-gpu = true # enabled = true", False),
        ("[tool.other]\nenabled = false\n[tool.sanity_callbacks]\nenabled = true", True),
        ('[tool.sanity_callbacks]\nignore = [\n  "non-finite",\n]\n"enabled" = true', True),
        ('[tool.sanity_callbacks]\nreport_path = """a\n[b]\n"""\nenabled = true', True),
        ('[tool.sanity_callbacks]\nreport_path = "#1.json"\n\n# [old]\nEnabled=true', True),
        ("[tool]\nsanity_callbacks = { enabled = true }", True),
        ("tool.sanity_callbacks.enabled = true", True),
    ],
)
def test_only_our_own_table_enables(content, enabled):
    SHARED.write_text(content)
    assert len(trainer().callbacks) == enabled


def test_a_named_file_that_is_missing(monkeypatch):
    monkeypatch.setenv("SANITY_CALLBACKS_CONFIG", "nowhere.toml")
    with pytest.raises(ConfigError, match=r"nowhere\.toml \(named by SANITY_CALLBACKS_CONFIG\)"):
        settled()


@pytest.mark.parametrize(
    "content",
    [
        b"[[[ not toml",
        b"\xff\xfe\xfd",
        b"#" * 2_000_000,
        b"# [tool.sanity_callbacks]\n= broken",
        b"[tool.sanity]\n= broken",
        b'[tool.poetry.dependencies]\nsanity-callbacks = "*"\n= broken',
        b'[tool.uv.sources]\nsanity-callbacks = { path = ".." }',
    ],
    ids=lambda content: str(content[:20]),
)
def test_a_pyproject_that_is_not_ours(content):
    SHARED.write_bytes(content)
    assert trainer().callbacks == []


def test_the_file_reaches_callbacks_and_audit(framework):
    OWN.write_text("num_classes = 7")
    assert audited(Job(mlp(), *table()), framework).codes == ["num-classes"]
    assert audited(Job(mlp(), *table()), framework, num_classes=4).codes == []
    with pytest.raises(SanityError, match="`num_classes` is 7"), audit(mlp(), [None, table()[1] + 9], target="1"):
        pass


@pytest.mark.parametrize("namespace", [lightning.pytorch, pytorch_lightning])
def test_every_trainer_gets_one_callback(namespace):
    def attached(*own):
        return namespace.Trainer(callbacks=list(own), accelerator="cpu", **QUIET).callbacks

    OWN.write_text("batches = 2")
    assert attached() == []
    OWN.write_text("enabled = true")
    assert [type(callback) for callback in attached()] == [SanityCallback]
    own = SanityCallback()
    assert attached(own) == [own]


def test_a_callback_added_later_replaces_the_automatic_one():
    OWN.write_text("enabled = true")
    run, own = trainer(), SanityCallback()
    run.callbacks.append(own)
    run.fit(Task(mlp()), loader(*table()))
    assert run.callbacks == [own] and own.report.checks
