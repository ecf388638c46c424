"""An error as a notebook shows it: the user's own frames, torch's words, and the findings."""

import linecache
import traceback
from types import FrameType

from sanity_callbacks import render
from sanity_callbacks.authors import is_users

_RED, _GREEN, _PLAIN = "\x1b[31m", "\x1b[32m", "\x1b[0m"


def for_notebook(error: BaseException) -> list[str]:
    lines = ["Traceback (most recent call last), without the frames of libraries"]
    for frame, line in dict(traceback.walk_tb(error.__traceback__)).items():  # each frame once
        if is_users(frame):
            lines += _frame_lines(frame, line)
    if cause := error.__cause__:
        lines += ["", *map(render.printable, f"{type(cause).__name__}: {cause}".splitlines())]
    return [*lines, "", f"{_RED}{type(error).__name__}{_PLAIN}: {error}", *getattr(error, "__notes__", ())]


def _frame_lines(frame: FrameType, line: int) -> list[str]:
    file, function = frame.f_code.co_filename, frame.f_code.co_qualname
    inside = "" if function == "<module>" else f", in {function}"
    lines = [f"{_GREEN}{render.printable(render.place(file, line))}{_PLAIN}{render.printable(inside)}"]
    if source := linecache.getline(file, line).strip():
        lines.append(f"    {render.printable(source)}")
    return lines
