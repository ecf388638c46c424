"""Brings a report back from the process that `ddp_spawn` or `ddp_fork` has started."""

import pickle
import zlib
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

from sanity_callbacks.report import Report, Skipped
from sanity_callbacks.session.callback import AuditingCallback

CALLBACKS_BY_ID: WeakValueDictionary[int, AuditingCallback] = WeakValueDictionary()

_MOST_BYTES = 4096  # the parent reads the pipe only after rank 0 has ended, so to fill it would hang the job
_TOO_LARGE = Skipped("the report of the spawned processes", "it is too large to send back; set `report_path`")


class ReportForParent:
    """Rides on the Trainer's state, which rank 0 sends back. Unpickling it delivers the report, and leaves None."""

    def __init__(self, id_in_parent: int, report: Report) -> None:
        sizes = report, replace(report, class_counts={}, class_names={}), Report(skipped=[_TOO_LARGE])
        packed = (zlib.compress(pickle.dumps(one)) for one in sizes)
        self._arguments = id_in_parent, next(one for one in packed if len(one) <= _MOST_BYTES)

    def __reduce__(self) -> tuple[Any, ...]:
        return _deliver, self._arguments

    def __deepcopy__(self, memo: object) -> "ReportForParent":
        return self  # Lightning copies the state before it sends it


def _deliver(callback_id: int, packed: bytes) -> None:
    if (callback := CALLBACKS_BY_ID.get(callback_id)) is not None:
        callback.report_ = pickle.loads(zlib.decompress(packed))
