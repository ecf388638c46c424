"""How something that outlives a step hears of each audited step."""

from sanity_callbacks.observe.observer import Listener
from sanity_callbacks.step.record import Objective
from sanity_callbacks.step.view import Step


class StepFollower(Listener):
    """Listens to the calls of each audited step, and hears of these moments. Each method is optional."""

    def step_opened(self, step: Step) -> None:
        """The batch is recorded, and no check has run."""

    def model_found(self, step: Step) -> None:
        """The step's roots have gained a model, which is about to run."""

    def step_dropped(self, step: Step) -> None:
        """It was no step after all, and `step_ended` does not follow."""

    def loss_known(self, step: Step, objective: Objective) -> None:
        """No check has judged it yet, and no backward has run from it."""

    def step_ended(self, step: Step, error: BaseException | None) -> None:
        """The step still holds its batch and its losses."""
