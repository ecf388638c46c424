"""Operands on different devices. A rehearsal runs the same rules on where each tensor would be."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import mode
from typing import NamedTuple

import torch

from sanity_callbacks.crash import optimizer_state
from sanity_callbacks.introspect import source
from sanity_callbacks.introspect.names import HeldAs, Holder
from sanity_callbacks.introspect.sites import Site
from sanity_callbacks.observe.origins import BATCH, MOVES, OUTSIDE, PARAMETER, Origin, ancestry
from sanity_callbacks.ops import placement
from sanity_callbacks.ops.losses import LOSSES
from sanity_callbacks.ops.placement import Placed
from sanity_callbacks.plugin import Call, Finding, Step, When, on_call, register
from sanity_callbacks.rehearsal import GPU, Rehearsal, on_rehearsal
from sanity_callbacks.rules.common.wording import BUILD_ONCE, REGISTER_LAYERS

_TWO_DEVICES = "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!"
_ON_DEVICE = "model.to(device)\nx, y = x.to(device), y.to(device)"

MODEL_DEVICE = register(
    "model-device",
    "A layer is not on the device of the data that reaches it.",
    "The input was moved and the layer was not. A `self.device` attribute moves nothing by itself.",
    (
        _TWO_DEVICES,
        "Expected object of device type cuda but got device type cpu for argument #1 'self' in call to "
        "_th_index_select",
        "Input type (torch.cuda.FloatTensor) and weight type (torch.FloatTensor) should be the same",
    ),
    failing="F.cross_entropy(model(x.to(device)), y.to(device))",
    fixed="model.to(device)\nF.cross_entropy(model(x.to(device)), y.to(device))",
    quiet_for="Models that are split over devices, sharded or offloaded on purpose.",
)
INPUT_DEVICE = register(
    "input-device",
    "A tensor from the batch was not moved.",
    "Lightning cannot see into a plain object that has no `to` method. skorch moves what it gives to `forward`, "
    "and hands `get_loss` the batch as it was loaded.",
    (_TWO_DEVICES, "Input type (torch.FloatTensor) and weight type (torch.cuda.FloatTensor) should be the same"),
    setup="model.to(device)",
    failing="model(x)",
    fixed="model(x.to(device))",
    quiet_for="Lengths, indices, and anything that the step moves itself.",
)
TARGET_DEVICE = register(
    "target-device",
    "The loss's target is not on the prediction's device.",
    "The target was rebuilt in the step, or never came through the loader. `torch.LongTensor(...)` and "
    "`torch.from_numpy` always give a tensor on the CPU.",
    (_TWO_DEVICES, "Expected object of device type cuda but got device type cpu for argument #2 'target'"),
    setup=_ON_DEVICE,
    failing="F.cross_entropy(model(x), torch.LongTensor(y.tolist()))",
    fixed="F.cross_entropy(model(x), torch.tensor(y.tolist(), device=x.device))",
    quiet_for="CTC, which takes its targets on the host.",
)
TENSOR_DEVICE = register(
    "tensor-device",
    "Some other tensor was left behind.",
    "Class weights, a hidden state, a mask, a plain attribute or a metric's state is on another device than the "
    "data. Only parameters and registered buffers move with a model. The code also covers `.numpy()` on a device "
    "tensor, sequence lengths that were moved although packing reads them on the host, and a device that the "
    "process does not have.",
    (
        _TWO_DEVICES,
        "Input and hidden tensors are not at the same device",
        "Encountered different devices in metric calculation",
        "can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu()",
        "'lengths' argument should be a 1D CPU int64 tensor",
        "CUDA error: invalid device ordinal",
    ),
    setup=_ON_DEVICE,
    failing="model(x + torch.randn(x.shape))",
    fixed="model(x + torch.randn(x.shape, device=x.device))",
    quiet_for="0-dim host scalars that an elementwise call only reads, and host indices.",
)

UNREGISTERED_MODULE = "unregistered-module"
_CODES = (MODEL_DEVICE, INPUT_DEVICE, TARGET_DEVICE, TENSOR_DEVICE, UNREGISTERED_MODULE)

_ADOPT = "assign the module to an attribute of the model, so that the two move together"
_DEVICE_WORDS = ("device", "cpu", "cuda", "should be the same", "placeholder storage")
_ROLES = {"hx": "the hidden state", "target": "the target", "weight": "the `weight`", "pos_weight": "the `pos_weight`"}


class _NamedBatchParts(set[object]):
    """The batch objects that a rehearsal has already warned about."""


class _BatchPart(NamedTuple):
    """An object in the batch that holds tensors."""

    path: tuple[object, ...]


class _Blame(NamedTuple):
    """What was left on the wrong device, and the edit that moves it."""

    code: str
    subject: str
    help: str
    cause: object
    made_at: Site | None = None
    holder: Holder | None = None


@on_call(When.FAILED, codes=_CODES)
def explain_devices(step: Step, call: Call) -> Iterator[Finding]:
    # A missing kernel's name holds a device's too, as "bitwise_and_cpu" does.
    if not call.error_mentions(*_DEVICE_WORDS) or call.error_mentions("not implemented for"):
        return
    # The rule on an optimizer's state has a better name for it.
    if call.error and any(mismatch.aspect == "device" for mismatch in optimizer_state.mismatches(call.error)):
        return
    operands = placement.placed(call.operands, step.origins, lambda tensor: tensor.device)
    if needed_on_host := _needed_on_host(call, operands):
        yield _left_on_device(step, call, needed_on_host, "is")
    elif len({operand.place for operand in operands}) > 1:
        clash = placement.clash(call, step.origins, lambda tensor: tensor.device) or operands
        yield from (finding for finding, _ in _findings(step, call, clash, _run_device(step), "is"))


@on_rehearsal(codes=_CODES)
def foresee_devices(step: Step, call: Call, rehearsal: Rehearsal) -> Iterator[Finding]:
    found = list(_findings(step, call, rehearsal.clash, GPU, "would be")) if rehearsal.clash else []
    if call.name in placement.HOST_ONLY and not call.get("force"):
        operands = placement.placed(call.operands, step.origins, rehearsal.place_of)
        if converted := _needed_on_host(call, operands):
            finding = _left_on_device(step, call, converted, "would be")
            found.append((finding, _Blame(TENSOR_DEVICE, "", "", "")))
    for finding, blame in found:
        attribute = blame.holder.top.rpartition(".")[2] if blame.holder else None
        if source.moved_behind_device_test(filter(None, (call.site, blame.made_at)), attribute):
            continue
        if isinstance(blame.cause, _BatchPart):  # one object that cannot be moved is one cause
            if blame.cause in step.state(_NamedBatchParts):
                continue
            step.state(_NamedBatchParts).add(blame.cause)
        notes = ["foreseen by `rehearse_gpu`: this run is on the CPU, and goes on unchanged"]
        if blame.holder:
            notes.append("a move made before the run began cannot be seen on a CPU; if there is one, ignore this")
        yield replace(finding, severity="warning", notes=(*finding.notes, *notes))


def _needed_on_host(call: Call, operands: list[Placed]) -> Placed | None:
    role = placement.HOST_ONLY.get(call.name)
    return next((operand for operand in operands if operand.role == role and operand.place.type != "cpu"), None)


def _left_on_device(step: Step, call: Call, operand: Placed, verb: str) -> Finding:
    what = "packing" if operand.role == "lengths" else "NumPy"
    name = step.describe(operand.origin, "the tensor", call.frame)
    return step.finding(
        TENSOR_DEVICE,
        call.site,
        f"{name} {verb} on {operand.place}, but {what} needs it on cpu",
        "pass `lengths.cpu()`" if operand.role == "lengths" else "convert it with `.detach().cpu().numpy()`",
        [f"it was made by {step.made_by(operand.origin)}" if operand.origin.parents else None],
    )


def _run_device(step: Step) -> torch.device:
    """The device that the run is meant for: the framework's, or else the one that most parameters are on."""
    if step.info.device is not None:
        return step.info.device
    parameters = [p for module in step.modules for p in module.parameters(recurse=False)]
    return mode([parameter.device for parameter in parameters] or [torch.device("cpu")])


