"""The calls that layers make, and how the rules on dtypes and shapes name them."""

from itertools import chain

from torch import Tensor, nn

from sanity_callbacks.authors import comes_from
from sanity_callbacks.crash.history import History
from sanity_callbacks.observe.calls import tensors_in
from sanity_callbacks.observe.ops import EMBEDDINGS, FORWARD, NORMS, WEIGHTED
from sanity_callbacks.observe.origins import PARAMETER, Origin
from sanity_callbacks.plugin import Call, Step

ATTENTION = frozenset({"multi_head_attention_forward", "scaled_dot_product_attention"})
PRODUCTS = frozenset({"matmul", "rmatmul", "mm", "bmm", "mv", "addmm", "baddbmm", "einsum", "tensordot", "dot"})
LAYER_CALLS = WEIGHTED | NORMS | EMBEDDINGS | ATTENTION | PRODUCTS | {FORWARD}

_WEIGHT_ROLES = ("weight", "params", "w_ih", "in_proj_weight", "q_proj_weight", "running_mean")


def weight_of(step: Step, call: Call) -> Tensor | None:
    for role in _WEIGHT_ROLES:
        for tensor in tensors_in(call.get(role)):
            return tensor
    makers = ((tensor, step.origins.of(tensor).maker()) for _, tensor in call.operands)
    return next((tensor for tensor, maker in makers if isinstance(maker.tensor(), nn.Parameter)), None)


def subject_of(step: Step, call: Call) -> str:
    layer = call.site.layer
    is_torch_layer = comes_from(type(layer), "torch") or call.name == FORWARD
    if layer is not None and is_torch_layer:
        return step.layer(layer)
    return f"`{call.op.label}`" + (f" in {step.layer(layer)}" if layer is not None else "")


def earlier_use(step: Step, call: Call) -> Origin | None:
    """The result of a matching call by the same layer that has succeeded in this run."""
    layer = call.site.layer
    is_torchs = comes_from(type(layer), "torch")
    for origin in chain(step.record.all_origins(), *(first.origins for first in step.state(History).baselines)):
        if origin.parents and origin.site.layer is layer and (is_torchs or origin.site[:2] == call.site[:2]):
            uses_a_weight = any(parent.op is PARAMETER for parent in origin.parents)
            if origin.op.name == call.name or (call.name == FORWARD and uses_a_weight):
                return origin
    return None
