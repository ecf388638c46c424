"""Prints docs/rules.md, for `make docs`."""

from sanity_callbacks.rules import RULES
from sanity_callbacks.rules.pages import page, wrapped

PREAMBLE = """\
model = nn.Linear(6, 4)
x, y = torch.randn(40, 6), torch.arange(40) % 4"""


def manual() -> str:
    rows = (f"| [`{code}`](#{code}) | {RULES[code].summary} |" for code in sorted(RULES))
    parts = [
        "<!-- Generated from sanity_callbacks/rules by `make docs`. -->\n# Rules",
        wrapped(
            "An **error** is a run that is certain to crash or to learn nonsense; a **warning** is a likely mistake. "
            "Any can be [ignored](configuration.md#ignoring-a-finding). "
            "`sanity-callbacks explain CODE` prints these pages. Torch's wording varies by release and device."
        ),
        "\n".join(["| Code | Mistake |", "| --- | --- |", *rows]),
        "The examples start from this, with `device` an accelerator:",
        f"```python\n{PREAMBLE}\n```",
        *(page(RULES[code]) for code in sorted(RULES)),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(manual(), end="")
