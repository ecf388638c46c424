"""A memory limit for a machine with no accelerator."""

import gc
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

MIB = 2**20


def storages_in(values):
    tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor) and not leaf.is_sparse)
    return {id(storage): storage for storage in (tensor.untyped_storage() for tensor in tensors)}


class Capacity(TorchDispatchMode):
    """Counts the storages that operators make inside the block, and refuses in CUDA's words when they do not fit.

    `others` is what another process holds. The collector is off, so that each run ends at the same call.
    """

    def __init__(self, mebibytes, others=0):
        super().__init__()
        self.limit, self.others = mebibytes * MIB, others * MIB
        self.used = self.peak = self.refusals = 0

    def __enter__(self):
        gc.collect()
        gc.disable()
        return super().__enter__()

    def __exit__(self, *exception):
        gc.enable()
        return super().__exit__(*exception)

    def release(self, size):
        self.used -= size

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, given = function(*args, **kwargs or {}), storages_in((args, kwargs))
        new = [storage for key, storage in storages_in(result).items() if key not in given]
        size, free = sum(storage.nbytes() for storage in new), self.limit - self.others - self.used
        if size > free:
            result = new = None
            self.refusals += 1
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {size / MIB:.2f} MiB. GPU 0 has a total capacity of "
                f"{self.limit / MIB:.2f} MiB of which {free / MIB:.2f} MiB is free. Of the allocated memory "
                f"{self.used / MIB:.2f} MiB is allocated by PyTorch."
            )
        for storage in new:
            weakref.finalize(storage, self.release, storage.nbytes()).atexit = False
        self.used += size
        self.peak = max(self.peak, self.used)
        return result