def _findings(
    step: Step, call: Call, clash: list[Placed], device: torch.device, verb: str
) -> Iterator[tuple[Finding, _Blame]]:
    anchor = _anchor(clash, device)
    for misplaced in (operand for operand in clash if operand.place != anchor.place):
        blame = _blame(step, call, misplaced, anchor)
        consumer = step.layer(call.site.layer) if call.site.layer is not None else f"`{call.op.label}`"
        if blame.code == TARGET_DEVICE:
            other = f"the {'prediction' if misplaced.role == 'target' else 'target'} {verb}"
        elif blame.code in (MODEL_DEVICE, UNREGISTERED_MODULE):
            other = f"the data that reaches it {verb}"
        else:
            other = f"in {consumer} it meets a tensor"
        message = f"{blame.subject} {verb} on {misplaced.place}, but {other} on {anchor.place}"
        made_at = blame.made_at if blame.made_at and blame.made_at.file else None
        notes = [
            made_at and f"it comes from {made_at._replace(library_frame=None)}: `{source.line_text(*made_at[:2])}`",
            f"they meet in `{call.op.label}`",
        ]
        yield step.finding(blame.code, call.site, message, blame.help, notes, cause=blame.cause), blame


def _anchor(clash: list[Placed], device: torch.device) -> Placed:
    """An operand that is where the user wants them all."""
    data = [o for o in clash if o.origin.fields or o.role == "input" or (o.origin.from_model and o.origin.parents)]
    on_device = [o for o in clash if o.place.type == device.type and device.index in (None, o.place.index)]
    if device.type == "cpu":  # data that was sent to an accelerator shows what was meant
        on_device = [operand for operand in data if operand.place.type != "cpu"] or on_device
    return (on_device or [operand for operand in clash if operand.place.type != "cpu"] or clash)[0]


