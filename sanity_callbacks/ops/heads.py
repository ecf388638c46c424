"""The layer that gives a model's scores, and the activations that may follow it."""

from sanity_callbacks.observe.ops import CONVOLUTIONS
from sanity_callbacks.observe.origins import SAME_VALUES, Origin

# Calls whose results are unbounded scores.
SCORING_LAYERS = frozenset({"linear", "bilinear", "addmm", *CONVOLUTIONS})
SOFTMAXES = frozenset({"softmax", "special_softmax", "gumbel_softmax"})
LOG_SOFTMAXES = frozenset({"log_softmax", "special_log_softmax"})
SIGMOIDS = frozenset({"sigmoid", "special_expit"})

_ACTIVATIONS = SOFTMAXES | LOG_SOFTMAXES | SIGMOIDS
_TO_HEAD = SAME_VALUES | _ACTIVATIONS | {"getitem", "log", "add", "mul", "div", "mean", "dropout"}


def head_of(prediction: Origin | None) -> Origin | None:
    maker = prediction.maker(_TO_HEAD) if prediction else None
    return maker if maker and maker.op.name in SCORING_LAYERS else None


def head_width(head: Origin) -> int:
    return head.shape[1 if head.op.name in CONVOLUTIONS and len(head.shape) > 1 else -1]
