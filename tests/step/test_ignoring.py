"""Ignore comments, and `per_file_ignores`."""

import runpy
from pathlib import Path

import pytest
import torch.nn.functional as F
from support.runs import Job, audited, audited_block, callback_for, mlp, script, table

from sanity_callbacks import ConfigError, audit

IGNORE = "# sanity: ignore[wrong-activation]"
CALL = "F.cross_entropy(out.softmax(1), y)"


def outcome_with(body, path="losses.py", **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    path = Path(path).absolute()
    path.write_text("import torch.nn.functional as F\ndef loss(out, y):\n    " + body.replace("\n", "\n    ") + "\n")
    model, (x, y), loss = mlp(), table(), runpy.run_path(str(path))["loss"]
    return audited_block(lambda: loss(model(x), y).backward(), model, **options)


@pytest.mark.parametrize(
    "body",
    [
        f"return {CALL}  {IGNORE}",
        f"return F.cross_entropy(\n    out.softmax(1), y\n)  {IGNORE}",
        f"return F.cross_entropy(\n    out.softmax(1),  {IGNORE}\n    y,\n)",
        f"return (  {IGNORE}\n    1\n    + {CALL}\n)",
        f"return (\n    {IGNORE}\n    {CALL}\n)",
        f"return {CALL} \\\n    + 1  {IGNORE}",
        f"if (\n    loss := {CALL}\n) > 0:  {IGNORE}\n    return loss",
        f"return {CALL}  # type: ignore  #Sanity:ignore [non_finite WRONG_ACTIVATION]  since it is tested",
    ],
)
def test_a_comment_counts_on_any_line_of_its_statement(body):
    outcome = outcome_with(body)
    assert (outcome.codes, outcome.report.ignored_findings) == ([], {"wrong-activation": 1})


@pytest.mark.parametrize(
    "body",
    [
        f"y = y + 0  {IGNORE}\nreturn {CALL}",
        f"loss = {CALL}\nreturn loss  {IGNORE}",
        f"{IGNORE}\nreturn {CALL}",
        f"if True:  {IGNORE}\n    return {CALL}",
        f"if (loss := {CALL}) > 0:\n    return loss  {IGNORE}",
        f"return {CALL} + len('{IGNORE}')",
        f"return {CALL}  # sanity: ignore[non-finite, acme/not-loaded]",
    ],
)
def test_a_comment_reaches_no_other_statement_or_code(body):
    assert "ignore comment" not in "".join(outcome_with(body).finding.notes)


@pytest.mark.parametrize(
    ("comment", "note"),
    [
        ("ignore[wrong-activaton]", "unknown code 'wrong-activaton'; did you mean 'wrong-activation'?"),
        ("ignore[E501]", "unknown code 'e501'; this finding's is 'wrong-activation'"),
        ("ignore", "needs the code in brackets: `# sanity: ignore[wrong-activation]`"),
        ("ignore(wrong-activation)", "needs the code in brackets: `# sanity: ignore[wrong-activation]`"),
    ],
)
def test_a_comment_that_names_no_rule_is_pointed_out(comment, note):
    outcome = outcome_with(f"return F.cross_entropy(\n    out.softmax(1), y\n)  # sanity: {comment}")
    assert outcome.finding.notes[-1].endswith(note) and note in outcome.warned[0]


def test_a_remark_points_it_out_in_its_one_line():
    def loss(out, y):
        return F.cross_entropy(out, y)  # sanity: ignore[one-clas]

    x, y = table()
    (remark,) = audited(Job(mlp(), x, y * 0, loss), "lightning").report.remarks
    assert "did you mean 'one-class'?" in remark.message


def configure(patterns, folder="."):
    script(f"[tool.sanity_callbacks.per-file-ignores]\n{patterns}", f"{folder}/pyproject.toml")


@pytest.mark.parametrize(
    ("pattern", "is_ignored"),
    [
        *((one, True) for one in ("src/old/losses.py", "./src/old/losses.py", "losses.py", "loss*.py", "src/*")),
        *(
            (one, True)
            for one in (
                "src/**/*.py",
                "**/src/old/**/losses.py",
                "**/{new,old}/*",
                "src/old/",
                "!lib/*",
                "[^x]osses.py",
            )
        ),
        *((one, False) for one in ("old/losses.py", "src/new/*", "osses.py", "!src/**.py", "src/ol")),
    ],
)
def test_patterns_are_read_as_ruffs_are(pattern, is_ignored):
    configure(f'"{pattern}" = ["wrong-activation"]')
    report = outcome_with(f"return {CALL}", "src/old/losses.py").report
    assert (bool(report.findings), bool(report.ignored_findings)) == (not is_ignored, is_ignored)


def test_patterns_start_at_the_config_file_and_name_only_their_codes(monkeypatch):
    Path("my [project]/jobs").mkdir(parents=True)
    configure('"old/*" = "wrong_activation"\n"jobs/*" = ["non-finite"]\n"vendored/*" = ["ALL"]', "my [project]")
    monkeypatch.chdir("my [project]/jobs")
    found = [outcome_with(f"return {CALL}", f"{folder}/a.py").codes for folder in ("../old", "../vendored", "old")]
    assert found == [[], [], ["wrong-activation"]]


def test_patterns_in_code_start_at_the_working_directory(adapter):
    def loss(out, y):
        return F.cross_entropy(out.softmax(1), y)

    assert audited(Job(mlp(), *table(), loss), adapter, per_file_ignores={__file__: "wrong-activation"}).codes == []
    assert outcome_with(f"return {CALL}", "old/a.py", per_file_ignores={Path("old"): ["wrong-activation"]}).codes == []


@pytest.mark.parametrize(
    ("patterns", "text"),
    [
        ('"a.py" = ["wrong-activaton"]', "did you mean 'wrong-activation'"),
        ('train.py = ["wrong-mode"]', "put a pattern that has a dot in quotes"),
        ('"a.py" = []\nignore = ["wrong-mode"]', "has the option 'ignore' among its patterns"),
        ('"a.py" = 3', "a rule code or a list"),
    ],
)
def test_a_wrong_table(patterns, text):
    configure(patterns)
    with pytest.raises(ConfigError, match=text), audit(mlp()):
        pass


def test_a_table_outside_ours_and_a_list_are_refused():
    with pytest.raises(ConfigError, match="must map file patterns to rule codes"):
        callback_for("loop", per_file_ignores=["a.py"])
    script('[tool.sanity_callbacks]\n[per-file-ignores]\n"a.py" = "wrong-mode"', "sanity_callbacks.toml")
    with pytest.raises(ConfigError, match="'per-file-ignores' is outside the table"), audit(mlp()):
        pass
