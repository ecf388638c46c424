"""Every use of the Trainer's private methods and of its stack, so that a new release has one file to break."""

import inspect
import sys
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import Any, NamedTuple

from sanity_callbacks.introspect.device_errors import is_device_error
from sanity_callbacks.introspect.sites import frames_of, method_owners, outward, variables

TRAINING_LOOP = "_inner_training_loop"  # `train` calls it once the model is final
LOAD_CHECKPOINT = "_load_from_checkpoint"
PREPARE_INPUTS = ("_prepare_inputs", "_prepare_input")
_STEPS = ("training_step", "prediction_step")
_AFTER_A_STEP = ("_maybe_log_save_evaluate", "on_step_end", "on_epoch_end", "_load_best_model", "on_train_end")
_LOOPS = ("evaluation_loop", "_run_epoch", TRAINING_LOOP)


class Evaluation(NamedTuple):
    """One call of `evaluation_loop`."""

    loader: Any
    stage: str
    name: str  # the prefix of its metrics, which tells several evaluation sets apart

    @property
    def task(self) -> str:
        return "validate" if self.stage == "validation" else self.stage


def evaluation_asked_for(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Evaluation:
    names = ("dataloader", "description", "prediction_loss_only", "ignore_keys", "metric_key_prefix")
    given = dict(zip(names, args, strict=False)) | dict(kwargs)
    stage = "predict" if given.get("description") == "Prediction" else "validation"
    return Evaluation(given.get("dataloader"), stage, given.get("metric_key_prefix", "eval"))


def has_evaluated_another_set(trainer: Any) -> bool:
    """Whether `evaluate` is going through a dict of sets, and is past the first."""
    calls = (variables(frame) for frame in outward(sys._getframe()) if frame.f_code.co_name == "evaluate")
    return any(known.get("self") is trainer and "dataset_metrics" in known for known in calls)


def calling_trainer() -> Any:
    """Find the nearest Trainer on the stack. A callback's hooks are not told which one calls them."""
    trainer_class = getattr(sys.modules.get("transformers.trainer"), "Trainer", ())
    return next((owner for owner in method_owners(sys._getframe(1)) if isinstance(owner, trainer_class)), None)


def _variables_of(functions: tuple[str, ...], frames: Iterable[FrameType]) -> dict[str, Any]:
    """The locals of the innermost frame that runs one of these methods, or a library's copy with a prefix."""
    return next((variables(frame) for frame in frames if frame.f_code.co_name.endswith(functions)), {})


def _batch_index(frames: Iterable[FrameType]) -> int | None:
    index = _variables_of(_LOOPS, frames).get("step")
    return index if isinstance(index, int) and index >= 0 else None


def running_batch_index() -> int | None:
    return _batch_index(outward(sys._getframe(1)))


def failed_batch(error: BaseException) -> tuple[Any, int | None]:
    """The batch of the step that raised, and its index. Between steps, only a device's error has an index."""
    frames = frames_of(error)
    if not any(frame.f_code.co_name in _STEPS for frame in frames):
        return None, _batch_index(frames) if is_device_error(error) else None
    return _variables_of(_LOOPS, frames).get("inputs"), _batch_index(frames)


def has_failed_after_a_step(error: BaseException) -> bool:
    """Whether the Trainer had counted the step already, as when it logs, evaluates or saves."""
    return any(frame.f_code.co_name in _AFTER_A_STEP for frame in frames_of(error))


def has_a_foreign_loop(trainer: Any) -> bool:
    """Whether a subclass or another library has put its own code in the place of the Trainer's loop."""
    methods = (getattr(type(trainer), name, None) for name in (TRAINING_LOOP, "_run_epoch"))
    files = {getattr(getattr(inspect.unwrap(one), "__code__", None), "co_filename", None) for one in methods if one}
    return files != {sys.modules["transformers.trainer"].__file__}


def part_of_the_loop(trainer: Any) -> str:
    """The name of the outermost method that a training loop has yet to call when it begins."""
    return "_run_epoch" if hasattr(trainer, "_run_epoch") else "training_step"


def without_unused_columns(trainer: Any, dataset: Any) -> Any:
    """Drop a `datasets.Dataset`'s unused columns, as the Trainer does. For other datasets its collator does it."""
    table = getattr(sys.modules.get("datasets"), "Dataset", ())
    return trainer._remove_unused_columns(dataset, description="Evaluation") if isinstance(dataset, table) else dataset
