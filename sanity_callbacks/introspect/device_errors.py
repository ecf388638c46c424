"""Tells apart the errors of an accelerator by their text, since all of CUDA's have one type."""

import torch

from sanity_callbacks.introspect.error_text import mentions

NO_SUCH_GPU = "invalid device ordinal"

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "std::bad_alloc")
# These are specific, since torch adds a hint about "device-side assertions" to every runtime error.
_ASSERT = ("device-side assert triggered", "cudaerrorassert")
_RUNTIME = ("cuda error", "cuda runtime error", "cuda driver error", "hip error", "triton error")
# A library reports only that its own launch has failed.
_LIBRARY = (
    *("cublas_status_", "cudnn_status_", "cusparse_status_", "cusolver_status_", "cufft_", "curand_status_"),
    *("cudnn error", "cudnn frontend error", "valid cudnn algorithm", "unable to find an engine"),
    *("unhandled cuda error", "hipblas_status_", "miopenstatus"),
)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether memory ran out, on a device or on the host."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and mentions(error, *_OUT_OF_MEMORY)


def is_assert(error: BaseException) -> bool:
    """Whether the error is a device-side assert, or the out-of-bounds error that MPS raises instead."""
    is_on_mps = _is_accelerator_error(error) and mentions(error, "out of bounds") and not mentions(error, *_RUNTIME)
    return is_on_mps or (isinstance(error, RuntimeError) and mentions(error, *_ASSERT))


def is_library_failure(error: BaseException) -> bool:
    """Whether cuBLAS, cuDNN or a similar library failed, as they do after an assert and for other reasons."""
    return isinstance(error, RuntimeError) and mentions(error, *_LIBRARY)


def is_device_error(error: BaseException) -> bool:
    """Whether an earlier kernel may be the cause, so that the device must not be read."""
    is_from_runtime = _is_accelerator_error(error) or (isinstance(error, RuntimeError) and mentions(error, *_RUNTIME))
    is_of_this_call = is_out_of_memory(error) or mentions(error, NO_SUCH_GPU)
    return is_assert(error) or ((is_from_runtime or is_library_failure(error)) and not is_of_this_call)


def _is_accelerator_error(error: BaseException) -> bool:
    return isinstance(error, getattr(torch, "AcceleratorError", ()))
