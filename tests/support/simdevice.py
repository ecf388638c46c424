"""A second torch device, "sim", for machines without a GPU.

It computes on the host and keeps CUDA's placement rules: operands share a device, except 0-dim
host scalars read by elementwise ops, host indices, sequence lengths and copies. It counts kernels and
device-to-host reads in `stats`.

An index out of range ends in a "device-side assert" that names nothing, and that is late and lasting, as CUDA's is: the
kernel returns zeros, and the host runs on until it waits for the device or its queue of launches is full. A read waits,
and so does an upload unless it is `non_blocking`. From then on every kernel raises until `reset()`, which can also have
a library or the next launch be the first to notice.

`pin_memory()` gives a pinned block. Once a `non_blocking` upload has read one, CUDA's allocator records an event when
it is freed, which aborts the process after an assert. Here `stats.aborts` counts those.

It does not model streams, autocast, memory or CUDA's own dtype coverage, and it cannot run
sparse gradients, nested tensors, lazy modules, CTC with host lengths or torch.func.
"""

import contextlib
import functools
import weakref
from dataclasses import dataclass

import torch
import torch.utils.checkpoint
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
_setup_privateuseone_for_python_backend(rename="sim")
torch.utils.checkpoint.DefaultDeviceType.set_device_type("cpu")  # else host runs would ask sim for autocast
torch.accelerator.empty_cache = lambda: None  # accelerate empties that of any device, and this one has none
DEVICE = torch.device("sim", 0)

_COPIES = {aten._to_copy, aten.copy_, aten.to, aten._has_compatible_shallow_copy_type}
_HOST_ARGUMENTS = {  # positions of the arguments that may stay on the host
    aten.index: (1,),
    aten.index_put: (1,),
    aten.index_put_: (1,),
    aten._index_put_impl_: (1,),
    aten._pack_padded_sequence: (1,),
}
_SCALAR_READERS = {aten.fill_, aten.masked_fill, aten.masked_fill_, aten.index_fill, aten.index_fill_, aten.where}
_SYNCS = {
    *(aten._local_scalar_dense, aten.equal, aten.allclose, aten.nonzero),
    *(aten.masked_select, aten.bincount, aten._unique2, aten.unique_dim),
}
_ASSERTS = (
    "out of bounds",
    "out of range",
    "between 0 and 1",
    "Class values must",
    "valid range",
    "idx >= 0",
    "probability tensor",
    "p_in >= 0",
    "Number of elements of source",
    "invalid multinomial",
    "invalid Poisson rate",
    "allocated size does not match",
    "invalid max index",
    "offsets[-1]",
)
_ASSERTED = object()
_QUEUED_LAUNCHES = 1024
_ASSERT_ERROR = """CUDA error: device-side assert triggered
CUDA kernel errors might be asynchronously reported at some other API call, so the stacktrace below might be incorrect.
For debugging consider passing CUDA_LAUNCH_BLOCKING=1
Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.
"""
_LIBRARY_ERRORS = {
    **dict.fromkeys((aten.addmm, aten.mm, aten.bmm), "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `gemm`"),
    **dict.fromkeys((aten.convolution, aten.native_batch_norm), "cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"),
}


@dataclass
class Stats:
    kernels: int = 0
    host_reads: int = 0
    waits: int = 0  # reads, and uploads that block
    asserts: int = 0
    aborts: int = 0


stats = Stats()


@dataclass
class _Context:
    has_asserted: bool = False
    is_dead: bool = False  # the host has found out
    launches_since: int = 0  # the assert
    first_to_notice: str = "wait"


_context = _Context()
_pinned_blocks = {}  # by address: whether an upload has read it without waiting


def reset(first_to_notice="wait"):
    """Stands for a new process. Besides a wait, a "library" such as cuBLAS or any "launch" may meet an assert."""
    vars(_context).update(vars(_Context(first_to_notice=first_to_notice)))
    _pinned_blocks.update(dict.fromkeys(_pinned_blocks, False))


def synchronize():
    _notice(getattr(torch, "AcceleratorError", RuntimeError), _ASSERT_ERROR)


def _notice(kind, text):
    # Backward runs on a device thread, where an exception from Python would abort the process.
    if _context.has_asserted and torch._C._current_graph_task_id() == -1:
        _context.is_dead = True
        raise kind(text)


def _launch(op):
    """A kernel that comes after an assert."""
    _context.launches_since += 1
    if _context.is_dead or _context.first_to_notice == "launch" or _context.launches_since > _QUEUED_LAUNCHES:
        synchronize()
    elif _context.first_to_notice == "library" and op.overloadpacket in _LIBRARY_ERRORS:
        _notice(RuntimeError, _LIBRARY_ERRORS[op.overloadpacket])


