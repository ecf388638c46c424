"""The hooks through which an object that outlives a step follows each audited step."""

from collections.abc import Sequence

from sanity_callbacks.observe.observer import Listener
from sanity_callbacks.observe.origins import Field
from sanity_callbacks.report import Finding
from sanity_callbacks.step.record import Objective
from sanity_callbacks.step.view import Step


class Follower(Listener):
    """Listens to the calls of each audited step, and gets these hooks. Each method is optional."""

    def step_opened(self, step: Step) -> None:
        """Called when the batch is recorded, before any check has run."""

    def model_found(self, step: Step) -> None:
        """Called when the step's roots have gained a model, which is about to run."""

    def inputs_found(self, step: Step, fields: Sequence[Field]) -> None:
        """Called when a step with no loader turns out to train on other inputs than those of its first call."""

    def step_dropped(self, step: Step) -> None:
        """Called in place of `step_ended` when it turns out to have been no step."""

    def loss_known(self, step: Step, objective: Objective) -> None:
        """Called with a loss before any check has judged it, and before its backward."""

    def update_awaited(self, step: Step, finding: Finding) -> None:
        """Called with a warning about the loss that becomes an error if the update does harm."""

    def foresee(self, step: Step) -> list[Finding]:
        """Return findings about batches still to come. Called whenever weights may be about to change."""
        return []

    def step_failed(self, step: Step, error: BaseException) -> list[Finding]:
        """Return findings that explain the error which has ended the step."""
        return []

    def step_ended(self, step: Step, error: BaseException | None) -> None:
        """Called when the step has ended, while it still holds its batch and its losses."""
