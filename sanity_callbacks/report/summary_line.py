"""The one line that a run prints, and the remarks under it."""

from collections.abc import Iterator

from sanity_callbacks import render
from sanity_callbacks.report import phrases
from sanity_callbacks.report.contents import Contents, FirstStep

LONGEST_LINE = 199
_MOST_REMARKS = 3


def summary_with_remarks(report: Contents) -> str:
    return "\n  ".join([summary(report), *map(render.printable, remark_lines(report))])


def remark_lines(report: Contents) -> list[str]:
    """One line for each of the first remarks. The last says how many are left out."""
    lines = [f"remark[{remark.code}]: {remark.message}" for remark in report.remarks[:_MOST_REMARKS]]
    if more := report.remarks[_MOST_REMARKS:]:
        lines[-1] += f" ({len(more)} more in `report.remarks`)"
    return lines


def summary(report: Contents) -> str:
    """The summary line, in the fullest wording that fits."""
    for parts in _wordings(report):
        line = render.printable(f"sanity_callbacks: {'; '.join(filter(None, parts.values()))}")
        if len(line) <= LONGEST_LINE:
            return line
    return f"{line[: LONGEST_LINE - 3]}..."


def _wordings(report: Contents) -> Iterator[dict[str, str]]:
    """The line's parts in full, and then with one more cut each time. What matters least goes first."""
    step, skipped, loss = report.first_step or FirstStep(), report.skipped, report.main_loss_over_the_data
    has_audited = bool(report.batches or report.scanned_rows)
    parts = {
        "outcome": _outcome(report, step, report.codes),
        "labels": phrases.labels_against_classes(loss) if loss else "",
        "loss": _first_loss(step),
        "coverage": phrases.coverage(report) if has_audited else "",
        "ignored": phrases.ignored(report),
        "skipped": f"skipped: {'; '.join(map(str, skipped))}" if skipped else "",
    }
    cuts = [("coverage", render.counted(report.checks, "check") if has_audited else ""), ("coverage", "")]
    if skipped:
        more = f" and {len(skipped) - 1} more" if len(skipped) > 1 else ""
        cuts += [
            ("skipped", f"skipped: {', '.join(dict.fromkeys(entry.what for entry in skipped))}"),
            ("skipped", f"skipped: {skipped[0].what}{more}"),
            ("skipped", f"{len(skipped)} skipped"),
        ]
    cuts += [("ignored", phrases.ignored(report, with_codes=False)), ("labels", ""), ("loss", "")]
    for kept in reversed(range(1, len(report.codes))):
        cuts.append(("outcome", _outcome(report, step, [*report.codes[:kept], "..."])))
    yield parts
    for name, shorter in cuts:
        parts[name] = shorter
        yield parts


def _outcome(report: Contents, step: FirstStep, codes: list[str]) -> str:
    if report.findings:
        outcome = f"{render.counted(len(report.findings), 'finding')} ({', '.join(codes)})"
    elif report.lacks_an_update:
        outcome = "no update seen, and nothing else found"
    else:
        outcome = "no findings" if report.batches or report.scanned_rows else render.NOTHING_AUDITED
    if report.evidence:
        outcome = f"ended by {report.evidence.error}, with {outcome.replace(render.NOTHING_AUDITED, 'no step audited')}"
    devices = step.devices
    if len(devices) > 2:
        return f"{outcome} on {devices[0]} and {len(devices) - 1} more devices"
    return f"{outcome} on {' and '.join(devices)}" if devices else outcome


def _first_loss(step: FirstStep) -> str:
    """Word the main loss if it has a chance level or is the only one, and else the loss of the whole step."""
    loss, is_alone = step.main_loss, len(step.losses) == 1
    if loss and loss.value is None and is_alone:  # the step has reduced it
        loss = loss._replace(value=step.loss)
    if loss and (loss.value, loss.mean) != (None, None) and (loss.chance is not None or is_alone or step.loss is None):
        return f"first loss {phrases.against_chance(loss)}"
    return "" if step.loss is None else f"first loss {phrases.loss_value(step.loss)}"