def _first_misplaced(operand: Placed) -> Origin:
    """The earliest tensor behind this operand that was already on the wrong device."""

    def is_misplaced(origin: Origin) -> bool:
        return origin is operand.origin or origin.place == operand.place

    starts = [one for one in ancestry([operand.origin], is_misplaced) if not any(map(is_misplaced, one.parents))]
    kinds = [PARAMETER, BATCH, OUTSIDE]
    return min(starts, key=lambda origin: (not origin.shape, kinds.index(origin.op) if origin.op in kinds else 3))


def _blame(step: Step, call: Call, misplaced: Placed, anchor: Placed) -> _Blame:
    first = _first_misplaced(misplaced)
    tensor = first.tensor()
    holder = step.names.holder(tensor, call.frame) if tensor is not None and not first.parents else None
    if holder and holder.held_as is HeldAs.VARIABLE and holder.module is None and first.op is not PARAMETER:
        variable, holder = holder, None
    else:
        variable = None
    is_loss = call.name in LOSSES and call.op.functional
    if is_loss and misplaced.role == "input" and anchor.role == "target" and first.op is not PARAMETER:
        advice = "put both on one device: `target.to(prediction.device)`"
        return _Blame(TARGET_DEVICE, "the prediction", advice, None, first.site)
    is_registered = holder is not None and holder.held_as is HeldAs.REGISTERED
    if holder and is_registered and is_loss and misplaced.role.endswith("weight") and first.op is not PARAMETER:
        advice = "build the criterion before the run starts, so that it is moved; or move it with `.to(x.device)`"
        blame = _Blame(TENSOR_DEVICE, str(holder), advice, holder.name)
    elif first.op is PARAMETER or is_registered:
        blame = _blame_layer(step, call, holder, anchor)
    elif first.op is BATCH:
        blame = _blame_batch(step, first)
    elif holder:
        blame = _blame_attribute(step, holder)
    else:
        blame = _blame_step(step, call, misplaced, first, variable)
    if is_loss and misplaced.role == "target":
        subject = blame.subject if blame.subject == "the target" else f"the target, {blame.subject},"
        return blame._replace(code=TARGET_DEVICE, subject=subject)
    return blame


