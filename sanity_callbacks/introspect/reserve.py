"""Address space that is given back when a run fails, so that there is room to explain a host that is full."""

import mmap
from contextlib import suppress

_SIZE = 2**25  # never touched, so it takes no memory
_reserves: list[mmap.mmap] = []


def set_aside() -> None:
    with suppress(OSError):
        _reserves[:] = _reserves or [mmap.mmap(-1, _SIZE, access=mmap.ACCESS_COPY)]


def give_back(error: BaseException | None) -> None:
    if error is not None:
        _reserves.clear()
