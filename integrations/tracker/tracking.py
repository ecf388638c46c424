"""Sends the audit's findings, remarks and summary to TensorBoard's Text tab."""

import logging
import textwrap
from itertools import count

from torch.utils.tensorboard import SummaryWriter


class TensorBoardHandler(logging.Handler):
    """Writes each record under a tag of its own kind, such as `sanity/error/label-range`."""

    def __init__(self, writer: SummaryWriter) -> None:
        super().__init__()
        self._writer, self._steps = writer, count()

    def emit(self, record: logging.LogRecord) -> None:
        if finding := getattr(record, "finding", None) or getattr(record, "withdrawn", None):
            tag = f"{finding.severity}/{finding.code}"
        else:
            tag = "summary" if record.levelno == logging.INFO else record.levelname.lower()
        # Indented, since TensorBoard would read it as Markdown.
        self._writer.add_text(f"sanity/{tag}", textwrap.indent(self.format(record), "    "), next(self._steps))
        self._writer.flush()  # an error is about to end the process
