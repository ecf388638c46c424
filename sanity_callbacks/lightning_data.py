"""Tells the label scan which loaders feed a Lightning step, and whether a hook could rewrite their labels."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sanity_callbacks.containers import Path
from sanity_callbacks.observe.sites import is_frameworks
from sanity_callbacks.observe.source import touches_argument
from sanity_callbacks.scan.sources import LabelSource

_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def overrides(owner: Any, hook: str) -> bool:
    method = getattr(owner, hook, None)
    return callable(method) and not is_frameworks(method)


def transfer_hook(trainer: Any) -> str | None:
    owners = (trainer.lightning_module, trainer.datamodule)
    return next((hook for hook in _TRANSFER_HOOKS for owner in owners if overrides(owner, hook)), None)


def batch_hook(trainer: Any, stage: str) -> str | None:
    """A hook of the user's that handles the batch between the loader and the step."""
    hook = f"on_{stage}_batch_start"
    for owner, position in ((trainer.lightning_module, 0), *((callback, 2) for callback in trainer.callbacks)):
        if overrides(owner, hook) and not getattr(owner, hook).__module__.startswith(f"{__package__}."):  # noqa: SIM102
            if touches_argument(getattr(owner, hook), position, "batch"):
                return f"{type(owner).__name__}.{hook}"
    return transfer_hook(trainer)


def label_sources(trainer: Any, stage: str, dataloader: int) -> list[LabelSource]:
    hook = batch_hook(trainer, stage)
    obstacle = f"`{hook}` may rewrite the labels" if hook else None
    if stage == "train":
        loaders, most = list(_flattened(trainer.train_dataloader)), trainer.num_training_batches
        if trainer.max_steps > 0:
            most = min(most, trainer.max_steps * trainer.accumulate_grad_batches)
        return [LabelSource(stage, path, loader, path, most, obstacle) for path, loader in loaders]
    loaders = list(_flattened(trainer.val_dataloaders))
    loop = trainer.fit_loop.epoch_loop.val_loop if trainer.state.fn == "fit" else trainer.validate_loop
    if getattr(loop, "_is_sequential", True):
        path, loader = loaders[dataloader]
        most = _limit(trainer.limit_val_batches, loader)
        return [LabelSource(stage, path if len(loaders) > 1 else (), loader, (), most, obstacle)]
    most = min(_limit(trainer.limit_val_batches, loader) for _, loader in loaders)
    return [LabelSource(stage, path, loader, path, most, obstacle) for path, loader in loaders]


def _limit(setting: float, loader: Any) -> float:
    if isinstance(setting, int):
        return setting
    try:
        return int(len(loader) * setting)
    except (TypeError, NotImplementedError):
        return math.inf


def _flattened(loaders: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """A combined batch has the structure of its loaders."""
    if isinstance(loaders, Mapping | Sequence):
        for key, part in loaders.items() if isinstance(loaders, Mapping) else enumerate(loaders):
            yield from _flattened(part, (*path, key))
    else:
        yield path, loaders
