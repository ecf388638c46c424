"""What an adapter tells the engine about its framework. An adapter translates hooks, and holds no rule."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from sanity_callbacks import render
from sanity_callbacks.introspect.containers import Path
from sanity_callbacks.introspect.weak import WeakList, WeakValues

LEAST_CHECKED_BATCHES = 2  # of training under `check`: a graph that is carried over fails only in the second


class Transfer(Enum):
    """What the framework has done to the batch by the time of the step."""

    DONE = auto()  # it has moved all that it can see into
    TO_COME = auto()
    UNKNOWN = auto()


@dataclass
class StepInfo:
    """One step, or as much of it as is known when a run fails between steps."""

    roots: MutableMapping[str, Any]  # what the framework moves and trains, by name; the main model's is empty
    stage: str | None = None  # "train", "validation", "test" or "predict"
    batch: Any = None
    batch_index: int | None = None
    dataloader: int = 0
    epoch: int | None = None
    device: torch.device | None = None  # where the framework means the step to run
    optimizers: Collection[Any] = ()
    scales_gradients: bool = False
    may_pass_gradients_on: bool = False  # by hand, in a hook that runs after the step
    is_compiled: bool = False  # as a whole, loss included
    is_resumed: bool = False  # the run goes on from earlier training
    has_replicas: bool = False  # the framework runs the model through a DataParallel of its own
    main_name: str = ""  # what a plain loop calls the main model
    is_stage_guessed: bool = False  # from what the step does, as in a plain loop
    transfer: Transfer = Transfer.UNKNOWN
    inputs: Mapping[str, Any] | None = None  # where no loader gave a batch: the model's arguments, by the user's names
    data: tuple[Any, Any] = (None, None)  # the `X` and `y` of a framework that is given arrays

    def __post_init__(self) -> None:
        """Hold the models and optimizers weakly, since the record of a step lasts as long as its run."""
        if not isinstance(self.roots, WeakValues):
            self.roots = WeakValues(self.roots)
        if not isinstance(self.optimizers, WeakList):
            self.optimizers = WeakList(self.optimizers)


class LoaderInfo(NamedTuple):
    """A loader that feeds a step."""

    stage: str
    key: Path  # among several loaders
    loader: Any
    prefix: Path = ()  # where its part sits in a combined batch
    most_batches: float = math.inf
    obstacle: str | None = None  # why it cannot be scanned yet
    objection: str | None = None  # a guess at why the step may not get what it serves
    gradient_hook: str | None = None  # of the user's, which may keep a gradient that is not finite from the weights
    is_frameworks_own: bool = False  # the step is the framework's, and no code of the user's can end the run early
    may_be_left_unfinished: bool = False  # nothing says that the loop will use it up
    batch_number: int = 0  # of the step's batch, in the loader's pass


class FrameworkState(NamedTuple):
    """What the framework was handing on when it failed, as its own frames show."""

    keywords: Mapping[Any, Any] | None = None  # for the model's `forward`
    output: Any = None  # of the model, on its way to the loss
    needs_one_score: bool = False  # for each row of that output
    is_checking_data: bool = False  # `X` and `y`, or splitting them
    is_making_tensors: bool = False
    pair: Any = None  # a batch that had to be a pair of input and target
    occasion: str | None = None  # a note on a part of the run that is unlike the rest


class Adapter(Protocol):
    """One run of a framework. Every method has a default, for a framework that has nothing to say to it.

    The adapter, in turn, calls a `Session`: `step` around each batch that `batch_begins` picks.
    """

    name: str  # as messages spell it
    packages: frozenset[str]  # whose frames are the framework's
    advice: Mapping[str, str]  # its wording of named edits: "cast-target" -> "fit on `y.astype(np.{dtype})`"

    def failed_step(self, error: BaseException) -> StepInfo:
        """As much as is known of the step in which this error has ended the run."""
        return StepInfo({})

    def loaders(self, stage: str, dataloader: int) -> list[LoaderInfo]:
        """The loaders that feed this step, and any other whose batches the step treats in the same way."""
        return []

    def all_loaders(self) -> list[LoaderInfo]:
        """Every loader that the run has so far, for a crash that may be about any of them."""
        return []

    def epoch(self) -> int | None:
        """The training epoch that is running or about to, counted as the framework does."""
        return None

    def losses_read(self) -> Sequence[float]:
        """The training losses of the latest epoch that has any, if the framework has read them all to the host."""
        return ()

    def batch_mover(self) -> tuple[Any, str] | None:
        """The object and the name of the method that gets each batch on the host as its first argument."""
        return None

    def framework_state(self, error: BaseException) -> FrameworkState:
        return FrameworkState()

    def run_devices(self) -> Iterable[Any]:
        """The very objects, such as `self.device`, that stand for the run's device in the user's code."""
        return ()

    def other_models(self) -> Iterable[nn.Module]:
        """Models that the framework has put on a device outside this run."""
        return ()

    def shorten_run(self, batches: int, stop: Callable[[], None]) -> None:
        """Shorten the run to this many batches of training and of validation, or all for -1, and then call `stop`.

        Training goes on for `LEAST_CHECKED_BATCHES`, and for as long as the session `needs_more`.
        """
        return None

    def is_in_a_step(self) -> bool:
        """Whether a step has begun that the session has yet to count."""
        return False

    def is_quiet(self) -> bool:
        """Whether the user has silenced the framework's own messages, and with them the summary."""
        return False

    def say(self, text: str) -> None:
        """Print where the framework prints its own messages."""
        render.remark(text)
