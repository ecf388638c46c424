"""Reads torch's private lists of hooks."""

from itertools import dropwhile
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_pre_hooks
from torch.utils.hooks import RemovableHandle

from sanity_callbacks.authors import PACKAGE, comes_from


def has_gradient_hook(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def has_input_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks or nn.modules.module._global_forward_pre_hooks)


def has_output_hooks(module: nn.Module) -> bool:
    """Whether a forward or backward hook gets the module's output, or the gradients that pass through it."""
    hooks = module._forward_hooks, module._backward_hooks, module._backward_pre_hooks
    return any(hooks) or bool(nn.modules.module._global_forward_hooks)


def step_hooks(optimizer: Any) -> list[Any]:
    """The optimizer's own step pre-hooks, without the global ones."""
    return list(getattr(optimizer, "_optimizer_step_pre_hooks", {}).values())


def is_last(handle: RemovableHandle) -> bool:
    """Whether the hook is the last in its list. No other may be removed while torch iterates over that list."""
    hooks = handle.hooks_dict_ref()
    return not hooks or next(reversed(hooks)) == handle.id


def has_later_pre_hooks(optimizer: Optimizer, ours: object) -> bool:
    """Whether somebody else's hook runs between this global one and the optimizer's work."""
    later = dropwhile(lambda hook: hook is not ours, _global_optimizer_pre_hooks.values())
    is_foreign = (not comes_from(hook, PACKAGE) for hook in later)
    return bool(optimizer._optimizer_step_pre_hooks) or any(is_foreign)
