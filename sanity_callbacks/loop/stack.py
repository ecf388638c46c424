"""Reads a plain loop's call stack: where the loop is, and the names of its models and their inputs."""

import sys
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sanity_callbacks.authors import Author, author_of
from sanity_callbacks.introspect.containers import leaves
from sanity_callbacks.introspect.sites import method_owners, outward, users_variables
from sanity_callbacks.loop import internals

# The instruction that each frame is at. A loop has started another iteration when it is at the same place again.
Place = tuple[tuple[CodeType, int], ...]


class ModelCall(NamedTuple):
    """A call of a model, by all that is the same each time that the loop comes round to it."""

    model: int  # its id
    place: Place
    is_training: bool
    has_gradients: bool


def place() -> Place:
    frames = (frame for frame in outward(sys._getframe()) if author_of(frame) is not Author.PLUMBING)
    return tuple((frame.f_code, frame.f_lasti) for frame in frames)


def call_of(model: nn.Module) -> ModelCall:
    return ModelCall(id(model), place(), model.training, torch.is_grad_enabled())


def _model_running_a_method(called: nn.Module) -> nn.Module | None:
    """The outermost module that holds the called one and has a method on the stack, as in `model.step(batch)`."""
    running = [owner for owner in method_owners(sys._getframe()) if issubclass(type(owner), nn.Module)]
    return next((model for model in reversed(running) if _holds(model, called)), None)


def _holds(model: nn.Module, layer: nn.Module) -> bool:
    return any(part is layer for part in nn.Module.modules(model))


def whole_model(called: nn.Module) -> tuple[str, nn.Module]:
    """The model that the called module is, or is a layer of, and its name."""
    held = [leaf for name, value in users_variables() for leaf in leaves(value, name, 1, (nn.Module,))]
    named = [(leaf.name, leaf.value) for leaf in held if leaf.name != "self"]
    model = _model_running_a_method(called)
    if model is None:
        is_named_network = any(value is called for _, value in named) and any(True for _ in called.children())
        around = [value for _, value in named if _holds(value, called)]
        # A library may put a wrapper of its own around the user's model for each call, as ODE solvers do.
        wrapped = (value for _, value in named if _holds(called, value) and _weights(value) == _weights(called))
        model = called if is_named_network else max(around, key=_size) if around else next(wrapped, called)
    inner = internals.without_launcher_wrappers(model)
    return next((name for name, value in named if value is model), type(inner).__name__), inner


def _weights(model: nn.Module) -> int:
    return sum(1 for _ in nn.Module.parameters(model))


def _size(model: nn.Module) -> int:
    return sum(1 for _ in nn.Module.modules(model))


def named_inputs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A model's arguments, each under the name of a variable that holds it, if there is one."""
    names = {id(value): name for name, value in reversed(list(users_variables()))}
    places = ["input"] if len(args) == 1 else [f"inputs[{at}]" for at in range(len(args))]
    given = dict(zip(places, args, strict=True)) | kwargs
    is_data = {key: not (isinstance(value, Tensor) and value.grad_fn) for key, value in given.items()}
    return {names.get(id(value), key): value for key, value in given.items() if is_data[key]}
