"""An optimizer's state that no longer fits its parameters."""

from collections.abc import Iterator

from sanity_callbacks.crash import optimizer_state
from sanity_callbacks.introspect.error_text import DTYPE_WORDS, SHAPE_WORDS
from sanity_callbacks.ops.values import dtype_name
from sanity_callbacks.plugin import Crash, Finding, Phase, Step, on_crash

_FUSED = "must have same dtype, device, and layout"  # the one complaint of CUDA's fused kernels
_WORDS = {
    "device": ("device", "cpu", "cuda"),
    "dtype": DTYPE_WORDS,
    "shape": (*SHAPE_WORDS, _FUSED),
    "strides": (_FUSED,),
}
_CODES = {"device": "tensor-device", "dtype": "tensor-dtype", "shape": "tensor-shape", "strides": "tensor-shape"}
_FIX_THE_GRADIENT = "where the gradient is assigned, make it like its parameter: `torch.empty_like(p).copy_(gradient)`"
_ADVICE = {
    "device": "move the model first, then build the optimizer and call its `load_state_dict`, which moves the state",
    "dtype": "cast the model first, then build the optimizer and call its `load_state_dict`, which casts the state",
    "shape": "build a new optimizer after a layer has changed, and load state only from the same model",
    "strides": "give each tensor of the state its parameter's memory format: `torch.empty_like(p).copy_(tensor)`",
}


@on_crash(phase=Phase.UPDATE, codes=_CODES.values(), hides=("model-device", "input-shape"))
def explain_optimizer_state(step: Step, crash: Crash) -> Iterator[Finding]:
    mismatches = [
        mismatch for mismatch in optimizer_state.mismatches(crash.error) if crash.mentions(*_WORDS[mismatch.aspect])
    ]
    if not mismatches:
        return
    optimizer, parameter, key, tensor, aspect = mismatches[0]
    if aspect == "device":
        states = [f"is on {one.device}" for one in (tensor, parameter)]
    elif aspect == "dtype":
        states = [f"is {dtype_name(one.dtype)}" for one in (tensor, parameter)]
    elif aspect == "strides":
        states = [f"has strides {one.stride()}" for one in (tensor, parameter)]
    else:
        states = [f"has shape {tuple(one.shape)}" for one in (tensor, parameter)]
    name = step.names.holder(parameter) or "a parameter"
    affected = len({id(mismatch.parameter) for mismatch in mismatches})
    yield step.finding(
        _CODES[aspect],
        optimizer_state.site_of_step(crash.error),
        f"{type(optimizer).__name__}'s `{key}` for {name} {states[0]}, but the parameter {states[1]}",
        _FIX_THE_GRADIENT if key == "grad" else _ADVICE[aspect],
        [f"{affected} parameters are affected" if affected > 1 else None],
    )