def _pin_memory(tensor, device=None):
    if _is_pinned(tensor):
        return tensor
    block = torch.empty(max(tensor.nbytes, 8), dtype=torch.uint8)
    _pinned_blocks[block.data_ptr()] = False
    weakref.finalize(block.untyped_storage(), _free_pinned, block.data_ptr())
    return torch.empty(0, dtype=tensor.dtype).set_(block.untyped_storage(), 0, tensor.shape).copy_(tensor)


def _is_pinned(tensor, device=None):
    return _address_of(tensor) in _pinned_blocks


def _address_of(tensor):
    is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    return tensor.untyped_storage().data_ptr() if is_plain else None


def _free_pinned(address):
    stats.aborts += _pinned_blocks.pop(address) and _context.has_asserted


torch.Tensor.pin_memory, torch.Tensor.is_pinned = _pin_memory, _is_pinned


class SimTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        with torch.inference_mode(host.is_inference()):
            tensor = torch.Tensor._make_wrapper_subclass(
                cls,
                host.shape,
                strides=host.stride(),
                storage_offset=host.storage_offset(),
                dtype=host.dtype,
                device=DEVICE,
            )
        tensor.host = host
        return tensor

    def __repr__(self):
        return f"{self.host!r} on sim:0"

    def __reduce_ex__(self, protocol):
        return _restore, (self.host, self.requires_grad, isinstance(self, torch.nn.Parameter))

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert sim:0 device type tensor to numpy. Use Tensor.cpu() first.")
        return self.detach().cpu().numpy()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run(op, *args, **(kwargs or {}))


def _restore(host, requires_grad, is_parameter):
    tensor = SimTensor(host)
    return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)


def _check_placement(op, args, kwargs, values):
    if op.overloadpacket in _COPIES:
        return
    if op.overloadpacket is aten._pack_padded_sequence and not _is_host(args[1]):
        raise RuntimeError("'lengths' argument should be a 1D CPU int64 tensor, but got 1D sim:0 Long tensor")
    if not any(map(_is_host, values)):
        return
    exempt = _HOST_ARGUMENTS.get(op.overloadpacket, ())
    bound = [a for i, a in enumerate(args) if i not in exempt]
    hosted = [t for t in tree_leaves((bound, kwargs)) if _is_host(t)]
    if hosted and (any(t.dim() > 0 for t in hosted) or not _reads_host_scalars(op, args)):
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, sim:0 and cpu!"
        )


def _reads_host_scalars(op, args):
    if op._schema.is_mutable and _is_host(args[0]):
        return False
    name = op.overloadpacket.__name__
    pure = getattr(aten, name.removesuffix("_"), op.overloadpacket)
    elementwise = any(torch.Tag.pointwise in getattr(pure, overload).tags for overload in pure.overloads())
    return (
        elementwise or op.overloadpacket in _SCALAR_READERS or name.startswith(("_foreach", "index_put", "_index_put"))
    )


def _waits_for_device(op, args):
    """Whether the host must read something back: a value, or a shape that depends on values."""
    if op.overloadpacket is aten.index:
        return any(isinstance(i, SimTensor) and i.dtype == torch.bool for i in args[1])
    if op.overloadpacket is aten.one_hot:
        return args[1:] in ((), (-1,))
    return op.overloadpacket in _SYNCS or (op.overloadpacket is aten.copy_ and _is_host(args[0]))


def _is_host(value):
    return isinstance(value, torch.Tensor) and not isinstance(value, SimTensor)


def _to_host(value):
    if isinstance(value, SimTensor):
        return value.host
    if isinstance(value, torch.device) and value.type == "sim":
        return torch.device("cpu")
    return value


def _copy_layout(tensor):
    """After `transpose_` and its kind, give the wrapper its host tensor's new shape."""
    host = tensor.host
    if (host.shape, host.stride()) != (tensor.shape, tensor.stride()):
        with (
            torch._C._PreserveDispatchKeyGuard(),
            torch._C._DisableTorchDispatch(),
            torch._C._IncludeDispatchKeyGuard(torch._C.DispatchKey.Meta),
        ):
            torch.Tensor.as_strided_(tensor, host.shape, host.stride(), host.storage_offset())


def _assert_on_device(op, args, kwargs):
    """The kernel has been launched, and the host goes on with a result of the right shape."""
    stats.asserts += not _context.has_asserted
    _context.has_asserted = True
    if op._schema.is_mutable:
        return _to_host(args[0])
    args, kwargs = tree_map_only(torch.Tensor, lambda t: torch.empty_like(_to_host(t), device="meta"), (args, kwargs))
    with contextlib.suppress(Exception):
        return tree_map_only(torch.Tensor, lambda t: torch.zeros(t.shape, dtype=t.dtype), op(*args, **kwargs))
    return synchronize()  # the shape depends on values, which takes a read


