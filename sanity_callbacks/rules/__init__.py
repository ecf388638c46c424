"""Loads the built-in rules, one file a topic, and then those that installed packages name in an entry point."""

from importlib import import_module, metadata

from sanity_callbacks.report import BUG_IN, Skipped
from sanity_callbacks.step.registry import RULES

__all__ = ["RULES", "UNLOADED"]

# Checks run and are reported in this order, which follows the data through a step.
TOPICS = (
    *("data.batch_structure", "data.empty_loaders", "data.loading", "data.last_batch", "data.contract"),
    *("tensors.absent_devices", "tensors.devices", "tensors.indices", "tensors.kernels"),
    *("tensors.layer_dtypes", "tensors.layer_shapes", "tensors.memory"),
    *("losses.activations", "losses.classes", "losses.declared", "losses.finite", "losses.labels"),
    *("losses.loss_arguments", "losses.loss_values", "losses.target_shapes", "losses.target_values"),
    *("losses.broadcasts", "losses.token_labels", "data.first_values"),
    *("training.gradients", "training.registration", "training.inplace_edits", "training.stale_graphs"),
    *("training.finite_gradients", "training.optimizer_states", "training.idle_optimizers", "training.modes"),
    *("training.eval_in_training", "training.missing_updates", "training.left_out"),
    *("training.stale_gradients", "training.unused", "training.late_nan"),
    *("libraries.ddp", "libraries.estimators", "libraries.metrics", "libraries.scalers", "libraries.checkpoints"),
    *("libraries.lightning_objects", "libraries.trainer_columns", "libraries.tokenized_rows", "data.wrong_objects"),
    *("tensors.tensor_dtypes", "tensors.tensor_shapes"),  # which fit any call, and so say the least
)

for _topic in TOPICS:
    import_module(f"{__name__}.{_topic}")

UNLOADED: list[Skipped] = []  # a broken package of rules must not end every run in its environment
for _entry in sorted(metadata.entry_points(group=__name__), key=lambda entry: entry.name):
    try:
        _entry.load()
    except Exception as _error:
        _why = f"{BUG_IN} {_entry.module}: {type(_error).__name__}: {_error}"
        UNLOADED.append(Skipped(f"the rules of {_entry.name}", _why))
