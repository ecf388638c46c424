"""Each rule's page, for `sanity-callbacks explain` and docs/rules.md."""

import textwrap
from typing import Any

from sanity_callbacks.step.registry import RULES, Rule

PREAMBLE = """\
model = nn.Linear(6, 4)
x, y = torch.randn(40, 6), torch.arange(40) % 4"""


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 116, break_long_words=False, break_on_hyphens=False)


def page(rule: Rule) -> str:
    example = "\n".join(filter(None, (rule.setup, "# Fails:", rule.failing, "# Mended:", rule.fixed)))
    parts: list[Any] = [
        f"## {rule.code}",
        _wrapped(f"{rule.summary} {rule.mistake}"),
        _wrapped(f"Quiet for: {rule.quiet_for}") if rule.quiet_for else "",
        rule.torch_errors and "\n".join(["Without the audit you would see:\n\n```text", *rule.torch_errors, "```"]),
        rule.failing and f"```python\n{example}\n```",
    ]
    return "\n\n".join(filter(None, parts))


def listing() -> str:
    return "\n".join(f"{code:<22} {RULES[code].summary}" for code in sorted(RULES))


def manual() -> str:
    rows = (f"| [`{code}`](#{code}) | {RULES[code].summary} |" for code in sorted(RULES))
    parts = [
        "<!-- Generated from sanity_callbacks/rules by `make docs`. -->\n# Rules",
        _wrapped(
            "An **error** is a run that is certain to crash or to learn nonsense; a **warning** is a likely mistake. "
            "To leave a code out, list it in `ignore`, or put `# sanity: ignore[code]` on the line that the finding "
            "shows. `sanity-callbacks explain CODE` prints these pages. Torch's wording varies by release and device."
        ),
        "\n".join(["| Code | Mistake |", "| --- | --- |", *rows]),
        "The examples start from this, with `device` an accelerator:",
        f"```python\n{PREAMBLE}\n```",
        *(page(RULES[code]) for code in sorted(RULES)),
    ]
    return "\n\n".join(parts) + "\n"
