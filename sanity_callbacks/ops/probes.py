"""Probes the installed torch, with tiny tensors of our own, for behaviour that changes between releases."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch


def _raises(attempt: Callable[[], object]) -> bool:
    # A new thread is free of the step's modes, autocast, default device and checkpoint hooks.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(attempt).exception() is not None


@cache
def fails_in_backward(loss: Any, shape: tuple[int, ...], prediction: torch.dtype, target: torch.dtype) -> bool:
    """Whether the loss takes a prediction of this shape with one target value, and then cannot differentiate."""

    def forward() -> Any:
        return loss(torch.ones(shape, dtype=prediction, requires_grad=True), torch.zeros(1, dtype=target))

    return not _raises(forward) and _raises(lambda: forward().backward())


@cache
def take_along_dim_checks_range() -> bool:
    return _raises(lambda: torch.zeros(2).take_along_dim(torch.tensor([5]), 0))