def _blame_layer(step: Step, call: Call, holder: Holder | None, anchor: Placed) -> _Blame:
    built_at = step.record.uses.layers_built.get(id(call.site.layer))
    if built_at and (holder is None or holder.held_as is HeldAs.VARIABLE):
        subject = f"a {type(built_at.layer).__name__} that is built in the step"
        return _Blame(UNREGISTERED_MODULE, subject, BUILD_ONCE, built_at[:2], built_at)
    if holder is None:
        layer = call.site.layer
        return _Blame(MODEL_DEVICE, step.layer(layer), _ADOPT, id(layer))
    if holder.held_as is HeldAs.ATTRIBUTE:
        layer_holder = step.names.holder(holder.module)
        subject = str(layer_holder if layer_holder and layer_holder.held_as is HeldAs.ATTRIBUTE else holder)
        return _Blame(UNREGISTERED_MODULE, subject, REGISTER_LAYERS, holder.top, _assignment(step, holder), holder)
    if holder.held_as is HeldAs.VARIABLE:
        return _Blame(MODEL_DEVICE, str(holder), _ADOPT, holder.top, None, holder)
    device = anchor.place
    if step.info.device is not None and step.info.device.type == device.type:
        advice = "build the layer before the run starts and leave it be; or move its input to it, and its output back"
    else:
        accelerator = "gpu" if device.type == "cuda" else device.type
        default = f'move the model as well: `model.to("{device}")`'
        advice = step.advice("move-model", default, accelerator=accelerator, device=device)
    return _Blame(MODEL_DEVICE, step.layer(holder.module), advice, id(holder.module))


def _blame_batch(step: Step, first: Origin) -> _Blame:
    field = step.origins.field_of(first)
    assert field is not None
    advice = step.advice("move-batch", "move it before use, and keep the result: `x = x.to(device)`")
    return _Blame(INPUT_DEVICE, f"`{field.name}`", advice, _BatchPart(field.path[:-1]))


def _blame_attribute(step: Step, holder: Holder) -> _Blame:
    owner = step.names.holder(holder.module) if holder.module is not None else None
    if owner and owner.held_as is HeldAs.REGISTERED and holder.name == holder.top:
        name = holder.name.removeprefix("self.")
        advice = f'register it, so that it moves with the model: `self.register_buffer("{name}", ...)`'
    elif holder.module is not None and not (owner and owner.held_as is HeldAs.REGISTERED):
        advice = REGISTER_LAYERS if holder.held_as is HeldAs.ATTRIBUTE else _ADOPT
    else:
        advice = "keep it as a buffer of an `nn.Module` that is moved, or move it where it is used: `.to(x.device)`"
    return _Blame(TENSOR_DEVICE, str(holder), advice, (holder.owner, holder.top), _assignment(step, holder), holder)


def _blame_step(step: Step, call: Call, misplaced: Placed, first: Origin, variable: Holder | None) -> _Blame:
    subject = str(variable) if variable else _ROLES.get(misplaced.role, "a tensor")
    if first.parents and (first.op.name in MOVES):
        advice = f"drop the `{first.op.label}`, or move the result back with `.to(x.device)`"
        if first.op.name == "type":
            advice = f"that type is a CPU type; cast with `.to({first.dtype})`, which keeps the device"
        return _Blame(TENSOR_DEVICE, step.describe(first, subject), advice, first.site[:2], first.site)
    made_at: Site | None = first.site
    if first.op is OUTSIDE:
        made_at = source.constructor_before(first.site if first.site.file else call.site, variable is None)
    if made_at is None:  # it comes from outside the step
        advice = "move it where it is used: `.to(x.device)`"
        return _Blame(TENSOR_DEVICE, subject, advice, (subject, first.site[:2]), None, variable)
    if made_at.is_within("torchmetrics"):
        advice = BUILD_ONCE.replace("layer", "metric")
    elif made_at.is_in_a_library:  # the library's own tensor
        advice = ""
    elif first.op is OUTSIDE:
        advice = "that constructor always gives a CPU tensor; use `torch.as_tensor(data, device=x.device)`"
    else:
        advice = "make it on the device of the data, `x`: pass `device=x.device`"
    return _Blame(TENSOR_DEVICE, subject, advice, made_at[:2], made_at)


def _assignment(step: Step, holder: Holder) -> Site | None:
    owners = (module for name, module in step.names.registered_modules() if name == holder.owner)
    owner = next(owners, None)
    return source.assignment_of(owner, holder.top.removeprefix("self.")) if holder.top.startswith("self.") else None
