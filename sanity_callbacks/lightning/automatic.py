"""Gives each Trainer a callback when the config file or the environment asks for that."""

import sys

from sanity_callbacks.config.settings import settle
from sanity_callbacks.lightning import SanityCallback, active_callback, internals
from sanity_callbacks.lightning.namespaces import namespace_of
from sanity_callbacks.session.callback import rule_codes


def automatic_callbacks() -> list[SanityCallback]:
    """One callback for the Trainer that is being built, unless it has one."""
    trainer, callback = internals.trainer_being_built(sys._getframe()), SanityCallback()
    if active_callback(getattr(trainer, "callbacks", ())):
        return []
    settle(callback, rule_codes)  # a bad option stops the script here, before it prepares any data
    callback._is_automatic, callback._namespace = True, namespace_of(trainer)
    return [callback]
