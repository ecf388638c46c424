"""Which parameters an optimizer holds, and whether a gradient scaler guards its step."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer, Rprop

from sanity_callbacks.authors import SCALER_MODULE, comes_from
from sanity_callbacks.introspect import torch_internals
from sanity_callbacks.introspect.containers import leaves
from sanity_callbacks.introspect.sites import users_variables
from sanity_callbacks.introspect.weak import instances_of
from sanity_callbacks.observe.origins import Origin, ancestry
from sanity_callbacks.ops import values


def parameters_of(optimizers: Iterable[Any]) -> list[Tensor]:
    """The parameters in these optimizers' groups. A mock optimizer has none."""
    lists = (getattr(optimizer, "param_groups", None) for optimizer in optimizers)
    return [
        weight for groups in lists if isinstance(groups, Sequence) for group in groups for weight in group["params"]
    ]


def optimized(optimizers: Iterable[Any]) -> set[int]:
    return set(map(id, parameters_of(optimizers)))


def gradients_of(optimizer: Optimizer) -> dict[int, Tensor]:
    """The gradients of the optimizer's parameters, by the id of the parameter."""
    held = ((id(parameter), parameter.grad) for parameter in parameters_of([optimizer]))
    return {key: gradient for key, gradient in held if gradient is not None}


def is_stock(optimizer: Optimizer) -> bool:
    return comes_from(type(optimizer), "torch.optim")


def applies_as_given(optimizer: Optimizer) -> bool:
    """Whether the optimizer applies its gradients as they are.

    Rprop takes only the sign, and a scaler may tell a fused optimizer through `found_inf` to skip the step.
    """
    return is_stock(optimizer) and not isinstance(optimizer, Rprop) and not hasattr(optimizer, "found_inf")


def is_skipped_by_scaler(optimizer: Optimizer) -> bool:
    """Whether a scaler has told this fused optimizer to skip the current step. It costs one device read."""
    found_inf = getattr(optimizer, "found_inf", None)
    return isinstance(found_inf, Tensor) and not values.holds(torch_internals.local_part(found_inf) == 0)


def parameters_of_all_optimizers() -> list[set[int]]:
    """The parameter ids of each live optimizer, even one that steps only after the audit. Slow, so call it last."""
    return [optimized([value]) for value in instances_of(Optimizer)]


def optimized_anywhere() -> set[int]:
    return set().union(*parameters_of_all_optimizers())


def is_scaled(loss: Origin) -> bool:
    """Whether a gradient scaler has scaled the loss, and so will skip a step that overflows."""
    sites = (origin.site for origin in ancestry([loss]))
    return any(site.is_within(SCALER_MODULE) or site.is_within("deepspeed.runtime.fp16") for site in sites)


def has_zero_rate(optimizer: Optimizer) -> bool:
    """Whether every group's rate is 0. A rate that is a tensor is not read, since it may lie on the device."""
    rates = (group.get("lr") for group in optimizer.param_groups if group["params"])
    return all(isinstance(rate, int | float) and rate == 0 for rate in rates)


def has_a_schedule(optimizer: Optimizer) -> bool:
    """Whether a scheduler has been built on the optimizer."""
    return any("initial_lr" in group for group in optimizer.param_groups)


def optimizers_in_reach() -> list[Optimizer]:
    """The optimizers that the user's running functions hold, directly or in an attribute. It searches no heap."""
    return [leaf.value for _, value in users_variables() for leaf in leaves(value, "", 1, (Optimizer,))]
