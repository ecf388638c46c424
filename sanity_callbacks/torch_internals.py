"""Every use of torch's private API, so that a new torch has one file to break."""

import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

# The frame of this code has the called module in `self`, and holds nothing but that call's arguments.
MODULE_CALL_CODE = nn.Module._wrapped_call_impl.__code__
MODULE_FILE = MODULE_CALL_CODE.co_filename
# Newer releases are dropping TorchScript.
SCRIPT_CALLABLES: list[type] = [
    vars(torch._C)[name] for name in ("ScriptFunction", "ScriptMethod") if name in vars(torch._C)
]

unobserved = torch._C.DisableTorchFunction


class OffTheRecord:
    """Our own calls reach no mode, and record no gradient, which would upset activation checkpointing's count."""

    def __enter__(self) -> None:
        self._unobserved, self._had_grad = unobserved(), torch.is_grad_enabled()
        self._unobserved.__enter__()
        torch._C._set_grad_enabled(False)

    def __exit__(self, *exception: object) -> None:
        torch._C._set_grad_enabled(self._had_grad)
        self._unobserved.__exit__(None, None, None)


def mode_stack() -> list[Any]:
    return [torch._C._get_function_stack_at(depth) for depth in range(torch._C._len_torch_function_stack())]


def set_mode_stack(modes: list[Any]) -> None:
    """A mode's own `__exit__` pops whichever mode is on top, which may be somebody else's."""
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def is_compiled_function(value: object) -> bool:
    return (
        type(value) is FunctionType
        and "_torchdynamo_orig_callable" in vars(value)
        and not vars(value).get("_torchdynamo_disable")
    )


def compiled_module_class() -> type | None:
    return getattr(sys.modules.get("torch._dynamo.eval_frame"), "OptimizedModule", None)


def compiled_graph_count() -> int:
    utils = sys.modules.get("torch._dynamo.utils")
    return int(utils.counters["stats"].get("unique_graphs", 0)) if utils else 0


def without_wrappers(qualified_name: str) -> str:
    """A layer's name as it was before `torch.compile` or activation checkpointing wrapped it."""
    wrappers = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
    return ".".join(part for part in qualified_name.split(".") if part not in wrappers)


def plain_attributes(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """What a module holds besides its registered parameters, buffers and children."""
    return ((name, value) for name, value in vars(module).items() if name not in _MODULE_BOOKKEEPING)


_MODULE_BOOKKEEPING = frozenset(vars(nn.Module()))


def moves_its_attributes(module: nn.Module) -> bool:
    """Whether `.to()` may reach more than parameters and buffers here, as it does in torchmetrics."""
    return type(module)._apply is not nn.Module._apply


def is_transformed(tensor: Tensor) -> bool:
    """Whether `vmap` or another `torch.func` transform has wrapped the tensor."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def is_tracing() -> bool:
    return hasattr(torch._C, "_is_tracing") and bool(torch._C._is_tracing())


def local_part(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, which can be read with no collective."""
    return getattr(tensor, "_local_tensor", tensor)


def is_custom_backward(node: object) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def is_elementwise(name: str) -> bool:
    try:
        packet = getattr(torch.ops.aten, name)
    except (AttributeError, RuntimeError):
        return False
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in packet.overloads())
