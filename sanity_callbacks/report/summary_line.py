"""The one line that a run prints, and the remarks under it."""

from collections.abc import Iterator

from sanity_callbacks import render
from sanity_callbacks.report import phrases
from sanity_callbacks.report.contents import Contents, FirstStep
from sanity_callbacks.report.finding import Finding

LONGEST_LINE = 199
MOST_REMARKS = 3


def summary_with_remarks(report: Contents) -> str:
    return "\n  ".join([summary(report), *remark_lines(report)])


def remark_lines(report: Contents) -> list[str]:
    """One line for each of the first remarks. The last says how many are left out."""
    lines = [remark_line(remark) for remark in report.remarks[:MOST_REMARKS]]
    if more := report.remarks[MOST_REMARKS:]:
        lines[-1] += f" ({len(more)} more in `report.remarks`)"
    return lines


def remark_line(remark: Finding) -> str:
    return render.printable(f"remark[{remark.code}]: {remark.message}")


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
    names = list(dict.fromkeys(entry.what for entry in skipped))
    parts = {
        "outcome": _outcome(report, step, report.codes),
        "audited": _audited(report, is_brief=False),
        "labels": phrases.labels_against_classes(loss) if loss else "",
        "loss": _first_loss(step),
        "ignored": phrases.ignored(report),
        "skipped": f"skipped: {'; '.join(map(str, skipped))}" if skipped else "",
    }
    brief = ("audited", _audited(report, is_brief=True))
    cuts = [brief]
    if names:  # without their reasons, there may be room again for all that was audited
        cuts += [("audited", parts["audited"]), ("skipped", f"skipped: {', '.join(names)}"), brief]
    cuts += [("labels", ""), ("loss", "")]
    cuts += [("skipped", f"skipped: {names[0]} and {len(names) - 1} more")] if names[1:] else []
    cuts += [("skipped", f"{len(skipped)} skipped")] if names else []
    cuts += [("ignored", phrases.ignored(report, with_codes=False)), ("audited", "")]
    for kept in reversed(range(1, len(report.codes))):
        cuts.append(("outcome", _outcome(report, step, [*report.codes[:kept], "..."])))
    yield parts
    for name, shorter in cuts:
        parts[name] = shorter
        yield parts


def _audited(report: Contents, is_brief: bool) -> str:
    """The model and what was seen of its run, as in "audited Net: first train batch, 96 stored rows"."""
    stages = [stage.removeprefix("audited") for stage in report.batches]  # an `audit()` block has none
    count, named = sum(report.batches.values()), render.joined([*filter(None, stages)])
    seen = []
    if count:
        batches = render.counted(count, f"{named} batch".lstrip(), f"{named} batches".lstrip())
        seen.append(f"first {named} batch" if named and count == len(stages) else batches)
    if report.scanned_rows:
        seen.append(f"{report.scanned_rows:,} stored row{'s' * (report.scanned_rows > 1)}")
    elif count and report.run and report.run.task in ("fit", "watch") and not report.findings:
        seen.append("no stored rows")
    model = report.run and report.run.model
    if not seen:
        return ""
    if model and is_brief:
        return f"audited {model}"
    return f"audited {model}: {', '.join(seen)}" if model else f"audited {', '.join(seen)}"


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
        outcome += f" on {devices[0]} and {len(devices) - 1} more devices"
    elif devices:
        outcome += f" on {' and '.join(devices)}"
    return f"{outcome}, rank {report.rank}" if report.rank else outcome


def _first_loss(step: FirstStep) -> str:
    """Word the main loss if it has a chance level or is the only one, and else the loss of the whole step."""
    loss, is_alone = step.main_loss, len(step.losses) == 1
    if loss and loss.value is None and is_alone:  # the step has reduced it
        loss = loss._replace(value=step.loss)
    if loss and (loss.value, loss.mean) != (None, None) and (loss.chance is not None or is_alone or step.loss is None):
        return f"first loss {phrases.against_chance(loss)}"
    return "" if step.loss is None else f"first loss {phrases.loss_value(step.loss)}"
