"""Lets an audit that only stands by, as `watch()` does, give way to one that a framework or the code begins."""

import threading
from typing import Protocol
from weakref import WeakKeyDictionary

from sanity_callbacks.step.adapter import Adapter


class Standby(Protocol):
    """An audit that looks for a loop to audit."""

    def other_audit_begins(self, adapter: Adapter | None, may_train: bool) -> None: ...

    def other_audit_ends(self) -> None: ...


class _Standbys:
    """Each hears only of its own thread, since an audit sees no other."""

    def __init__(self) -> None:
        self._by_thread: WeakKeyDictionary[threading.Thread, list[Standby]] = WeakKeyDictionary()

    def of(self, thread: threading.Thread) -> list[Standby]:
        return self._by_thread.setdefault(thread, [])

    def audit_begins(self, adapter: Adapter | None, may_train: bool) -> None:
        for standby in list(self.of(threading.current_thread())):
            standby.other_audit_begins(adapter, may_train)

    def audit_ends(self) -> None:
        for standby in list(self.of(threading.current_thread())):
            standby.other_audit_ends()


STANDBYS = _Standbys()
