"""The weights that a run trains, held weakly, and which of them are NaN."""

import math
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from sanity_callbacks.introspect import torch_internals
from sanity_callbacks.introspect.weak import WeakList
from sanity_callbacks.ops import values
from sanity_callbacks.ops.gradients import norms_of, real_values
from sanity_callbacks.ops.optimizers import optimized, optimizers_in_reach, parameters_of
from sanity_callbacks.ops.values import UnreadableError
from sanity_callbacks.step.view import Step
from sanity_callbacks.update.view import parameters_in

_EXPLODED = 1e12  # as a norm


class TrainedWeights:
    """Those of the first step's models and optimizers. A plain loop's variables may lead to others."""

    def __init__(self, first: Step | None = None) -> None:
        # `torch.utils.swap_tensors` refuses a parameter that has a weak reference, so only their owners get one.
        self._modules: WeakList[nn.Module] = WeakList(first.modules if first else ())
        self._listed = first.info.optimizers if first else ()  # a plain loop's may still grow
        self._taken_in: WeakList[Optimizer] = WeakList()
        self._has_none = False  # the loop updates by hand
        self.have_exploded = False  # as `ruined` has last seen them
        self._is_plain_loop = first is not None and first.info.is_stage_guessed
        ran = {id(origin.tensor()) for origin in first.origins.parameters} if first else set()
        # One that is never used nor updated may have been left uninitialised.
        self._idle = {key: torch_internals.version_of(w) for key, w in self._own().items() if key not in ran}
        # A loss that stays alive would be one more output of XLA's graph.
        self.are_lazy = any(weight.device.type in ("xla", "lazy") for weight in self._own().values())

    def optimizers(self) -> list[Optimizer]:
        return [optimizer for optimizer in (*self._listed, *self._taken_in) if parameters_of([optimizer])]

    @property
    def count(self) -> int:
        """How many of the run's own are alive."""
        return len(self._own())

    def optimizers_of(self, ruined: list[int]) -> list[Optimizer]:
        """Those that hold one of these weights, or else the run's own. A wrapper and its inner one count once."""
        holding = (one for one in (*self.optimizers(), *self._others()) if not optimized([one]).isdisjoint(ruined))
        by_groups = {id(one.param_groups): one for one in reversed([*holding] or self.optimizers())}
        return [*by_groups.values()][::-1]

    def take_in_the_next_model(self) -> bool:
        """Follow the optimizers in a plain loop's variables once its own are gone, as after a fold."""
        if has_lost_them := self._is_plain_loop and not self.optimizers() and not self._has_none:
            self._taken_in.extend(optimizers_in_reach())
            self._has_none = not self._taken_in
        return has_lost_them

    def ruined(self) -> list[int]:
        """The ids of the weights that hold NaN, in any optimizer that is in reach too. One read for each device."""
        weights = _by_id(parameters_of(self._others())) | self._own()
        norms = norms_of({key: weight for key, weight in weights.items() if _is_readable(weight)})
        self.have_exploded = any(norm > _EXPLODED for norm in norms.values())
        ruined = (key for key, norm in norms.items() if math.isnan(norm))
        return [key for key in ruined if self._idle.get(key) != torch_internals.version_of(weights[key])]

    def own(self, keys: Iterable[int]) -> list[int]:
        own = self._own()
        return [key for key in keys if key in own]

    def has_a_sound_copy(self, ruined: list[int]) -> bool:
        """Whether some optimizer has none of these weights, and has others of all their shapes."""
        optimizers = [*self.optimizers(), *self._others()]
        known = _by_id(parameters_of(optimizers)) | self._own()
        shapes = Counter(known[key].shape for key in ruined)
        sound = (_by_id(parameters_of([one])) for one in optimizers if optimized([one]).isdisjoint(ruined))
        return any(shapes <= Counter(weight.shape for weight in weights.values()) for weights in sound)

    def _own(self) -> dict[int, Tensor]:
        unfrozen = (weight for weight in parameters_in(self._modules) if weight.requires_grad)
        return _by_id([*unfrozen, *parameters_of(self.optimizers())])

    def _others(self) -> list[Optimizer]:
        return optimizers_in_reach() if self._is_plain_loop else []


def _by_id(weights: Iterable[Tensor]) -> dict[int, Tensor]:
    return {id(weight): weight for weight in weights if not is_lazy(weight) and not values.is_integer(weight)}


def _is_readable(weight: Tensor) -> bool:
    with suppress(UnreadableError):
        return real_values(weight).numel() > 0
    return False
