"""A report as text and as HTML."""

from dataclasses import replace
from html.parser import HTMLParser

import pytest

from sanity_callbacks import Finding, Report
from sanity_callbacks.report import Skipped
from sanity_callbacks.report.contents import FirstStep
from sanity_callbacks.report.facts import LossFacts, ModelFacts, TensorFacts
from sanity_callbacks.report.summary_line import summary

STEP = FirstStep(
    "train",
    [
        TensorFacts('batch["pixels"]', (32, 3, 8, 8), "float32", "cuda:0", 0.0, 255.0),
        TensorFacts('batch["y"]', (32,), "int64", "cuda:0", 0, 2),
    ],
    model=ModelFacts(("cuda:0",), ("float32",), 1200, 50_000, 10, 0),
    losses=[LossFacts("cross_entropy", "train.py:42", "mean", 3, -100, 1.0986, 1.1234, 0, 2)],
    loss=1.1234,
)
HEALTHY = Report(
    checks=58, batches={"train": 1}, scanned_rows=96, first_step=STEP, class_counts={"train": {0: 64, 1: 16, 2: 16}}
)


def finding(code="wrong-mode", text="dropout is active"):
    return Finding(code, "warning", text, text, (text,), text, 1, text)


class Page(HTMLParser):
    def __init__(self, report):
        super().__init__()
        self.tags, self.styles, self.text = set(), [], ""
        self.feed(report._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.styles.append(dict(attributes).get("style", ""))

    def handle_data(self, data):
        self.text += data

    @property
    def bar_widths(self):
        return [int(style[6:].partition("px")[0]) for style in self.styles if style.startswith("width:")]


def test_a_healthy_report():
    assert str(HEALTHY).splitlines() == [
        'first train batch  batch["pixels"]  (32, 3, 8, 8)  float32  cuda:0  0 to 255',
        '                   batch["y"]       (32,)          int64    cuda:0  0 to 2',
        "model              cuda:0  float32  1,200 trainable parameters, 50,000 frozen, 10 without a gradient, "
        "0 in no optimizer",
        "first loss         cross_entropy  1.12 (chance 1.10)  labels 0 to 2 for 3 classes, ignore_index=-100  "
        "train.py:42",
        "class counts       train  96 labels in 3 classes  0: 64  1: 16  2: 16",
        "audited            58 checks of 1 train batch, 96 stored rows",
        "",
        "sanity_callbacks: no findings on cuda:0; audited first train batch, 96 stored rows; "
        "labels 0 to 2 for 3 classes; first loss 1.12 (chance 1.10)",
    ]


def test_the_line_gives_the_span_of_the_stored_labels_and_the_table_that_of_the_batch():
    narrow = STEP.losses[0]._replace(low=1, high=1)
    report = replace(HEALTHY, first_step=replace(STEP, losses=[narrow]))
    assert "labels 0 to 2 for 3 classes" in summary(report) and "labels all 1 for 3 classes" in str(report)
    two_heads = replace(HEALTHY, first_step=replace(STEP, losses=[narrow, narrow]))
    assert "labels all 1 for 3 classes" in summary(two_heads)


def test_an_empty_report_does_not_pass_for_a_healthy_one():
    assert str(Report()) == Page(Report()).text == "sanity_callbacks: nothing was audited"


@pytest.mark.parametrize(("count", "length"), [(1, 10), (1, 500), (3, 40), (300, 40)])
def test_the_line_is_short_however_much_was_skipped(count, length):
    skipped = [Skipped(f"part {at} " + "x" * length, "a reason\nof two lines" * 3) for at in range(count)]
    report = replace(HEALTHY, skipped=skipped)
    line = summary(report)
    assert len(line) < 200 and line.isprintable() and "skipped" in line
    assert line.startswith("sanity_callbacks: no findings on cuda:0; audited first train batch, 96 stored rows")
    assert str(report).count("a reason") >= 3 * count


def test_what_was_not_seen_comes_before_the_figures():
    parts = [f"{name} of the validation data" for name in ("the labels", "the inputs", "the masks")]
    line = summary(replace(HEALTHY, skipped=[Skipped(part, "it is a stream") for part in parts]))
    assert line.endswith(f"skipped: {', '.join(parts)}") and "checks" not in line


def test_the_line_names_the_codes_before_anything_else():
    codes = [f"some-long-code-{number}" for number in range(20)]
    few, many = (summary(replace(HEALTHY, findings=[*map(finding, codes[:count])])) for count in (7, 20))
    assert f"7 findings ({', '.join(codes[:7])})" in few
    assert "20 findings (some-long-code-0, " in many and "...)" in many
    assert max(len(few), len(many)) < 200


def test_class_counts_are_bars():
    page = Page(HEALTHY)
    assert page.bar_widths == [160, 40, 40]
    assert all(words in page.text for words in ('batch["pixels"]', "0 to 255", "50,000 frozen", "chance 1.10"))


def test_many_classes_show_the_commonest_and_the_rarest():
    report = replace(HEALTHY, class_counts={"train": {label: label + 1 for label in range(1000)}})
    assert "from 1 of class 0 to 1,000 of class 999" in str(report)
    assert len(Page(report).bar_widths) == 20 and "980 more classes" in Page(report).text


def test_the_users_text_stays_text():
    text = "<b id=x>`<i>`</b> &amp; \x1b[2J\nnext"
    step = FirstStep(text, [TensorFacts(text, (), text, text)], 0, ModelFacts((text,)), [LossFacts(text, text, text)])
    report = Report([finding(text, text)], 1, [Skipped(text, text)], {text: 1}, 0, None, step, {text: {0: 1}})
    page, harmless = Page(report), Page(replace(HEALTHY, findings=[finding(text="`code`")]))
    assert page.tags == harmless.tags and "&amp;" in page.text
    assert "<b id" not in report._repr_html_() and "<i>" not in report._repr_html_()
    assert all(line.isprintable() and not line.startswith("next") for line in str(report).splitlines())


def test_remarks_stand_under_the_summary_and_three_at_most():
    remarks = [Finding("label-range", "remark", f"row {row}\nis odd", "mend it", ("a note",)) for row in range(5)]
    report = replace(HEALTHY, remarks=remarks)
    assert str(report).splitlines()[-4:] == [
        summary(HEALTHY),
        "  remark[label-range]: row 0\\nis odd",
        "  remark[label-range]: row 1\\nis odd",
        "  remark[label-range]: row 2\\nis odd (2 more in `report.remarks`)",
    ]
    assert "row 2" in Page(report).text and "row 3" not in Page(report).text
    assert Page(report).text.count("help: mend it") == 3


def test_remarks_are_stored_apart_from_findings():
    report = replace(HEALTHY, remarks=[Finding("label-range", "remark", "odd", "mend it")])
    stored = report.to_dict()
    assert (stored["findings"], stored["remarks"][0]["severity"], report.codes) == ([], "remark", [])
    assert Report.from_dict(stored) == report
