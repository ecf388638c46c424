"""Uses of torch's private API, kept to the `*_internals` modules so that a new torch has few files to break."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from operator import attrgetter
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.data import DataLoader

# The frame of this code has the called module in `self`, and holds nothing but that call's arguments.
MODULE_CALL_CODE = nn.Module._wrapped_call_impl.__code__
MODULE_FILE = MODULE_CALL_CODE.co_filename
# `torch.save` calls this function of its module first, under whatever name it was imported.
SAVE_CODE, CHECK_SAVE_TARGET = inspect.unwrap(torch.serialization.save).__code__, "_check_save_filelike"
# Newer releases are dropping TorchScript.
SCRIPT_CALLABLES: list[type] = [
    vars(torch._C)[name] for name in ("ScriptFunction", "ScriptMethod") if name in vars(torch._C)
]

unobserved = torch._C.DisableTorchFunction
running_backward_id = torch._C._current_graph_task_id  # -1 outside any backward pass


class Untracked:
    """Turns off modes and gradients for our own calls, which activation checkpointing would replay as the user's."""

    def __enter__(self) -> None:
        self._unobserved, self._had_grad = unobserved(), torch.is_grad_enabled()
        self._unobserved.__enter__()
        torch._C._set_grad_enabled(False)
        self._undispatched = _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()
        self._undispatched.__enter__()

    def __exit__(self, *exception: object) -> None:
        self._undispatched.__exit__(None, None, None)
        torch._C._set_grad_enabled(self._had_grad)
        self._unobserved.__exit__(None, None, None)


def without_compilation(module: Any) -> Any:
    return getattr(module, "_orig_mod", module)


def mode_stack() -> list[Any]:
    return [torch._C._get_function_stack_at(depth) for depth in range(torch._C._len_torch_function_stack())]


def set_mode_stack(modes: list[Any]) -> None:
    """Replace the torch function mode stack. A mode's `__exit__` pops the top one, which may be somebody else's."""
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def is_default_device(mode: object) -> bool:
    """Whether `torch.set_default_device` pushed this mode, as opposed to a `with torch.device(...)` block."""
    return type(mode).__name__ == "DeviceContext" and "old_device" in vars(mode)


def is_in_backward() -> bool:
    return bool(running_backward_id() != -1)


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


def registered_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    """The module's own parameters and buffers, bypassing any override of `named_parameters`."""
    held = (*module._parameters.items(), *module._buffers.items())
    return [(name, tensor) for name, tensor in held if tensor is not None]


def own_parameters(module: nn.Module) -> list[Tensor]:
    return [parameter for parameter in module._parameters.values() if parameter is not None]


def submodules(module: nn.Module) -> list[nn.Module | None]:
    return list(module._modules.values())


def forward_hooks(module: nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def plain_attributes(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """What a module holds besides its registered parameters, buffers and children."""
    return ((name, value) for name, value in vars(module).items() if name not in _MODULE_BOOKKEEPING)


MODULE_REGISTRIES = ("_parameters", "_buffers", "_modules")
_MODULE_BOOKKEEPING = frozenset(vars(nn.Module()))


def moves_its_attributes(module: nn.Module) -> bool:
    """Whether `.to()` may reach more than parameters and buffers here, as it does in torchmetrics."""
    return type(module)._apply is not nn.Module._apply


def is_module_move(frame: FrameType) -> bool:
    return frame.f_code is nn.Module._apply.__code__


def is_transformed(tensor: Tensor) -> bool:
    """Whether `vmap` or another `torch.func` transform has wrapped the tensor."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def is_tracing() -> bool:
    return hasattr(torch._C, "_is_tracing") and bool(torch._C._is_tracing())


def local_part(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, which can be read with no collective."""
    return getattr(tensor, "_local_tensor", tensor) if hasattr(type(tensor), "to_local") else tensor


base_of = attrgetter("_base")  # the tensor that this one is a view of, or None


def version_of(tensor: Tensor) -> int:
    """The tensor's version counter, which rises with each in-place edit of it or of a view of it."""
    return 0 if tensor.is_inference() else tensor._version


def is_custom_backward(node: object) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def is_elementwise(name: str) -> bool:
    try:
        packet = getattr(torch.ops.aten, name)
    except (AttributeError, RuntimeError):
        return False
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in packet.overloads())


def iterates_plainly(loader: Any) -> bool:
    """Whether the loader serves its batches with `DataLoader`'s own code."""
    kind = type(loader)
    return all(getattr(kind, name, None) is getattr(DataLoader, name) for name in ("__iter__", "_get_iterator"))


def stored_values(sparse: Tensor) -> Tensor:
    """The values of a sparse tensor, coalesced or not."""
    return sparse._values() if sparse.is_sparse else sparse.values()


def foreach_norm(tensors: list[Tensor], dtype: torch.dtype | None) -> list[Tensor]:
    """The L2 norm of each tensor, in one call. They must share a device and a dtype."""
    return list(torch._foreach_norm(tensors, 2, dtype=dtype) if dtype else torch._foreach_norm(tensors, 2))


def optimizers_handed_to(scaler: Any) -> set[int]:
    """The ids of the optimizers that a gradient scaler has unscaled or stepped since its last `update`."""
    return set(scaler._per_optimizer_states)


def address_of(storage: torch.UntypedStorage) -> int:
    """A number that tells live storages apart, on a backend that has no pointers too."""
    return storage.data_ptr() if storage.device.type == "cpu" else int(storage._cdata)


def scale_of(scaler: Any) -> Tensor | None:
    """A gradient scaler's scale, on its device. None if it is disabled."""
    scale: Tensor | None = scaler._scale
    return scale


def first_scale_of(scaler: Any) -> float:
    return float(scaler._init_scale)


def has_skipped_last_step(scaler: Any) -> bool:
    """Whether a scaler has counted no good step since it last changed its scale. It costs one device read."""
    return not scaler._growth_tracker.item()


def is_initialized(device_type: str) -> bool:
    """Whether a backend is in use. `is_available` would start a driver that a forked worker cannot use."""
    return bool(getattr(vars(torch).get(device_type), "is_initialized", bool)())


def is_an_accelerator_in_use() -> bool:
    return any(map(is_initialized, ("cuda", "xpu", torch._C._get_privateuse1_backend_name())))


def whole_size(parameter: Tensor) -> int:
    """The parameter's number of elements. Under DeepSpeed's stage 3 it is empty between its uses."""
    return int(vars(parameter).get("ds_numel", parameter.numel()))


def is_in_a_custom_forward() -> bool:
    """Whether an autograd Function's `forward` is running. Only that and inference mode turn forward-mode AD off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def collectives() -> list[tuple[Any, str]]:
    """The callables, by owner and name, through which `torch.distributed`'s functions send tensors."""
    kinds = ("reduce", "gather", "scatter", "broadcast", "alltoall", "send", "recv")
    group, functional = torch.distributed.ProcessGroup, sys.modules.get("torch.distributed._functional_collectives")
    methods = [(group, name) for name in vars(group) if any(kind in name for kind in kinds)]
    return methods + [(functional, name) for name in ("all_reduce", "all_reduce_coalesced") if functional]


def arming_of_a_reducer() -> tuple[Any, str]:
    """The owner and name of the method by which a DDP wrapper's forward pass has the next backward pass reduced."""
    return vars(torch.distributed)["Reducer"], "prepare_for_backward"


def reducer_of(wrapper: nn.Module) -> Any:
    """A DDP wrapper's reducer. None if hooks in Python do its work."""
    return None if vars(wrapper).get("_use_python_reducer") else vars(wrapper).get("reducer")
