"""Writes reports as JSON."""

import json
import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any


def path_for_rank(path: str, rank: int | None) -> Path:
    """Rank 0 writes to the path as given, and rank 1 to `report.rank1.json` beside it."""
    given = Path(path)
    return given.parent / f"{given.stem}.rank{rank}{given.suffix}" if rank else given


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Replace the file in one move, so that a reader never sees half of it."""
    text = json.dumps(content, indent=2) + "\n"
    if path.is_char_device() or path.is_fifo():  # renaming over /dev/stdout would replace the device itself
        path.write_text(text, encoding="ascii")
        return
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.parent / f".{path.name}.{os.getpid()}.{threading.get_ident()}.tmp"
    try:
        draft.write_text(text, encoding="ascii")
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()
