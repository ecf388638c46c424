"""Which of a loop's variables held the batch in its first step, so that a later batch can be found after a crash."""

from collections.abc import Iterable, Mapping
from types import CodeType, FrameType
from typing import Any

from torch import Tensor

from sanity_callbacks.authors import is_users
from sanity_callbacks.introspect.containers import Path, leaves
from sanity_callbacks.introspect.sites import frames_of, users_frames, variables
from sanity_callbacks.observe.origins import MOVES, Origins


class BatchVariables:
    """The names of the variables that hold a batch and its parts. It keeps no tensor."""

    def __init__(self, kind: type, address: int) -> None:
        self._holders: dict[Path, tuple[CodeType, str]] = {}  # the empty path stands for the whole batch
        self._paths: list[Path] = []
        self._kind, self._id = kind, address

    def learn(self, origins: Origins) -> None:
        """Record which variables of the running frames hold the batch. The outermost wins, since it lasts longest."""
        self._paths = [field.path for field in origins.fields]
        path_of = {field.origin: field.path for field in origins.fields}
        for frame in users_frames():
            for name, value in variables(frame).items():
                origin = origins.find(value) if issubclass(type(value), Tensor) else None
                if self._is_the_batch(value, origins):
                    self._holders[()] = frame.f_code, name
                elif origin and (source := origin.maker(MOVES)) in path_of and source.dtype == origin.dtype:
                    self._holders[path_of[source]] = frame.f_code, name

    def _is_the_batch(self, value: Any, origins: Origins) -> bool:
        """Whether this is the object that the loader gave. Its `id` is not enough: another may have reused it."""
        if value is None or id(value) != self._id or type(value) is not self._kind:
            return False
        first = next(leaves(value, "", kinds=(Tensor,)), None)
        return bool(origins.field_of(origins.of(first.value))) if first else not origins.fields

    def original_at(self, error: BaseException, origins: Origins) -> Any:
        """The very object that the loader gave, if a frame of the error still holds it."""
        held = (variables(frame).values() for frame in frames_of(error) if is_users(frame))
        return next((value for values in held for value in values if self._is_the_batch(value, origins)), None)

    def batch_at(self, error: BaseException) -> Any:
        """Rebuild the batch from the variables of the error's frames. None unless they still hold all of it."""
        known = {frame.f_code: variables(frame) for frame in frames_of(error) if is_users(frame)}
        parts = {path: known[code][name] for path, (code, name) in self._holders.items() if name in known.get(code, ())}
        if () in parts or not self._paths or any(len(path) != 1 or path not in parts for path in self._paths):
            return parts.get(())
        by_key = {path[0]: parts[path] for path in self._paths}
        if issubclass(self._kind, Mapping) or not all(isinstance(key, int) for key in by_key):
            return by_key
        return [by_key.get(at) for at in range(max(by_key) + 1)]


def epoch_in(frames: Iterable[FrameType]) -> int | None:
    """The loop's own `epoch` variable, if one of these frames has one."""
    epochs = (variables(frame).get("epoch") for frame in frames if is_users(frame))
    return next((epoch for epoch in epochs if type(epoch) is int), None)
