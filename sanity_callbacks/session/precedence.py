"""Lets an audit that only stands by, as `watch()` does, give way to one that a framework or the code begins."""

import threading
from typing import Protocol
from weakref import WeakKeyDictionary

from sanity_callbacks.step.adapter import Adapter


class WaitingWatcher(Protocol):
    """An audit that looks for a loop to audit."""

    def other_audit_begins(self, adapter: Adapter | None, may_train: bool) -> None: ...

    def other_audit_ends(self) -> None: ...


_by_thread: WeakKeyDictionary[threading.Thread, list[WaitingWatcher]] = WeakKeyDictionary()


def waiting_watchers(thread: threading.Thread | None = None) -> list[WaitingWatcher]:
    """The watchers of this thread or the given one. An audit sees no other thread."""
    return _by_thread.setdefault(thread or threading.current_thread(), [])


def audit_begins(adapter: Adapter | None, may_train: bool) -> None:
    for watcher in list(waiting_watchers()):
        watcher.other_audit_begins(adapter, may_train)


def audit_ends() -> None:
    for watcher in list(waiting_watchers()):
        watcher.other_audit_ends()
