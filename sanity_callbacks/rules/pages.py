"""Each rule's page, as `sanity-callbacks explain` prints it."""

import textwrap
from typing import Any

from sanity_callbacks.step.registry import RULES, Rule


def wrapped(text: str) -> str:
    return textwrap.fill(text, 116, break_long_words=False, break_on_hyphens=False)


def page(rule: Rule) -> str:
    example = "\n".join(filter(None, (rule.setup, "# Fails:", rule.failing, "# Fixed:", rule.fixed)))
    parts: list[Any] = [
        f"## {rule.code}",
        wrapped(f"{rule.summary} {rule.mistake}"),
        wrapped(f"Quiet for: {rule.quiet_for}") if rule.quiet_for else "",
        rule.torch_errors and "\n".join(["Without the audit you would see:\n\n```text", *rule.torch_errors, "```"]),
        rule.failing and f"```python\n{example}\n```",
    ]
    return "\n\n".join(filter(None, parts))


def listing() -> str:
    return "\n".join(f"{code:<22} {RULES[code].summary}" for code in sorted(RULES))