@functools.cache
def _is_composite(op):
    is_run_whole = op.overloadpacket in (*_COPIES, aten.one_hot)
    return not is_run_whole and op.has_kernel_for_dispatch_key("CompositeImplicitAutograd")


def _run(op, *args, **kwargs):
    if op.overloadpacket in (aten._thnn_fused_lstm_cell, aten._thnn_fused_gru_cell):
        return (_lstm_cell if op.overloadpacket is aten._thnn_fused_lstm_cell else _gru_cell)(*args, **kwargs)
    if _is_composite(op):
        return op.decompose(*args, **kwargs)  # under inference mode these arrive whole
    values, layout = tree_flatten((args, kwargs))
    _check_placement(op, args, kwargs, values)
    leaves_device = kwargs.get("device") is not None and torch.device(kwargs["device"]).type == "cpu"
    is_read = leaves_device or _waits_for_device(op, args)
    is_upload = op.overloadpacket is aten.copy_ and _is_host(args[1])
    is_blocking = is_upload and not any(args[2:])
    if is_read or is_blocking:
        stats.waits += 1
        synchronize()
    elif _context.has_asserted and not op.is_view:
        _launch(op)
    if is_upload and not is_blocking and _is_pinned(args[1]):
        _pinned_blocks[_address_of(args[1])] = True
    stats.kernels += not op.is_view
    stats.host_reads += is_read
    given = {id(_to_host(t)): t for t in values if isinstance(t, torch.Tensor)}
    host_args, host_kwargs = tree_unflatten(map(_to_host, values), layout)
    try:
        result = op(*host_args, **host_kwargs)
    except (IndexError, RuntimeError) as error:
        if op.is_view or not any(text in str(error) for text in _ASSERTS) or "Dimension" in str(error):
            raise
        result = _ASSERTED
    if result is _ASSERTED:  # outside the handler, so that the host's own message is not chained to it
        result = _assert_on_device(op, args, kwargs)
    if leaves_device:
        return result
    if torch.Tag.inplace_view in op.tags and isinstance(args[0], SimTensor):
        _copy_layout(args[0])
    if op.overloadpacket is aten._pack_padded_sequence:
        return SimTensor(result[0]), result[1]

    def to_device(value):
        if not isinstance(value, torch.Tensor):
            return value
        return given[id(value)] if id(value) in given and not op.is_view else SimTensor(value)

    return tree_map(to_device, result)


def _empty(size, *, dtype=None, **_):
    return SimTensor(torch.empty(size, dtype=dtype))


def _empty_strided(size, stride, *, dtype=None, **_):
    return SimTensor(torch.empty_strided(size, stride, dtype=dtype))


def _copy_from(source, destination, non_blocking=False):
    _to_host(destination).copy_(_to_host(source))
    return destination


def _arange(*args, **kwargs):
    return SimTensor(torch.arange(*args, dtype=kwargs.get("dtype")))


def _eye(*args, **kwargs):
    return SimTensor(torch.eye(*args, dtype=kwargs.get("dtype")))


def _linspace(*args, **kwargs):
    return SimTensor(torch.linspace(*args, dtype=kwargs.get("dtype")))


def _randperm(n, **kwargs):
    return SimTensor(torch.randperm(n, dtype=kwargs.get("dtype") or torch.int64))


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = input_gates + hidden_gates + (0 if input_bias is None else input_bias + hidden_bias)
    keep, forget, update, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + keep.sigmoid() * update.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        input_gates, hidden_gates = input_gates + input_bias, hidden_gates + hidden_bias
    (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = input_gates.chunk(3, 1), hidden_gates.chunk(3, 1)
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return new + (x_keep + h_keep).sigmoid() * (hidden - new), input_gates


_library = torch.library.Library("aten", "IMPL")
for _name, _kernel in {
    "empty.memory_format": _empty,
    "empty_strided": _empty_strided,
    "_copy_from": _copy_from,
    "arange": _arange,
    "arange.start": _arange,
    "arange.start_step": _arange,
    "eye": _eye,
    "linspace": _linspace,
    "randperm": _randperm,
}.items():
    _library.impl(_name, _kernel, "PrivateUse1")
for _name, _kernel in {
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_gru_cell": _gru_cell,
    "one_hot": lambda *args: _run(aten.one_hot.default, *args),
}.items():
    _library.impl(_name, _kernel, "AutogradPrivateUse1")
