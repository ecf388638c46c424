"""Where a tensor took on its dtype."""

import torch

from sanity_callbacks.observe.ops import EMBEDDINGS, NORMS, WEIGHTED
from sanity_callbacks.observe.origins import BATCH, Origin


def rarity_of(dtype: torch.dtype) -> int:
    return 0 if dtype is torch.float32 else 2 if dtype is torch.float64 else 1


def first_of_dtype(origin: Origin) -> Origin:
    """The origin where the data took on this dtype. The search stops at a layer, since the fix belongs there."""
    same, starts = [origin], []
    seen = {origin}
    for earlier in same:
        sources = [parent for parent in earlier.parents if parent.dtype == origin.dtype]
        if not sources or earlier.op.name in WEIGHTED | NORMS | EMBEDDINGS:
            starts.append(earlier)
        else:
            same += [parent for parent in sources if parent not in seen]
            seen.update(sources)
    return max(starts, key=lambda earlier: (bool(earlier.shape), earlier.op is BATCH))
