"""How something that outlives a step hears of each audited step."""

from sanity_callbacks.observe.observer import Listener
from sanity_callbacks.report import Finding
from sanity_callbacks.step.record import Objective
from sanity_callbacks.step.view import Step


class Follower(Listener):
    """Listens to the calls of each audited step, and hears of these moments. Each method is optional."""

    def step_opened(self, step: Step) -> None:
        """The batch is recorded, and no check has run."""

    def model_found(self, step: Step) -> None:
        """The step's roots have gained a model, which is about to run."""

    def step_dropped(self, step: Step) -> None:
        """It was no step after all, and `step_ended` does not follow."""

    def loss_known(self, step: Step, objective: Objective) -> None:
        """No check has judged it yet, and no backward has run from it."""

    def update_awaited(self, step: Step, finding: Finding) -> None:
        """A check's warning about the loss becomes an error if the update does harm."""

    def foresee(self, step: Step) -> list[Finding]:
        """Findings about batches still to come. It is asked whenever weights may be about to change."""
        return []

    def step_failed(self, step: Step, error: BaseException) -> list[Finding]:
        """Findings that explain the error which has ended the step."""
        return []

    def step_ended(self, step: Step, error: BaseException | None) -> None:
        """The step still holds its batch and its losses."""
