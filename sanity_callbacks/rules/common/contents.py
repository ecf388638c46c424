"""Says what a batch or another container holds, without its values."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from sanity_callbacks.introspect.containers import children
from sanity_callbacks.render import counted

_MOST_PARTS, _MOST_KEYS = 5, 12


def keys_of(mapping: Any) -> str:
    keys = [key for key, _, _ in children(mapping)]
    shown = [f'"{key}"' if isinstance(key, str) else repr(key) for key in keys[:_MOST_KEYS]]
    return ", ".join(shown + ["..."] * (len(keys) > _MOST_KEYS)) or "none"


def contents(value: Any, depth: int = 1) -> str:
    """Describe a value, as in "a list of 2 (a tensor of shape (8, 6); a tuple of 8 str)"."""
    kind = type(value).__name__
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    if isinstance(value, Mapping):
        return f"a {kind} with the keys {keys_of(value)}"
    if not isinstance(value, list | tuple):
        return "None" if value is None else f"an {kind}" if kind[0] in "aeiou" else f"a {kind}"
    kinds = {type(part).__name__ for part in value}
    if len(kinds) == 1 and (not depth or len(value) > _MOST_PARTS or isinstance(value[0], str)):
        others = f"{len(value)} {kinds.pop()}"
        return f"a {kind} of {counted(len(value), 'tensor') if isinstance(value[0], Tensor) else others}"
    parts = [contents(part, depth - 1) for part in value[:_MOST_PARTS]] if depth else []
    return f"a {kind} of {len(value)}" + (f" ({'; '.join(parts)})" if parts else "")
