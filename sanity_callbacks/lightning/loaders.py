"""Which loaders feed a Lightning step, and whether a hook could rewrite their batches."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sanity_callbacks.authors import PACKAGE, comes_from, is_frameworks
from sanity_callbacks.introspect.containers import Path
from sanity_callbacks.introspect.guesses import may_return_minus_one, touches_argument
from sanity_callbacks.lightning import internals
from sanity_callbacks.step.adapter import LoaderInfo

_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_GRADIENT_HOOKS = (
    "backward", "on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping", "optimizer_step",
)  # fmt: skip


def overrides(owner: Any, hook: str) -> bool:
    method = getattr(owner, hook, None)
    return callable(method) and not is_frameworks(method)


def batch_hook(trainer: Any, stage: str) -> str | None:
    """The name of a user's hook that handles the batch between the loader and the step, if any."""
    hook = f"on_{stage}_batch_start"
    callbacks = [(callback, 2) for callback in trainer.callbacks]
    for owner, position in ((trainer.lightning_module, 0), *callbacks):
        if _has_user_hook(owner, hook) and touches_argument(getattr(owner, hook), position, "batch"):
            return f"{type(owner).__name__}.{hook}"
    owners = (trainer.lightning_module, trainer.datamodule)
    return next((name for name in _TRANSFER_HOOKS for owner in owners if overrides(owner, name)), None)


def gradient_hook(trainer: Any) -> str | None:
    """The name of a user's hook that handles the gradients before the update, if any."""
    for owner in (trainer.lightning_module, *trainer.callbacks):
        for hook in _GRADIENT_HOOKS:
            if _has_user_hook(owner, hook):
                return f"{type(owner).__name__}.{hook}"
    return None


def _has_user_hook(owner: Any, hook: str) -> bool:
    return overrides(owner, hook) and not comes_from(getattr(owner, hook), PACKAGE)


def of_step(trainer: Any, stage: str, dataloader: int) -> list[LoaderInfo]:
    hook = batch_hook(trainer, stage)
    objection = f"`{hook}` may rewrite the batch" if hook else None
    if stage == "train":
        loaders, most = list(_flattened(trainer.train_dataloader)), trainer.num_training_batches
        if trainer.max_steps > 0:
            most = min(most, trainer.max_steps * trainer.accumulate_grad_batches)
        if may_return_minus_one(trainer.lightning_module.on_train_batch_start):
            objection = objection or "`on_train_batch_start` may end the epoch early"
        guard = gradient_hook(trainer)
        return [
            LoaderInfo(stage, path, loader, path, most, objection=objection, gradient_hook=guard)
            for path, loader in loaders
        ]
    split = {"validation": "val"}.get(stage, stage)
    loaders = list(_flattened(getattr(trainer, f"{split}_dataloaders")))
    limits = internals.batch_limits(trainer, stage)
    if internals.takes_loaders_in_turn(trainer, stage):
        path, loader = loaders[dataloader]
        return [
            LoaderInfo(stage, path if len(loaders) > 1 else (), loader, (), limits[dataloader], objection=objection)
        ]
    return [LoaderInfo(stage, path, loader, path, min(limits), objection=objection) for path, loader in loaders]


def of_run(trainer: Any) -> list[LoaderInfo]:
    """The loaders that the Trainer has set up so far."""
    given = {
        "train": trainer.train_dataloader,
        "validation": trainer.val_dataloaders,
        "test": trainer.test_dataloaders,
        "predict": trainer.predict_dataloaders,
    }
    found = (
        LoaderInfo(stage, path, loader) for stage, loaders in given.items() for path, loader in _flattened(loaders)
    )
    return [known for known in found if known.loader is not None]


def _flattened(loaders: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield each loader of a nested collection with its path, which is also the path of its part of the batch."""
    if isinstance(loaders, Mapping | Sequence):
        for key, part in loaders.items() if isinstance(loaders, Mapping) else enumerate(loaders):
            yield from _flattened(part, (*path, key))
    else:
        yield path, loaders
