"""What the first backward passes and optimizer steps of a run did. Parameters are named by their `id`.

Nothing here holds a parameter or a gradient: a weak reference would keep `Module.to` from swapping it, and a strong
one would keep each throwaway copy of a model alive.
"""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from sanity_callbacks.introspect import torch_internals
from sanity_callbacks.introspect.sites import Site
from sanity_callbacks.introspect.weak import WeakList
from sanity_callbacks.observe.origins import Origin
from sanity_callbacks.ops.gradients import norms_of
from sanity_callbacks.ops.optimizers import is_stock, optimized, parameters_of
from sanity_callbacks.step.record import StepRecord
from sanity_callbacks.step.registry import Codes, adding_check
from sanity_callbacks.update.backward_trace import BackwardTrace
from sanity_callbacks.update.leftovers import Leftovers
from sanity_callbacks.update.modes import ModeSwitches
from sanity_callbacks.update.sharing import GradientSharing

# The moments of this audit
UPDATES_SEEN, NON_FINITE_UPDATE, WAITING, ZERO_RATE = "updates seen", "non-finite update", "waiting", "zero rate"
STEPS_JUDGED = 2  # of each optimizer


@dataclass(eq=False)
class Round:
    """Some backward passes, and the optimizer steps that follow them."""

    passes: list["Backward"] = field(default_factory=list)
    steps: list["Update"] = field(default_factory=list)
    reached: set[int] = field(default_factory=set)  # by any of its passes
    optimizers_with_gradients: set["OptimizerRecord"] = field(default_factory=set)  # when they stepped


@dataclass(eq=False)
class Backward:
    """One backward pass."""

    site: Site
    lines: tuple[tuple[str, int], ...]  # of the whole stack, which tell two calls of one helper apart
    round: Round
    loss: Tensor | None  # detached, if it is one number
    reached: frozenset[int] = frozenset()


@dataclass(eq=False)
class OptimizerRecord:
    """An optimizer that has stepped."""

    reference: "weakref.ref[Optimizer]"
    kind: str
    built_at: Site | None
    held: set[int] = field(default_factory=set)
    shapes: list[tuple[int, ...]] = field(default_factory=list)
    steps: list["Update"] = field(default_factory=list)

    @property
    def judged(self) -> list["Update"]:
        return [update for update in self.steps if update.is_judged]

    @property
    def had_a_gradient_earlier(self) -> bool:
        """Whether a step before the latest had one."""
        return any(update.applied for update in self.steps[:-1])

    @property
    def has_had_a_gradient(self) -> bool:
        return any(update.applied for update in self.steps)


@dataclass(eq=False)
class Update:
    """One step of an optimizer."""

    optimizer: OptimizerRecord
    site: Site
    round: Round
    number: int  # among the steps of all optimizers
    is_inner: bool
    is_judged: bool
    applied: frozenset[int] = frozenset()  # the parameters with a gradient; none if all of these are zero
    has_zero_rate: bool = False
    is_zero: bool = False  # there are gradients, and all of them are zero
    is_cleared: bool = False  # the round's backward gave gradients, and they are gone
    cleared_at: Site | None = None
    non_finite_parameters: list[int] = field(default_factory=list)  # whose weights it makes NaN or infinite
    repeated: list[int] = field(default_factory=list)  # whose gradient this optimizer has applied before
    inherited: dict[Backward, set[int]] = field(default_factory=dict)  # from earlier rounds, and never applied

    @property
    def moves_weights(self) -> bool:
        return bool(self.applied) and not self.has_zero_rate


class Checkpointed(NamedTuple):
    """Parameters first used in a reentrant checkpoint none of whose inputs needs a gradient."""

    site: Site
    parameters: list[Origin]


class CutCheckpoints(list[Checkpointed]):
    """The state of a step: its checkpoints that are left out of the graph."""


