"""One view of every loss in `torch.nn.functional`, for the rules that judge a loss's arguments."""

from typing import Any

import torch
from torch import Tensor

from sanity_callbacks.observe.calls import Call
from sanity_callbacks.observe.origins import Origin, Origins

CROSS_ENTROPIES = frozenset({"cross_entropy", "linear_cross_entropy"})
CLASS_LOSSES = CROSS_ENTROPIES | {"nll_loss", "multi_margin_loss"}
BINARY_LOSSES = frozenset({"binary_cross_entropy", "binary_cross_entropy_with_logits", "multilabel_soft_margin_loss"})
SYMMETRIC_LOSSES = frozenset({"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"})
REGRESSION_LOSSES = SYMMETRIC_LOSSES | {"poisson_nll_loss", "gaussian_nll_loss"}
SIGNED_LOSSES = frozenset({"soft_margin_loss", "hinge_embedding_loss", "cosine_embedding_loss", "margin_ranking_loss"})
INDEX_LIST_LOSSES = frozenset({"ctc_loss", "multilabel_margin_loss"})
_COUNT_CLASSES = CLASS_LOSSES | INDEX_LIST_LOSSES
LOSSES = CLASS_LOSSES | BINARY_LOSSES | REGRESSION_LOSSES | SIGNED_LOSSES | INDEX_LIST_LOSSES | {"kl_div"}


class Loss:
    """A loss call whose prediction and target are both tensors."""

    def __init__(self, call: Call, prediction: Tensor, target: Tensor, origins: Origins) -> None:
        self.call, self.name, self.prediction, self.target = call, call.op.name, prediction, target
        self.predicted, self.wanted = origins.of(prediction), origins.of(target)
        self.shape = tuple(prediction.shape)  # of the scores, which `linear_cross_entropy` never makes
        if self.name == "linear_cross_entropy":
            self.shape = (*self.shape[:-1], *call.get("linear_weight").shape[:-1])

    @property
    def label(self) -> str:
        return f"`{self.call.op.label}`"

    @property
    def scores(self) -> Origin | None:
        return None if self.name == "linear_cross_entropy" else self.predicted

    @property
    def class_dim(self) -> int:
        return len(self.shape) - 1 if self.name in INDEX_LIST_LOSSES else min(1, len(self.shape) - 1)

    @property
    def classes(self) -> int | None:
        return self.shape[self.class_dim] if self.shape and self.name in _COUNT_CLASSES else None

    @property
    def index_shape(self) -> tuple[int, ...]:
        """The shape that class indices need."""
        return self.shape[: self.class_dim] + self.shape[self.class_dim + 1 :]

    @property
    def has_index_shape(self) -> bool:
        return tuple(self.target.shape) == self.index_shape or (
            len(self.shape) == 1 and self.target.shape == (1,) and not self.has_scores_shape
        )

    @property
    def has_scores_shape(self) -> bool:
        return tuple(self.target.shape) == self.shape

    @property
    def takes_probabilities(self) -> bool:
        return self.name in CROSS_ENTROPIES and self.has_scores_shape and self.target.is_floating_point()

    @property
    def index_dtypes(self) -> tuple[torch.dtype, ...]:
        if self.name == "ctc_loss":
            return torch.int64, torch.int32
        is_flat = len(self.shape) <= 2 and self.name in CROSS_ENTROPIES | {"nll_loss"}
        return (torch.int64, torch.uint8) if is_flat else (torch.int64,)

    @property
    def ignore_index(self) -> int | None:
        return int(self.call.get("ignore_index", -100)) if "ignore_index" in self.call.op.parameters else None

    @property
    def reduction(self) -> str:
        if self.call.get("reduce") is False:
            return "none"
        return "sum" if self.call.get("size_average") is False else str(self.call.get("reduction", "mean"))

    @property
    def is_reversed(self) -> bool:
        """Whether prediction and target are swapped: the target comes from the model, and the prediction does not."""
        return (
            self.name not in SYMMETRIC_LOSSES
            and self.wanted.from_model
            and self.target.is_floating_point()
            and not (self.predicted.from_model or self.predicted.grad)
        )


def loss_arguments(call: Call) -> tuple[Any, Any]:
    """The prediction and the target, which need not be tensors."""
    return call.get(call.op.parameters[0]), call.get("target", call.get("targets"))


def loss_of(origins: Origins, call: Call) -> Loss | None:
    if not call.op.functional or call.name not in LOSSES:
        return None
    prediction, target = loss_arguments(call)
    if not isinstance(prediction, Tensor) or not isinstance(target, Tensor) or prediction.is_nested or target.is_nested:
        return None
    return Loss(call, prediction, target, origins)
