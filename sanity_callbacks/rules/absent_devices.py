"""Code that spells out a device which this machine does not have."""

from collections.abc import Iterator

from sanity_callbacks.checking.registry import When, on_call
from sanity_callbacks.checking.step import Step
from sanity_callbacks.observe.calls import Call
from sanity_callbacks.observe.sites import frames_of
from sanity_callbacks.observe.torch_internals import is_module_move
from sanity_callbacks.report import Finding

_ABSENT = {
    "not compiled with cuda": "CUDA",
    "found no nvidia driver": "CUDA",
    "no cuda gpus are available": "CUDA",
    "cannot initialize cuda": "CUDA",
    "tensor not available": "CUDA",
    "deserialize object on a cuda device": "CUDA",
    "not linked with support for mps": "MPS",
    "not compiled with xpu": "XPU",
}


@on_call(When.FAILED, codes=("tensor-device", "model-device"))
def explain_absent_device(step: Step, call: Call) -> Iterator[Finding]:
    kind = next((kind for words, kind in _ABSENT.items() if call.error_mentions(words)), None)
    if kind is None or call.error is None or call.site.by_framework:
        return
    is_model = any(map(is_module_move, frames_of(call.error)))
    otherwise = step.advice("use-run-device", "take the device from the model: `next(model.parameters()).device`")
    advice = f"write `.to(x.device)` or `device=x.device` for a tensor `x` of the batch, or {otherwise}"
    what = "a layer" if is_model else "a tensor"
    message = f"this line puts {what} on {kind}, but the run is on {step.info.device or 'a machine without it'}"
    if call.error_mentions("deserialize"):
        message, advice = f"this file was saved from {kind}, which this machine lacks", 'pass `map_location="cpu"`'
    yield step.finding("model-device" if is_model else "tensor-device", call.site, message, advice)