class Updates:
    """A check's view of the first updates."""

    def __init__(self, record: StepRecord, modes: ModeSwitches, optimizers: Iterable[Optimizer]) -> None:
        self.modes = modes
        self.optimizers = WeakList(optimizers)  # all of the run's, or none if the adapter cannot list them
        self.in_reach: WeakList[Optimizer] = WeakList()  # where it cannot: those that the loop's variables hold
        self.rounds = [Round()]
        self.stepped: list[OptimizerRecord] = []
        self.latest: Update | None = None
        self.leftovers, self.trace = Leftovers(), BackwardTrace()
        self.ran: dict[int, Origin] = {}  # the parameters that the audited step used
        self.later_step: tuple[StepRecord, dict[int, Origin]] | None = None  # another audited one, and its `ran`
        self.fields: dict[str, weakref.ref[Tensor]] = {}  # the batch's floating-point tensors
        self.edited_by_hand: set[int] = set()
        self.reads_gradients = False  # the user's or a library's code uses those of a backward pass, or of parameters
        self.has_discarded = False  # each gradient was cleared before any optimizer had stepped
        self.discarded_at: Site | None = None  # the `zero_grad`, if one did that
        self.first_norms: dict[int, float] = {}  # of the weights, when a step or a gradient first came to nothing
        self.sharing = GradientSharing()
        self.has_broken_loss = False  # one that the audited step backpropagated is NaN or infinite
        self.is_cut_short = False  # other optimizers may yet have stepped in the last round
        self.record = self.latest_record = record  # the second is that of a later audited step, once there is one

    @property
    def passes(self) -> list[Backward]:
        return [backward for round in self.rounds for backward in round.passes]

    @property
    def reached(self) -> set[int]:
        return {key for round in self.rounds for key in round.reached}

    @property
    def applied(self) -> set[int]:
        return {key for optimizer in self.stepped for update in optimizer.steps for key in update.applied}

    @property
    def held(self) -> set[int]:
        return optimized(self.optimizers).union(*(optimizer.held for optimizer in self.stepped))

    @property
    def steps(self) -> list[Update]:
        return [update for round in self.rounds for update in round.steps]

    @property
    def has_updated(self) -> bool:
        """Whether an optimizer has applied a gradient, at a rate other than 0."""
        return any(update.moves_weights for update in self.steps)

    @property
    def has_copies(self) -> bool:
        """Whether an optimizer updates tensors that are not the model's and feed no loss, such as shards or masters."""
        if foreign := self.applied - self.model().keys():
            trained = set(self.record.backpropagated())
            foreign = {key for key in foreign if self.ran.get(key) not in trained}
        updated = parameters_of(record.reference() for record in self.stepped) if foreign else ()
        return any(id(tensor) in foreign and tensor.numel() > 1 for tensor in updated)

    def yet_to_step(self) -> list[Optimizer]:
        """The known optimizers that have not stepped, but for wrappers, which share the groups of one that has."""
        stepped = [optimizer for record in self.stepped if (optimizer := record.reference()) is not None]
        held, groups = optimized(stepped), {id(optimizer.param_groups) for optimizer in stepped}
        waiting = []
        for optimizer in {id(optimizer): optimizer for optimizer in (*self.optimizers, *self.in_reach)}.values():
            weights = parameters_of([optimizer])
            is_own = held.isdisjoint(map(id, weights)) or (
                optimizer in self.in_reach and is_stock(optimizer) and id(optimizer.param_groups) not in groups
            )
            if is_own and any(weight.requires_grad for weight in weights):
                waiting.append(optimizer)
        return waiting

    @property
    def has_several_optimizers(self) -> bool:
        return max(len(self.stepped), len(self.optimizers)) > 1

    def model(self) -> dict[int, Tensor]:
        """The parameters of the models that the adapter knows."""
        return {id(parameter): parameter for parameter in parameters_in(self.record.observer.modules)}

    def parameters(self) -> dict[int, Tensor]:
        """The parameters of the models and the optimizers, and any other that the audited step is using."""
        optimizers = [*self.optimizers, *(optimizer.reference() for optimizer in self.stepped)]
        in_use = (origin.tensor() for origin in self.record.origins.parameters)
        others = (*parameters_of(optimizers), *(tensor for tensor in in_use if tensor is not None))
        return self.model() | {id(parameter): parameter for parameter in others}

    def gradients(self) -> dict[int, Tensor]:
        held = ((key, parameter.grad) for key, parameter in self.parameters().items() if parameter.is_leaf)
        return {key: gradient for key, gradient in held if gradient is not None}

    def weight_norms(self, among: Iterable[int]) -> dict[int, float]:
        parameters = self.parameters()
        known = {key: parameters[key] for key in among if key in parameters}
        return norms_of({key: weight for key, weight in known.items() if weight.requires_grad and not is_lazy(weight)})

    def parameter_counts(self) -> tuple[int, int, int | None, int | None] | None:
        """The model's trainable and frozen elements, then the trainable ones with no gradient and in no optimizer."""
        model = {key: parameter for key, parameter in self.model().items() if not is_lazy(parameter)}
        trainable = {key: torch_internals.whole_size(weight) for key, weight in model.items() if weight.requires_grad}
        frozen = sum(torch_internals.whole_size(weight) for key, weight in model.items() if key not in trainable)
        has_copies = self.has_copies  # nothing says which of the model's parameters they stand for

        def outside(keys: set[int]) -> int | None:
            return None if has_copies else sum(size for key, size in trainable.items() if key not in keys)

        without_gradient = outside(self.reached | self.applied) if self.passes else None
        in_no_optimizer = outside(held | optimized(self.in_reach)) if (held := self.held) else None
        return (sum(trainable.values()), frozen, without_gradient, in_no_optimizer) if model else None

    def note_first_norms(self) -> None:
        self.first_norms = self.first_norms or self.weight_norms(self.parameters())

    def have_moved(self, among: set[int]) -> bool:
        """Whether something other than an optimizer's step with a gradient has changed one of these weights."""
        now = self.weight_norms(among.intersection(self.first_norms))
        return bool(among & self.edited_by_hand) or any(now[key] != self.first_norms[key] for key in now)


def parameters_in(modules: Iterable[nn.Module]) -> list[Tensor]:
    """Each module's own parameters, without those of the layers inside it."""
    return [parameter for module in modules for parameter in torch_internals.own_parameters(module)]


def on_updates(*, codes: Codes, hides: Codes = ()) -> Callable[[Any], Any]:
    """Register `check(step, updates)` for when each optimizer has stepped twice, or the wait for that is over."""
    return adding_check(UPDATES_SEEN, codes, hides=hides, is_fallback=True)


def on_non_finite_update(*, codes: Codes) -> Callable[[Any], Any]:
    """Register `check(step, updates)` for a step that is certain to make weights NaN or infinite, or has done so."""
    return adding_check(NON_FINITE_UPDATE, codes, is_fallback=True)


def on_wait(*, codes: Codes) -> Callable[[Any], Any]:
    """Register `check(step, updates)` for something that has not happened yet, and may still.

    It runs at each batch of the wait, while the models are alive. A finding keeps the audit waiting, and is reported
    only if the check still gives it when the wait or the run ends.
    """
    return adding_check(WAITING, codes, is_fallback=True)


def on_zero_rate(*, codes: Codes) -> Callable[[Any], Any]:
    """Register `check(step, updates)` for steps that all had a rate of 0. `FirstUpdateWatch` decides on its finding."""
    return adding_check(ZERO_RATE, codes, is_fallback=True)
