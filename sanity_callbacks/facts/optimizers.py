"""Which parameters an optimizer holds, and whether a scaler stands before it."""

import gc
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from sanity_callbacks.observe.origins import Origin, ancestry
from sanity_callbacks.observe.sites import SCALER_MODULE


def parameters_of(optimizers: Iterable[Any]) -> list[Tensor]:
    groups = (group for optimizer in optimizers for group in getattr(optimizer, "param_groups", ()))
    return [parameter for group in groups for parameter in group["params"]]


def optimized(optimizers: Iterable[Any]) -> set[int]:
    return set(map(id, parameters_of(optimizers)))


def holdings_anywhere() -> list[set[int]]:
    """An optimizer may step long after the audit, so no hook can stand in for this. It is slow, and asked last."""
    return [optimized([value]) for value in gc.get_objects() if issubclass(type(value), Optimizer)]


def optimized_anywhere() -> set[int]:
    return set().union(*holdings_anywhere())


def is_scaled(loss: Origin) -> bool:
    """Whether a gradient scaler has had the loss, and so will skip a step that overflows."""
    sites = (origin.site for origin in ancestry([loss]))
    return any(site.is_within(SCALER_MODULE) or site.is_within("deepspeed.runtime.fp16") for site in sites)
