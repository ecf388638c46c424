"""Notices whether this rank shares anything with its peers while its first updates are audited."""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from typing import Any

from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from sanity_callbacks.introspect import torch_internals
from sanity_callbacks.introspect.containers import has_type
from sanity_callbacks.introspect.patches import Patches
from sanity_callbacks.introspect.sites import method_owners
from sanity_callbacks.introspect.weak import WeakList
from sanity_callbacks.observe.calls import tensors_in


def has_peers() -> bool:
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


class GradientSharing:
    """The DDP wrappers that take part in training, and whether the run sends tensors itself. It sends none."""

    def __init__(self) -> None:
        self.is_watched = self.has_sent_tensors = False
        self._in_use: set[int] = set()  # the ids of armed reducers, and of wrappers under `no_sync`
        self.wrappers_seen: WeakList[DistributedDataParallel] = WeakList()  # those that were running then

    def watch(self, patches: Patches) -> None:
        if has_peers():
            self.is_watched = True
            patches.add(DistributedDataParallel, "no_sync", self._note_use)
            patches.add(*torch_internals.arming_of_a_reducer(), self._note_use)
            for owner, name in torch_internals.collectives():
                patches.add(owner, name, partial(self._send, name))

    def unshared(self, keys: set[int], wrappers: Iterable[DistributedDataParallel]) -> set[int]:
        """The parameters among `keys` that none of these wrappers is in use for."""
        return keys.difference(*(map(id, one.parameters()) for one in wrappers if self._is_in_use(one)))

    def _is_in_use(self, wrapper: DistributedDataParallel) -> bool:
        """Whether the wrapper reduces gradients, or has been told not to. Its `forward` may be a subclass's own."""
        reducer = torch_internals.reducer_of(wrapper)
        return (
            reducer is None
            or not wrapper.require_backward_grad_sync
            or not self._in_use.isdisjoint({id(wrapper), id(reducer)})
        )

    def _note_use(self, method: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if id(owner) not in self._in_use:
            self._in_use.add(id(owner))
            callers = (one for one in method_owners(sys._getframe()) if has_type(one, DistributedDataParallel))
            self.wrappers_seen.extend(islice(callers, 1))
        return method(owner, *args, **kwargs)

    def _send(self, name: str, send: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with torch_internals.unobserved():  # one number is a loss or a count, and integers are broadcast as seeds
            given = [tensor for tensor in tensors_in((*args, *kwargs.values())) if tensor.numel() > 1]
            self.has_sent_tensors |= any(name != "broadcast" or tensor.is_floating_point() for tensor in given)
        return send(*args, **kwargs)
