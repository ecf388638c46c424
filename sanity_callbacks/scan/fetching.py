"""Fetches one row as the loader would, and leaves every random generator as it was."""

import gc
import io
import multiprocessing
import random
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

from sanity_callbacks.containers import attributes, leaves
from sanity_callbacks.observe.source import changes_state

_WORKER_TIMEOUT_SECONDS = 120
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


def fetch_row(loader: Any, row: int) -> Any:
    # A new thread is free of the step's modes, autocast and inference mode, as the loader's own fetches are.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_fetch, loader, row).result()


def _fetch(loader: Any, row: int) -> Any:
    one_row = partial(
        DataLoader, loader.dataset, batch_sampler=[[row]], collate_fn=loader.collate_fn, generator=torch.Generator()
    )
    # With workers, a file opened here would be shared by every one that is forked later.
    if loader.num_workers or _needs_a_copy(loader.dataset):
        in_worker = one_row(
            num_workers=1,
            worker_init_fn=loader.worker_init_fn if loader.num_workers else None,
            multiprocessing_context=loader.multiprocessing_context if loader.num_workers else "fork",
            timeout=_WORKER_TIMEOUT_SECONDS,
        )
        (batch,) = in_worker
        return batch
    with _generators_put_back(loader.dataset):
        (batch,) = one_row()
        return batch


def _needs_a_copy(dataset: Any) -> bool:
    """Whether a fetch may change the dataset, with a cache, a counter or an edit in place, and a fork can spare it."""
    parts = list(_datasets_within(dataset))
    # A forked process would move an open file's position under the parent's buffer.
    holds_files = any(isinstance(value, io.IOBase) for part in parts for value in attributes(part).values())
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon and not holds_files
    return can_fork and any(changes_state(part, "__getitem__") for part in parts)


@contextmanager
def _generators_put_back(dataset: Any) -> Iterator[None]:
    """A generator may hide in a transform, a closure or a global, so all of the process's are noted."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.cuda.is_initialized():
            undo.callback(torch.cuda.set_rng_state, torch.cuda.get_rng_state())
        for value in gc.get_objects():
            kind = type(value)
            if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
                undo.callback(value.setstate, value.getstate())
            elif issubclass(kind, np.random.RandomState):
                undo.callback(value.set_state, value.get_state(legacy=False))
            elif issubclass(kind, np.random.BitGenerator):
                undo.callback(setattr, value, "state", value.state)
        for part in _datasets_within(dataset):
            undo.callback(_forget_new_generators, part, attributes(part))
        with _TorchGenerators(undo):
            yield


def _datasets_within(dataset: Any) -> Iterator[Any]:
    yield dataset
    for leaf in leaves(attributes(dataset), "", depth=2, kinds=(torch.utils.data.Dataset,)):
        if leaf.path[0] in ("dataset", "datasets", "base", "subset", "ds") and leaf.value is not dataset:
            yield from _datasets_within(leaf.value)


def _forget_new_generators(dataset: Any, before: dict[str, Any]) -> None:
    """Some datasets make their generator at the first fetch."""
    for name, value in attributes(dataset).items():
        if isinstance(value, _GENERATORS) and before.get(name) is not value:
            if name in before:
                setattr(dataset, name, before[name])
            else:
                delattr(dataset, name)


class _TorchGenerators(TorchFunctionMode):
    """The garbage collector does not list torch's generators, so each is noted when a call is given it."""

    def __init__(self, undo: ExitStack) -> None:
        super().__init__()
        self.undo = undo

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        for value in (*args, *(kwargs or {}).values()):
            if isinstance(value, torch.Generator):
                self.undo.callback(value.set_state, value.get_state())
        return func(*args, **kwargs or {})
