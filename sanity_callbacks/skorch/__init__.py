"""The callback for every skorch net."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from sanity_callbacks.render import missing_framework

try:
    from skorch import NeuralNet
    from skorch.callbacks import Callback
except ModuleNotFoundError as error:
    if str(error.name).partition(".")[0] != "skorch":
        raise
    raise missing_framework("skorch", "skorch", "skorch") from error

from sanity_callbacks.config.options import checked_options, is_off, lists_options
from sanity_callbacks.introspect.patches import Patch, Patches
from sanity_callbacks.session.callback import AuditingCallback, rule_codes

if TYPE_CHECKING:
    from sanity_callbacks.skorch.adapter import SkorchRun

__all__ = ["SanityCallback"]

automatic_callbacks: "WeakKeyDictionary[Any, SanityCallback]" = WeakKeyDictionary()  # by net, and so out of its pickles


@lists_options
class SanityCallback(AuditingCallback, Callback):  # type: ignore[misc]
    """Audits the first training batch and the first validation batch, and scans the data."""

    run_: "SkorchRun | None" = None  # lasts through the calls of `partial_fit` on one module

    def initialize(self) -> "SanityCallback":
        self.run_ = None
        return self

    def set_params(self, **params: Any) -> "SanityCallback":
        if not is_off(self) or params.get("enabled"):
            checked_options({name: value for name, value in params.items() if value is not None}, rule_codes)
        super().set_params(**params)
        return self.initialize()

    def on_train_begin(self, net: Any, X: Any = None, y: Any = None, **kwargs: Any) -> None:
        # No hook runs after an error, so `fit_loop` is patched. That must come after every other callback's
        # `on_train_begin`, or one that raises would leave the patch there. The list that skorch is going through
        # gets a last entry for this, and the net gets a copy without it.
        if not is_off(self):
            running, net.callbacks_ = net.callbacks_, list(net.callbacks_)
            running.append(("", _LastCallback()))

    def audit_fit_loop(self, net: Any, fit_loop: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run the net's `fit_loop` under the audit."""
        from sanity_callbacks.skorch.adapter import SkorchRun  # the engine loads with the first run

        run = self.run_  # nets in other threads may share this callback
        if run is None or not run.belongs_to(net):
            run = self.run_ = SkorchRun(self, net)
        self.report_ = run.report
        return run.fit_loop(net, fit_loop, *args, **kwargs)

    def _transient(self) -> set[str]:
        return {"run_"}


class _LastCallback:
    """A stand-in callback that gets `on_train_begin` after all others."""

    def on_train_begin(self, net: Any, **kwargs: Any) -> None:
        for _, callback in net.callbacks_:
            if isinstance(callback, SanityCallback) and not is_off(callback):
                Patches().add_for_one_call(net, "fit_loop", partial(callback.audit_fit_loop, net))


def given_to(net: Any) -> SanityCallback | None:
    callbacks = (callback for _, callback in getattr(net, "callbacks_", ()))
    return next((callback for callback in callbacks if isinstance(callback, SanityCallback)), None)


def callback_of(net: Any) -> SanityCallback | None:
    return given_to(net) or automatic_callbacks.get(net)


def explaining_crashes(outputs: Iterator[Any], net: Any, callback: SanityCallback | None) -> Iterator[Any]:
    """Pass on a prediction's outputs, and explain any error that they raise, unless the audit is off."""
    return outputs if callback is None or is_off(callback) else _explaining_crashes(outputs, net, callback)


def _explaining_crashes(outputs: Iterator[Any], net: Any, callback: SanityCallback) -> Iterator[Any]:
    batches_done = 0
    try:
        for output in outputs:
            batches_done += 1
            yield output
    except Exception as error:
        from sanity_callbacks.skorch import prediction  # a healthy prediction never loads the engine

        prediction.explain(callback, net, error, batches_done)
        raise


def _forward_iter(forward_iter: Callable[..., Any], net: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    return explaining_crashes(forward_iter(net, *args, **kwargs), net, given_to(net))


# A prediction calls no callback, and any attribute of the net itself would reach its pickles and its clones.
Patch(NeuralNet, "forward_iter", _forward_iter).install()
