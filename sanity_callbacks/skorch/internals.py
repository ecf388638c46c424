"""Every read of skorch's private attributes and local variables, so that a new release has one file to break."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from sanity_callbacks.authors import comes_from
from sanity_callbacks.introspect.sites import frames_of
from sanity_callbacks.step.adapter import FrameworkState


def modules(net: Any) -> dict[str, nn.Module]:
    """The net's modules, by attribute name. A net may name them itself, and then has no `module_`."""
    return {name: part for name, part in _parts(net, (*net._modules, "module")).items() if isinstance(part, nn.Module)}


def criteria(net: Any) -> dict[str, Any]:
    return _parts(net, (*net._criteria, "criterion"))


def optimizers(net: Any) -> list[Any]:
    return list(_parts(net, net._optimizers).values())


def _parts(net: Any, names: Any) -> dict[str, Any]:
    found = {f"{name}_": getattr(net, f"{name}_", None) for name in names}
    return {name: part for name, part in found.items() if part is not None}


def variables_of(error: BaseException, function: str, net: Any = None) -> dict[str, Any]:
    """The locals of the innermost skorch function of this name that the error has passed through."""
    frames = (frame for frame in frames_of(error) if comes_from(frame, "skorch"))
    named = (frame.f_locals for frame in frames if frame.f_code.co_name == function)
    return next((known for known in named if net is None or known["self"] is net), {})


def failed_batch(net: Any, error: BaseException) -> tuple[str | None, Any, int | None]:
    """The stage, the batch and its index at the error. If the loader has failed, the batch is the previous one."""
    known = variables_of(error, "run_single_epoch", net)
    if not known:
        return None, None, None
    return "train" if known["training"] else "validation", known.get("batch"), known.get("batch_count")


def is_fitting(net: Any, error: BaseException) -> bool:
    return bool(variables_of(error, "fit_loop", net))


def failed_prediction(net: Any, error: BaseException) -> tuple[Any, Any, Any]:
    """The failed prediction's `X`, its loader, and its batch if that was loaded."""
    known = variables_of(error, "forward_iter", net)
    return known.get("X"), known.get("iterator"), variables_of(error, "evaluation_step", net).get("batch")


def framework_state(error: BaseException) -> FrameworkState:
    infer, innermost = variables_of(error, "infer"), frames_of(error)[0]
    output = None
    if comes_from(innermost, "skorch"):
        output = innermost.f_locals.get("y_pred" if innermost.f_code.co_name == "get_loss" else "y_infer")
    return FrameworkState(
        keywords=infer.get("x_dict", infer["x"]) if isinstance(infer.get("x"), Mapping) else None,
        output=output,
        needs_one_score=innermost.f_code.co_name == "infer",
        is_checking_data=bool(variables_of(error, "get_split_datasets") or variables_of(error, "check_data")),
        is_making_tensors=bool(variables_of(error, "to_tensor")),
        pair=variables_of(error, "unpack_data").get("data"),
    )
