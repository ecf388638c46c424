"""Audits every skorch net of a process. The callback is kept outside the net, and so out of its pickles."""

from collections.abc import Callable, Iterator
from typing import Any

from skorch import NeuralNet

from sanity_callbacks.introspect.patches import Patch, Patches
from sanity_callbacks.session.precedence import audit_begins, audit_ends
from sanity_callbacks.skorch import SanityCallback, automatic_callbacks, explaining_crashes, given_to


def attach() -> None:
    Patch(NeuralNet, "partial_fit", partial_fit).install()
    Patch(NeuralNet, "forward_iter", forward_iter).install()


def forward_iter(predict: Callable[..., Any], net: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    callback = None if given_to(net) else automatic_callbacks.setdefault(net, SanityCallback())
    return explaining_crashes(predict(net, *args, **kwargs), net, callback)


def partial_fit(fit: Callable[..., Any], net: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run the net's `partial_fit` under the audit, unless the code has given it a callback of ours."""

    def audit(fit_loop: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if given_to(net):
            return fit_loop(*args, **kwargs)
        if net not in automatic_callbacks or len(net.history) == 0:  # `fit` has started afresh
            automatic_callbacks[net] = SanityCallback()
        return automatic_callbacks[net].audit_fit_loop(net, fit_loop, *args, **kwargs)

    def after_the_callbacks(notify: Callable[..., None], notified: Any, /, method_name: str, **given: Any) -> None:
        notify(notified, method_name, **given)
        if notified is net and method_name == "on_train_begin":
            patches.remove()
            patches.add_for_one_call(net, "fit_loop", audit)

    # Announced here, since a net whose audit is off, or goes on from an earlier call, starts no session.
    audit_begins(None, may_train=True)
    try:
        with Patches() as patches:
            patches.add(NeuralNet, "notify", after_the_callbacks)
            return fit(net, *args, **kwargs)
    finally:
        audit_ends()
