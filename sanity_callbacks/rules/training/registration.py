"""Layers and parameters that run, and that no optimizer will ever update."""

from collections.abc import Iterator

from torch import Tensor, nn

from sanity_callbacks.introspect.names import HeldAs
from sanity_callbacks.observe.origins import OUTSIDE, Origin
from sanity_callbacks.ops.optimizers import optimized, optimized_anywhere
from sanity_callbacks.plugin import Finding, Step, When, on_step, register
from sanity_callbacks.rules.common.wording import BUILD_ONCE, REGISTER_LAYERS

UNREGISTERED_MODULE = register(
    "unregistered-module",
    "A layer runs, but is never moved, trained or saved.",
    "The layer sits in a plain list or dict, or is built inside `forward`, so the model does not know of it. On "
    "a GPU that is an error. On the CPU the run goes through and the layer keeps its random weights: a warning. "
    "`nn.Parameter(...).to(device)` also gets a warning: the move gives a plain tensor, which is never trained.",
    ("Input type (torch.cuda.FloatTensor) and weight type (torch.FloatTensor) should be the same",),
    setup="stage = nn.Linear(6, 6)",
    failing="model.stages = [stage]\nF.cross_entropy(model(model.stages[0](x)), y).backward()",
    fixed="model.stages = nn.ModuleList([stage])\nF.cross_entropy(model(model.stages[0](x)), y).backward()",
    quiet_for="Layers that are stateless, frozen or in eval mode, EMA copies, and layers that some optimizer owns.",
)


@on_step(When.END, codes=UNREGISTERED_MODULE)
def flag_untrained_layers(step: Step) -> Iterator[Finding]:
    if not step.record.trained_losses:
        return
    owned = optimized(step.info.optimizers)
    built = (
        parameter
        for site in step.record.uses.layers_built.values()
        if site.layer is not None
        for parameter in site.layer.parameters()
    )
    suspects = {
        origin
        for origin in (*step.origins.parameters, *filter(None, map(step.origins.find, built)))
        if origin.grad and id(origin.tensor()) not in owned and origin not in step.record.uses.gradients_asked_for
    }
    if not suspects:
        return
    findings = {}
    for use in step.record.backpropagated():
        for parameter in suspects.intersection(use.parents):
            if finding := _finding(step, parameter, use):
                findings[id(parameter.tensor())] = finding
    owned = optimized_anywhere() if findings else set()
    yield from sorted((findings[key] for key in findings.keys() - owned), key=lambda finding: finding.message)


def _finding(step: Step, parameter: Origin, use: Origin) -> Finding | None:
    layer: nn.Module | None = use.site.layer
    is_foreign_layer = layer is not None and layer not in step.modules
    holder = step.names.holder(parameter.tensor())
    if is_foreign_layer and layer is not None and not layer.training:
        return None
    if site := step.record.uses.layers_built.get(id(layer)):
        message = f"`{type(layer).__name__}` is built inside the step, so its weights are random and never trained"
        return step.finding(UNREGISTERED_MODULE, site, message, BUILD_ONCE, severity="warning", cause=site[:2])
    # Sharding wrappers keep their working copies of parameters in private attributes.
    if holder and holder.held_as is HeldAs.ATTRIBUTE and (is_foreign_layer or "._" not in holder.name):
        kept = step.names.holder(layer) if is_foreign_layer else None
        message = f"{kept or holder} is not registered with the model, so it is never trained, saved or moved"
        notes = ["the loss depends on it, and no optimizer holds its parameters"]
        advice = f"{REGISTER_LAYERS}; if it is meant to stay fixed, call `.requires_grad_(False)`"
        return step.finding(UNREGISTERED_MODULE, use.site, message, advice, notes, "warning", holder.top)
    return None


@on_step(When.END, codes=UNREGISTERED_MODULE)
def flag_copied_parameters(step: Step) -> Iterator[Finding]:
    copies = {
        origin: source
        for origin in step.origins
        if origin.op is OUTSIDE and origin.grad and origin not in step.record.uses.gradients_asked_for
        if (source := _copied_parameter(origin.tensor())) is not None and not step.names.holder(source)
    }
    if not copies:
        return
    trained = set(step.record.backpropagated())
    held = {origin: holder for origin in copies if origin in trained and (holder := step.names.holder(origin.tensor()))}
    owned = optimized_anywhere() if held else set()
    for origin, holder in held.items():
        if id(copies[origin]) not in owned:
            message = f"{holder} is a copy of a parameter and not a parameter, so it is never trained or saved"
            notes = ["`.to()`, `.cuda()` and casts turn an `nn.Parameter` into a plain tensor"]
            advice = "assign the `nn.Parameter` itself, with any move or cast inside it: `nn.Parameter(data.to(...))`"
            yield step.finding(UNREGISTERED_MODULE, origin.site, message, advice, notes, "warning", holder.top)


def _copied_parameter(tensor: Tensor | None) -> nn.Parameter | None:
    """The parameter that this tensor is a moved or cast copy of."""
    node = tensor.grad_fn if tensor is not None else None
    if node is None or not node.name().startswith("ToCopyBackward"):
        return None
    leaf = getattr(node.next_functions[0][0], "variable", None)
    return leaf if isinstance(leaf, nn.Parameter) else None
