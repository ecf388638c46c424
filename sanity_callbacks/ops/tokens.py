"""Lines a loss's labels up with the token ids and the padding of the batch that they came from."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sanity_callbacks.observe.origins import MOVES, Field, Origins
from sanity_callbacks.ops import values

_MOST_TOKENS = 2**17  # of each tensor, which come to the host

Rows = NDArray[Any]  # (rows, positions)


class Tokens(NamedTuple):
    """The first rows of a per-token loss's target, and of the batch's tensors that have its layout, as integers."""

    target: Rows
    counted: Rows  # whether the loss counts each entry of the target
    columns: dict[Field, Rows]

    def part(self, column: Rows, offset: int) -> Rows:
        """The column's entries that lie `offset` positions after the target's. It may have fewer positions."""
        return column[:, offset : offset + self.target.shape[1]]

    def agreement(self, column: Rows, offset: int, where: Rows | None = None) -> float:
        """The share of counted labels that equal the column's entry `offset` positions on. NaN if there are none."""
        part = self.part(column, offset)
        counted = (self.counted if where is None else self.counted & where)[:, : part.shape[1]]
        return float((self.target[:, : part.shape[1]] == part)[counted].mean()) if counted.any() else float("nan")

    def marked_by(self, mask: Field) -> list[Rows]:
        """The positions that the column may mark: its zeros, or its ones. None unless it holds only those."""
        column = self.columns[mask]
        return [column == 0, column == 1] if np.isin(column, (0, 1)).all() else []

    def is_padding(self, ids: Field, marked: Rows) -> bool:
        """Whether the positions lie at one end of their rows, and all hold the same id."""
        is_at_an_end = (np.diff(marked) != 0).sum(1).max() <= 1 and not marked.all(1).any()
        return bool(is_at_an_end) and len(np.unique(self.columns[ids][marked])) == 1


def read_tokens(
    target: Tensor, ignore_index: int | None, origins: Origins, labels: Field, inputs: Sequence[Field]
) -> Tokens | None:
    """Bring them to the host in one read. None unless the target has a label for each position, but two at most."""
    if len(labels.origin.shape) != 2 or not all(isinstance(size, int) for size in labels.origin.shape):
        return None
    rows, length = labels.origin.shape
    if length < 4 or not rows or target.numel() not in range(rows * (length - 2), rows * length + 1, rows):
        return None
    alike = (field for field in (labels, *inputs) if field.origin.shape == (rows, length))
    alive = {field: tensor for field in alike if (tensor := _tensor_of(field, origins)) is not None}
    if labels not in alive:
        return None
    kept = max(1, _MOST_TOKENS // length)
    parts = [values.readable(tensor).reshape(rows, -1)[:kept] for tensor in (target, *alive.values())]
    first, *columns = _on_the_host(parts)
    return Tokens(first, first != ignore_index, dict(zip(alive, columns, strict=True)))


def _tensor_of(field: Field, origins: Origins) -> Tensor | None:
    """The field's tensor, or the moved copy of it for which a loop has let it go."""
    if field.origin.dtype.is_complex:
        return None
    copies = (origin for origin in origins if origin.op.name in MOVES and origin.maker(MOVES) is field.origin)
    return next((tensor for origin in chain([field.origin], copies) if (tensor := origin.tensor()) is not None), None)


def _on_the_host(parts: list[Tensor]) -> list[Rows]:
    away = [part.long() for part in parts if not part.is_cpu]
    if len({part.device for part in away}) == 1:
        moved = iter(torch.cat(away, 1).cpu().split([part.shape[1] for part in away], 1))
        parts = [part if part.is_cpu else next(moved) for part in parts]
    return [values.as_array(part.long().contiguous()) for part in parts]
