"""The allocator's own figures, from the words of its error. Nothing here touches a device."""

import ctypes
import mmap
import re
from pathlib import Path
from typing import NamedTuple

import torch

from sanity_callbacks.introspect import torch_internals
from sanity_callbacks.introspect.error_text import text_of

_AMOUNT = r"(\d+(?:\.\d*)?) ?(bytes|[KMGTPE]i?B)"
_FIGURES = {
    "requested": rf"(?:tried|unable) to allocate (?:more than )?{_AMOUNT}",
    "capacity": rf"(?:total capacity of|max allowed:) {_AMOUNT}",
    "free": rf"{_AMOUNT} is free",
    "allocated": rf"(?:allocated memory|MPS allocated:) {_AMOUNT}",
    "cached": rf"{_AMOUNT} is reserved by PyTorch but unallocated",
    "other": rf"other allocations: {_AMOUNT}",
}
_MOST_OF_LIBRARIES = 2**30  # of what the process held when the run began


class Allocator(NamedTuple):
    """In bytes, and None where the error does not say."""

    device: torch.device | None
    requested: int = 0
    capacity: int | None = None
    allocated: int | None = None  # to this process's tensors
    cached: int = 0  # reserved by torch, and unused
    outside: int = 0  # in use, and not by torch's allocator in this process
    freed: int = 0  # of `allocated`, as the error left the running calls

    @property
    def is_host(self) -> bool:
        return self.device is not None and self.device.type == "cpu"

    @property
    def in_use(self) -> int | None:
        return None if self.allocated is None else self.allocated + self.cached + self.outside


def resident_bytes() -> int | None:
    """The memory that this process has for itself. None where there is no /proc."""
    try:
        _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_bytes().split())
    except (OSError, ValueError):
        return None
    return (resident - shared) * mmap.PAGESIZE


class _HeapFigures(ctypes.Structure):
    """The result of glibc's `mallinfo2`."""

    _fields_ = (("_before", ctypes.c_size_t * 8), ("free", ctypes.c_size_t), ("_after", ctypes.c_size_t))


def _free_in_the_heap() -> int:
    """What the C library has been given back and still holds. Between kept results, that can be as much again."""
    if (figures := getattr(ctypes.CDLL(None), "mallinfo2", None)) is None:
        return 0
    figures.restype = _HeapFigures
    return int(figures().free)


def allocator_of(error: BaseException, resident_at_start: int | None) -> Allocator:
    text = text_of(error)
    found = {name: re.search(pattern, text, re.IGNORECASE) for name, pattern in _FIGURES.items()}
    said = {name: int(float(at[1]) * 1024 ** "BKMGTPE".index(at[2][0].upper())) for name, at in found.items() if at}
    requested = said.get("requested", 0)
    if isinstance(error, MemoryError) or "DefaultCPUAllocator" in text or "std::bad_alloc" in text:
        now, libraries = resident_bytes(), min(resident_at_start or 0, _MOST_OF_LIBRARIES)
        taken = None if now is None else max(now - libraries - _free_in_the_heap(), 0)
        return Allocator(torch.device("cpu"), requested, allocated=taken)
    device, allocated, cached = _device_in(text), said.get("allocated"), said.get("cached", 0)
    now = None
    if device is not None and device.type == "cuda" and torch_internals.is_initialized("cuda"):
        now = torch.cuda.memory_allocated(device)  # which the host keeps count of
    allocated = now if allocated is None else allocated
    outside = said.get("other", 0)
    if allocated is not None and said.keys() >= {"capacity", "free"}:
        outside = max(said["capacity"] - said["free"] - allocated - cached, 0)
    freed = 0 if now is None or allocated is None else max(allocated - now, 0)
    return Allocator(device, requested, said.get("capacity"), allocated, cached, outside, freed)


def _device_in(text: str) -> torch.device | None:
    kind, index = re.search(r"\b(CUDA|HIP|XPU|MPS)\b", text), re.search(r"\bGPU (\d{1,2})\b", text)
    name = kind and kind[1].lower().replace("hip", "cuda")
    return torch.device(name + (f":{index[1]}" if index else "")) if name else None
