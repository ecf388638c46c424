"""Audits every skorch net of a process. The callback is kept outside the net, whose pickles so stay free of it."""

import functools
from typing import Any
from weakref import WeakKeyDictionary

_callbacks: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def attach(net_class: Any) -> None:
    notify, initialize_callbacks = net_class.notify, net_class._initialize_callbacks

    @functools.wraps(notify)
    def notify_ours_too(net: Any, method_name: str, **arguments: Any) -> None:
        is_start = method_name == "on_train_begin"
        callback = None if is_start else _callbacks.get(net)
        # Ours goes first at an end, so that `check` stops before another callback writes a checkpoint.
        if callback and method_name.endswith("_end"):
            getattr(callback, method_name)(net, **arguments)
            callback = None
        notify(net, method_name, **arguments)
        if is_start:
            _start(net, arguments.get("X"), arguments.get("y"))
        elif callback:
            getattr(callback, method_name)(net, **arguments)

    @functools.wraps(initialize_callbacks)
    def initialize_ours_too(net: Any) -> Any:
        _callbacks.pop(net, None)
        return initialize_callbacks(net)

    net_class.notify, net_class._initialize_callbacks = notify_ours_too, initialize_ours_too


def _start(net: Any, X: Any, y: Any) -> None:
    # Not at the top: the import of that module may be what has just imported skorch.
    from sanity_callbacks.skorch import SanityCallback

    if not any(isinstance(callback, SanityCallback) for _, callback in net.callbacks_):
        if net not in _callbacks:
            _callbacks[net] = SanityCallback()
        _callbacks[net].guard_fit_loop(net, X, y)
