"""Finds the table of positions that limits the length of a batch's sequences."""

from typing import NamedTuple

from sanity_callbacks.introspect.sites import Site
from sanity_callbacks.observe.calls import Call
from sanity_callbacks.observe.origins import BATCH, CASTS, COPIES, MOVES, REORDERINGS, SAME_VALUES, Origin, Origins
from sanity_callbacks.ops import bounds
from sanity_callbacks.ops.cuts import ALL, may_drop_values, parts_of
from sanity_callbacks.ops.lookups import Lookup, is_stored

JOINS = frozenset({"add", "cat"})  # these need both operands to be equally long

_FROM_A_TABLE = SAME_VALUES | {"getitem", "dropout", "mul", "repeat"}
_KEEP_THE_LAYOUT = MOVES | CASTS | COPIES | {"getitem"}
_KEEP_THE_LENGTH = SAME_VALUES | {
    "getitem", "embedding", "linear", "add", "mul", "div", "dropout", "layer_norm", "relu",
}  # fmt: skip


class Positions(NamedTuple):
    """A lookup or a slice that takes one row of a table for each position in a sequence."""

    length: int
    most: int  # the longest sequence that the table has room for
    table: Origin
    label: str | None = None  # of the call that looked them up, unless they are a slice
    site: Site | None = None


class Sequences(NamedTuple):
    """A tensor of the batch, as far as the step has sliced it, with the dimension that the positions run along."""

    tensor: Origin
    dim: int
    positions: Positions


class PositionTables:
    """The lookups of positions that one step has made."""

    def __init__(self, origins: Origins) -> None:
        self._origins = origins
        self._looked_up: dict[Origin, Positions] = {}

    def note_lookup(self, call: Call, lookup: Lookup) -> None:
        """Record the lookup if its ids are positions. They must not depend on the batch's values."""
        if lookup.indexed is None or not call.made:
            return
        ids, table, size = self._origins.of(lookup.ids), self._origins.of(lookup.indexed), int(lookup.size)
        is_counted = ids.maker(_FROM_A_TABLE | {"add"}).op.name == "arange"
        if is_counted and (known := bounds.known(self._origins, lookup.ids)):
            count, most = int(known.high - known.low) + 1, size - int(known.low)
        elif (sliced := self._behind(ids)) and sliced.most <= size:  # a longer one repeats its ids, as token types do
            count, most = sliced.length, sliced.most
        else:
            return
        self._looked_up[call.made[0]] = Positions(count, most, table, call.op.label, call.site)

    def joined_by(self, call: Call) -> Sequences | None:
        """The sequences to which this call adds their positions."""
        of_batch = [source for source in call.sources if source.fields]
        others = [source for source in call.sources if not source.fields] if of_batch else []
        for other in others:
            positions = self._behind(other)
            if positions and _keeps_the_length(call, other, positions.length):
                return _sequences(of_batch[0], other, positions)
        return None

    def _behind(self, last: Origin) -> Positions | None:
        for origin in last.lineage(_FROM_A_TABLE):
            if positions := self._looked_up.get(origin) or _sliced_from_a_table(origin):
                return positions
        return None


def _keeps_the_length(join: Call, joined: Origin, length: int) -> bool:
    """Whether the join keeps the length. A prompt that is prepended may be as long as the sequence by chance."""
    sizes = zip(reversed(joined.shape), reversed(join.made[0].shape), strict=False) if join.made else ()
    return all(after == length for before, after in sizes if before == length)


def _sliced_from_a_table(origin: Origin) -> Positions | None:
    if origin.op.name != "getitem" or origin.index is None or not is_stored(table := origin.parents[0]):
        return None
    parts = [part for part in parts_of(origin) if part is not None]
    if ... in parts:
        at = parts.index(...)
        parts[at : at + 1] = [ALL] * (len(table.shape) - len(parts) + 1)
    for part, size in zip(parts, table.shape, strict=False):
        if isinstance(part, slice) and part.step is None and 0 <= (part.start or 0) < (part.stop or 0) <= size:
            return Positions(part.stop - (part.start or 0), size - (part.start or 0), table)
    return None


def _sequences(embedded: Origin, added: Origin, positions: Positions) -> Sequences | None:
    path = [embedded]
    while path[-1].op.name in _KEEP_THE_LENGTH and path[-1].parents:
        path.append(next(parent for parent in path[-1].parents if parent.fields))
    if path[-1].op is not BATCH:
        return None
    tensor = path.pop()
    while path and path[-1].op.name in _KEEP_THE_LAYOUT:
        tensor = path.pop()
    if any(may_drop_values(origin) or positions.length not in origin.shape for origin in path):
        return None
    dims = [dim for dim, size in enumerate(tensor.shape) if size == positions.length]
    if len(dims) > 1:  # the batch has as many rows as positions, so only the broadcast can tell
        aligned = (1,) * (len(embedded.shape) - len(added.shape)) + added.shape
        is_reordered = any(origin.op.name in REORDERINGS for origin in path)
        dims = [] if is_reordered else [dim for dim in dims if dim < 2 and aligned[dim] == positions.length][-1:]
    return Sequences(tensor, dims[0], positions) if dims else None
