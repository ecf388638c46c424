"""How `sanity-callbacks run` learns that something was audited, in whichever of the script's processes."""

import os
from contextlib import suppress

from sanity_callbacks.outputs.base import Output
from sanity_callbacks.report import Report

# "<process id>:<path>". The file is there until something is audited; the start-up hook looks for it at the exit.
MARKER_VARIABLE = "SANITY_CALLBACKS_UNAUDITED"


class RunMarker(Output):
    """Removes the command's marker file."""

    def changed(self, report: Report) -> None:
        if (report.batches or report.findings) and (marker := os.environ.get(MARKER_VARIABLE)):
            with suppress(OSError):
                os.unlink(marker.partition(":")[2])
