"""A report for a notebook. Styles are inline and set no text colour of their own, so any theme can show it."""

from collections.abc import Iterable, Mapping
from html import escape

from sanity_callbacks import render
from sanity_callbacks.report import table
from sanity_callbacks.report.contents import Contents
from sanity_callbacks.report.finding import Finding
from sanity_callbacks.report.summary_line import remark_lines, summary

_MOST_BARS = 30
_COLOURS = {"error": "#d64545", "warning": "#d9931a", "clean": "#3a9a5c", "bar": "#5b8fd6"}
_TABLE = "border-collapse:collapse;table-layout:auto;width:auto;margin:0;color:inherit"
_CELL = "text-align:left;vertical-align:top;padding:2px 16px 2px 0;border:0"
_MONOSPACE = "font-family:monospace;white-space:pre-wrap"
# Jupyter's MathJax would take the text between two dollar signs for a formula.
_NO_FORMULAS = "tex2jax_ignore mathjax_ignore"


def page(report: Contents) -> str:
    parts = [_finding(finding) for finding in report.findings]
    if evidence := report.evidence:
        heading = _box("font-weight:bold", _text(f"{evidence.error} {evidence.where}"))
        parts.append(_card("error", "".join([heading, *_notes(evidence.notes)])))
    is_clean = report.batches and not (report.findings or evidence)
    parts.append(_card("clean" if is_clean else None, _text(summary(report))))
    parts += map(_finding, report.remarks, remark_lines(report))
    parts += map(_section, table.of_first_step(report.first_step))
    if report.class_counts:
        charts = "".join(_bars(split, counts, report.class_names) for split, counts in report.class_counts.items())
        parts.append(_titled("class counts", _box("display:flex;flex-wrap:wrap;gap:8px 32px", charts)))
    parts += map(_section, table.of_coverage(report))
    return f'<div class="{_NO_FORMULAS}" style="line-height:1.45;overflow-x:auto">{"".join(parts)}</div>'


def _text(text: str) -> str:
    return escape(render.printable(text))


def _prose(text: str) -> str:
    """Escape the text, and set the parts between backticks as code."""
    pieces = [_text(piece) for piece in text.split("`")]
    if len(pieces) % 2 == 0:  # one backtick has no partner
        return _text(text)
    return "".join(f"<code>{piece}</code>" if at % 2 else piece for at, piece in enumerate(pieces))


def _box(style: str, content: str) -> str:
    return f'<div style="{style}">{content}</div>'


def _card(kind: str | None, content: str) -> str:
    colour = _COLOURS[kind] if kind else "#8888"
    return _box(f"border-left:4px solid {colour};padding:4px 12px;margin:8px 0", content)


def _titled(title: str, content: str) -> str:
    return _box("font-weight:bold;margin:12px 0 2px", _text(title)) + content


def _notes(notes: Iterable[str]) -> list[str]:
    return [f"<div>note: {_prose(note)}</div>" for note in notes]


def _finding(finding: Finding, headline: str = "") -> str:
    lines = [_box("font-weight:bold", _prose(headline or f"{finding.severity}[{finding.code}]: {finding.message}"))]
    if finding.where:
        lines.append(_box("opacity:0.7", _text(finding.where)))
    if finding.source:
        lines.append(_box(f"{_MONOSPACE};background:#8882;padding:4px 8px;margin:4px 0", _text(finding.source)))
    lines += _notes(finding.notes)
    if finding.help:
        lines.append(f"<div><b>help:</b> {_prose(finding.help)}</div>")
    return _card(None if finding.severity == "remark" else finding.severity, "".join(lines))


def _table(rows: Iterable[Iterable[str]]) -> str:
    """An HTML table of these rows, whose cells are HTML already."""
    lines = ["".join(f'<td style="{_CELL};{_MONOSPACE}">{cell}</td>' for cell in row) for row in rows]
    body = "".join(f'<tr style="background:none">{line}</tr>' for line in lines)
    return f'<table style="{_TABLE}">{body}</table>'


def _section(section: table.Section) -> str:
    return _titled(section.title, _table(map(_text, row) for row in section.rows))


def _bars(split: str, counts: Mapping[int, int], names: Mapping[int, str]) -> str:
    """A bar chart of the class counts. With many classes, it shows only the commonest and the rarest."""
    tallest = max(counts.values(), default=0) or 1

    def row(label: int) -> tuple[str, str, str]:
        width = max(1, round(160 * counts[label] / tallest))
        bar = _box(f"width:{width}px;height:1em;margin-top:0.2em;background:{_COLOURS['bar']}", "")
        return _text(names.get(label, str(label))), bar, f"{counts[label]:,}"

    if len(counts) <= _MOST_BARS:
        rows = [row(label) for label in counts]
    else:
        ranked, ends = sorted(counts, key=counts.__getitem__, reverse=True), _MOST_BARS // 3
        gap = "...", f"{len(counts) - 2 * ends:,} more classes", ""
        rows = [*map(row, ranked[:ends]), gap, *map(row, ranked[-ends:])]
    return f"<div><div>{_text(f'{split}: {table.class_total(counts)}')}</div>{_table(rows)}</div>"
