"""Every use of the private parts of autograd's graph."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch


def nodes_made() -> int:
    """How many autograd nodes this thread has created, which is the sequence number of its next one."""
    return int(torch._C._autograd._get_sequence_nr())


def number_of(node: Any) -> int:
    """The node's sequence number. A leaf's node has a greater one than any other."""
    return int(node._sequence_nr())


def shape_of_output(node: Any, position: int) -> tuple[int, ...] | None:
    described = getattr(node, "_input_metadata", ())
    return tuple(described[position].shape) if position < len(described) else None


def complaints_about_saved_tensors(node: Any) -> Iterator[str]:
    """The error that autograd raises for each saved tensor of the node that was freed or modified in place."""
    for name in dir(node):
        if not name.startswith("_raw_saved_"):
            continue
        try:
            saved = getattr(node, name)
            parts = saved if isinstance(saved, tuple) else (saved,)
            if all(getattr(part, "unpack_hook", True) is None for part in parts):  # a hook could run the model again
                getattr(node, name.removeprefix("_raw"))
        except RuntimeError as error:
            yield str(error)


def nodes_behind(last: Iterable[Any], goes_past: Callable[[Any], bool] = bool) -> Iterator[Any]:
    """These nodes and all that they depend on, nearest first, as far as `goes_past` allows."""
    pending = [node for node in last if node is not None]
    seen = set(pending)
    for node in pending:
        yield node
        for before, _ in node.next_functions if goes_past(node) else ():
            if before is not None and before not in seen:
                seen.add(before)
                pending.append(before)
