"""Expresses the calls that slice a tensor of the batch as plain indices, which can then be applied to stored rows."""

import numbers
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from sanity_callbacks.observe.calls import Call
from sanity_callbacks.observe.origins import Origin

CUTS = frozenset({"getitem", "unbind", "split", "chunk", "select", "narrow"})
SPELT = CUTS | {"pad"}
ALL = slice(None)

_DIM_POSITION = {"unbind": 1, "split": 2, "chunk": 2, "select": 1, "narrow": 1}


def parts_of(origin: Origin) -> tuple[Any, ...]:
    return origin.index if isinstance(origin.index, tuple) else (origin.index,)


def may_drop_values(origin: Origin) -> bool:
    """Whether the call is a slice that may leave values out, in this batch or in a larger one."""
    if origin.op.name not in CUTS:
        return False
    return origin.index is None or any(part not in (None, ..., ALL) for part in parts_of(origin))


def note_indices(call: Call) -> None:
    """Set the `index` of each result that equals an indexing of the call's first tensor."""
    for origin, index in zip(call.made, _indices(call), strict=False):
        origin.index = index


def _indices(call: Call) -> Iterator[tuple[Any, ...]]:
    if call.name == "getitem":
        yield from _with_one_list(call.args[1])
    elif call.name == "pad":
        amounts = list(call.get("pad", ()))
        if amounts and not any(amounts[::2]) and min(amounts) >= 0:  # each value stays at its place
            yield ()
    elif isinstance(dim := call.argument("dim", _DIM_POSITION[call.name], 0), int):
        dim %= len(call.sources[0].shape)
        for part in _parts_along(call, dim):
            yield (*[ALL] * dim, part)


def _parts_along(call: Call, dim: int) -> list[int | slice]:
    if call.name == "unbind":
        return list(range(len(call.made)))
    if call.name in ("split", "chunk"):
        ends = list(accumulate(origin.shape[dim] for origin in call.made))
        return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    start = call.argument("index" if call.name == "select" else "start", 2)
    if not isinstance(start, int):
        return []
    return [start if call.name == "select" else slice(start, start + call.made[0].shape[dim] or None)]


def _with_one_list(index: Any) -> Iterator[tuple[Any, ...]]:
    """Yield an index like `x[:, [0, 3]]` or `x[:, np.int64(3)]` in plain ints. NumPy treats several differently."""
    if not isinstance(index, tuple):
        return
    picks = [at for at, part in enumerate(index) if part is not ... and not _is_plain_slice(part)]
    if len(picks) != 1:
        return
    (at,) = picks
    columns = index[at].tolist() if type(index[at]).__module__ == "numpy" else index[at]
    if isinstance(columns, list | tuple | range):
        columns = list(columns)
    if all(map(_is_position, columns if isinstance(columns, list) else [columns])):
        yield (*index[:at], columns, *index[at + 1 :])


def _is_plain_slice(part: Any) -> bool:
    return isinstance(part, slice) and all(
        end is None or _is_position(end) for end in (part.start, part.stop, part.step)
    )


def _is_position(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)
