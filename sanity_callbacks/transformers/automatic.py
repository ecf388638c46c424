"""Audits every Trainer of a process. The callback is kept outside the Trainer's own list."""

from collections.abc import Callable
from functools import partial
from typing import Any

from transformers.trainer import Trainer

from sanity_callbacks.introspect.patches import Patch, Patches
from sanity_callbacks.transformers import evaluate, internals, resume, train


def attach() -> None:
    Patch(Trainer, "train", _with_its_loop_wrapped).install()
    Patch(Trainer, internals.TRAINING_LOOP, partial(train, is_automatic=True)).install()
    Patch(Trainer, internals.LOAD_CHECKPOINT, partial(resume, is_automatic=True)).install()
    Patch(Trainer, "evaluation_loop", partial(evaluate, is_automatic=True)).install()


def _with_its_loop_wrapped(run: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wrap this Trainer's loop for one `train`, if a library has assigned its own over the patch on the class."""

    def audited(loop: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return train(lambda _: loop(*args, **kwargs), trainer, is_automatic=True)

    with Patches() as patches:
        if internals.has_a_foreign_loop(trainer):
            patches.add(trainer, internals.TRAINING_LOOP, audited)
        return run(trainer, *args, **kwargs)
