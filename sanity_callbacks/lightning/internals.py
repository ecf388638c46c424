"""Every read of Lightning's private attributes and local variables, so that a new release has one file to break."""

from traceback import walk_tb
from types import FrameType
from typing import Any

from sanity_callbacks.authors import module_of

RUN_STAGE = "_run_stage"  # the Trainer's method around all loops, in every process
TEAR_DOWN = "_teardown"  # the Trainer's method that moves the model to the host, after an error too

_STEP_RUNNERS = {
    ("training_epoch_loop", "advance"),
    ("evaluation_loop", "_evaluation_step"),
    ("prediction_loop", "_predict_step"),
}


def trainer_being_built(frame: FrameType | None) -> Any:
    """Find the Trainer under construction on the stack. Lightning does not pass it to a callback factory."""
    while frame is not None and frame.f_code.co_name != "on_trainer_init":
        frame = frame.f_back
    return getattr(frame.f_locals.get("self"), "trainer", None) if frame else None


def loop_of(trainer: Any, stage: str) -> Any:
    if stage == "validation" and trainer.state.fn == "fit":
        return trainer.fit_loop.epoch_loop.val_loop
    return getattr(trainer, {"train": "fit_loop", "validation": "validate_loop"}.get(stage, f"{stage}_loop"))


def batch_limits(trainer: Any, stage: str) -> list[float]:
    """How many batches an evaluation takes from each loader, when it is no sanity check."""
    loop = loop_of(trainer, stage)
    return list(loop.max_batches if stage == "predict" else loop._max_batches)


def takes_loaders_in_turn(trainer: Any, stage: str) -> bool:
    return bool(getattr(loop_of(trainer, stage), "_is_sequential", stage != "train"))


def failed_batch(trainer: Any, error: BaseException) -> tuple[Any, int | None, int]:
    """The batch, its index and its loader's, if the error has left one of this Trainer's steps or their hooks."""
    for frame, _ in walk_tb(error.__traceback__):
        place = module_of(frame).rpartition(".")[2], frame.f_code.co_name
        if place in _STEP_RUNNERS and getattr((known := frame.f_locals)["self"], "trainer", None) is trainer:
            return known.get("batch"), known.get("batch_idx"), known.get("dataloader_idx") or 0
    return None, None, 0


def reports_to_a_parent(trainer: Any) -> bool:
    """Whether this Trainer runs in processes whose rank 0 sends its state back to the one that started them."""
    return hasattr(trainer.strategy.launcher, "_collect_rank_zero_results")
