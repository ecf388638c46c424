"""What the first step showed, right or wrong, and what the run was."""

import math
from typing import Any, NamedTuple, TypeVar


class Run(NamedTuple):
    """When a run began, and on what."""

    started: str  # ISO 8601, with the offset from UTC
    task: str | None = None  # "fit", "test" and so on
    framework: str | None = None
    model: str | None = None  # its class
    torch: str | None = None  # the version
    id: str | None = None  # of its job, its process and itself, joined by dashes


class TensorFacts(NamedTuple):
    """A tensor of the first batch, as the step got it."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    device: str
    low: float | None = None  # None if the tensor is empty, or cannot be read
    high: float | None = None


class ModelFacts(NamedTuple):
    """The model's parameters. Counts are of numbers, not of tensors."""

    devices: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    trainable: int = 0
    frozen: int = 0
    without_gradient: int | None = None  # of the trainable ones; None unless the audit saw an update
    in_no_optimizer: int | None = None


class LossFacts(NamedTuple):
    """The first call of one of torch's losses at one line."""

    name: str
    place: str
    reduction: str
    classes: int | None = None
    ignore_index: int | None = None
    chance: float | None = None  # the loss for each label when all classes score alike
    value: float | None = None
    low: float | None = None  # of the class labels that are not ignored
    high: float | None = None
    mean: float | None = None  # for each label, of a loss that has a chance level and takes no mean itself

    @property
    def per_label(self) -> float | None:
        """The value that can be compared with `chance`."""
        return self.value if self.reduction == "mean" else self.mean


_Facts = TypeVar("_Facts", Run, TensorFacts, ModelFacts, LossFacts)
_MEASURED = ("low", "high", "value", "mean")
_LEFT_OUT_IF_NONE = ("id", "mean")


def number_to_json(value: float) -> float | str:
    """The number, or "nan", "inf" or "-inf" as a string, since JSON has no such numbers."""
    return value if math.isfinite(value) else str(value)


def number_from_json(stored: float | str) -> float:
    return float(stored) if isinstance(stored, str) else stored


def to_json(facts: _Facts) -> dict[str, Any]:
    stored = {
        name: value for name, value in facts._asdict().items() if value is not None or name not in _LEFT_OUT_IF_NONE
    }
    for name, value in stored.items():
        if isinstance(value, tuple):
            stored[name] = list(value)
        elif isinstance(value, float):
            stored[name] = number_to_json(value)
    return stored


def from_json(kind: type[_Facts], stored: dict[str, Any]) -> _Facts:
    """Rebuild the facts from their JSON form, ignoring the keys of a later release."""
    known = {name: stored[name] for name in kind._fields if name in stored}
    for name, value in known.items():
        if isinstance(value, list):
            known[name] = tuple(value)
        elif name in _MEASURED:
            known[name] = number_from_json(value)
    return kind(**known)
