"""Lets an audit that only stands by, as `watch()` does, give way to one that a framework or the code begins."""

import threading
from typing import Protocol
from weakref import WeakKeyDictionary

from sanity_callbacks.step.adapter import Adapter


class WaitingWatcher(Protocol):
    """An audit that looks for a loop to audit."""

    def other_audit_begins(self, adapter: Adapter | None, may_train: bool) -> None: ...

    def other_audit_ends(self) -> None: ...


class _WaitingWatchers:
    """Each hears only of its own thread, since an audit sees no other."""

    def __init__(self) -> None:
        self._by_thread: WeakKeyDictionary[threading.Thread, list[WaitingWatcher]] = WeakKeyDictionary()

    def of(self, thread: threading.Thread) -> list[WaitingWatcher]:
        return self._by_thread.setdefault(thread, [])

    def audit_begins(self, adapter: Adapter | None, may_train: bool) -> None:
        for watcher in list(self.of(threading.current_thread())):
            watcher.other_audit_begins(adapter, may_train)

    def audit_ends(self) -> None:
        for watcher in list(self.of(threading.current_thread())):
            watcher.other_audit_ends()


WAITING_WATCHERS = _WaitingWatchers()
