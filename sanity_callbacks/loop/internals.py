"""Every use of what is private to torch's compiler, to accelerate and to Fabric, that `watch()` needs."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from sanity_callbacks.authors import PACKAGE, comes_from, module_of
from sanity_callbacks.introspect.sites import outward, variables

NO_BATCH = object()
# The owners of the `__new__` behind each use of `no_grad` and `inference_mode`, as a block or as a decorator.
# The first is a private base class: TorchScript compiles whatever `no_grad` itself holds.
GRADIENT_SWITCHES = torch.no_grad.__mro__[1], torch.inference_mode


def yielded_batch(fetched: Any, frame: FrameType) -> Any:
    """The batch that the loop gets after this fetch. accelerate's loader stays one ahead, and yields the one before."""
    caller = next((f for f in outward(frame) if not comes_from(f, PACKAGE)), frame)
    if module_of(caller) == "accelerate.data_loader" and "current_batch" in caller.f_code.co_varnames:
        return variables(caller).get("current_batch", NO_BATCH)
    return fetched


def without_launcher_wrappers(model: nn.Module) -> nn.Module:
    """Unwrap DDP and Fabric, so that the model's layers have the names that the user gave them."""
    while True:
        if isinstance(model, DistributedDataParallel):
            model = model.module
        elif type(model).__name__ == "_FabricModule":
            model = model.get_submodule("_forward_module")
        else:
            return model


def unpatch_compiler(module_call: Callable[..., Any]) -> None:
    """Give dynamo the original `Module.__call__`. If imported under our patch, it has saved the patch as that."""
    for name in ("torch._dynamo.utils", "torch._dynamo.variables.nn_module"):
        known = vars(sys.modules[name]) if name in sys.modules else {}
        if getattr(known.get("unpatched_nn_module_call"), "__wrapped__", None) is module_call:
            known["unpatched_nn_module_call"] = module_call
