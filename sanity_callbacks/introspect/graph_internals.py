"""Every use of the private parts of autograd's graph."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch

from sanity_callbacks.introspect.torch_internals import is_custom_backward

MAKE_GRADS = torch.autograd._make_grads  # `backward` hands it the losses, once every function mode has passed them on
IS_MAKE_GRADS_KNOWN = [*inspect.signature(MAKE_GRADS).parameters] == ["outputs", "grads", "is_grads_batched"]

_saved_names: WeakKeyDictionary[type, list[str]] = WeakKeyDictionary()


def route_make_grads(function: Callable[..., Any]) -> None:
    vars(torch.autograd)["_make_grads"] = function


def nodes_made() -> int:
    """How many autograd nodes this thread has created, which is the sequence number of its next one."""
    return int(torch._C._autograd._get_sequence_nr())


def number_of(node: Any) -> int:
    """The node's sequence number. A leaf's node has a greater one than any other."""
    return int(node._sequence_nr())


def shape_of_output(node: Any, position: int) -> tuple[int, ...] | None:
    described = getattr(node, "_input_metadata", ())
    return tuple(described[position].shape) if position < len(described) else None


def _names_of_saved(node: Any) -> list[str]:
    if (names := _saved_names.get(type(node))) is None:
        names = _saved_names[type(node)] = [name for name in dir(type(node)) if name.startswith("_raw_saved_")]
    return names


def _saved_under(node: Any, name: str) -> tuple[Any, ...]:
    return saved if isinstance(saved := getattr(node, name), tuple) else (saved,)


def complaints_about_saved_tensors(node: Any) -> Iterator[str]:
    """The error that autograd raises for each saved tensor of the node that was freed or modified in place."""
    for name in _names_of_saved(node):
        try:
            parts = _saved_under(node, name)
            if all(getattr(part, "unpack_hook", True) is None for part in parts):  # a hook could run the model again
                getattr(node, name.removeprefix("_raw"))
        except RuntimeError as error:
            yield str(error)


def stored_in(node: Any) -> Iterator[Any]:
    """What the node keeps for backward: tensors, or what a hook has packed them in. No hook runs.

    Torch 2.6 shows only the attributes of a custom function's context.
    """
    for name in _names_of_saved(node):
        with suppress(RuntimeError):  # a backward pass has freed it
            for part in _saved_under(node, name):
                stored = (getattr(part, "data", None), getattr(part, "unpack_hook", None))
                yield from (one for one in stored if one is not None)
    if is_custom_backward(node):
        yield vars(node)


def tensor_in(value: Any) -> Any:
    """What a saved tensor stores, if the value is one. A checkpoint keeps its inputs so."""
    return getattr(value, "data", None) if type(value) is torch._C._autograd.SavedTensor else None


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
