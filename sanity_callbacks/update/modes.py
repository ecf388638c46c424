"""The calls of `train()` and `eval()` that a run makes while its first updates are audited."""

import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from sanity_callbacks.introspect.sites import Site, locate

_MOST_SWITCHES = 5000


@dataclass(eq=False)
class Switch:
    """One call of `train()` or `eval()`. The calls that it makes on the layers inside are not recorded."""

    module: "weakref.ref[nn.Module]"
    to_training: bool
    was_training: bool
    site: Site
    had_run: bool  # since the audit began
    steps_before: int  # of any optimizer


class ModeSwitches:
    """Records the calls of `train()` and `eval()`. `record` is the patch of `nn.Module.train`."""

    def __init__(self) -> None:
        self.calls: list[Switch] = []
        self.is_complete = True
        self.progress: Callable[[nn.Module], tuple[bool, int]] = lambda module: (False, 0)
        self._thread = threading.get_ident()
        self._is_inside = False

    def record(self, train: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside or threading.get_ident() != self._thread:
            return train(module, *args, **kwargs)
        was_training = getattr(module, "training", False)
        try:
            self._is_inside = True
            result = train(module, *args, **kwargs)
        finally:
            self._is_inside = False
        if len(self.calls) < _MOST_SWITCHES:
            had_run, steps = self.progress(module) if was_training and not module.training else (False, 0)
            site = locate(sys._getframe())
            self.calls.append(Switch(weakref.ref(module), module.training, was_training, site, had_run, steps))
        else:
            self.is_complete = False
        return result
