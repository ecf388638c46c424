"""Cuts a SanityError's traceback down to the frames that the user can act on."""

from types import TracebackType

from sanity_callbacks.authors import Author, author_of
from sanity_callbacks.introspect.sites import entries_of, running_frames
from sanity_callbacks.report import SanityError


def trim(error: SanityError) -> None:
    """Keep the frames of the user and of model libraries, once. The cause keeps its type and its text.

    The frames that the error has yet to pass through are added by Python, as they are to any error.
    """
    cause, passed = error.__cause__, list(entries_of(error.__traceback__))
    entries = [*passed, *entries_of(cause.__traceback__ if cause else None)]
    by_frame = {entry.tb_frame: entry for entry in entries if author_of(entry.tb_frame) <= Author.LIBRARY}
    kept, running = list(by_frame.values()), running_frames()
    has_passed_any = any(entry.tb_frame in by_frame for entry in passed)
    if not has_passed_any and all((id(frame), frame.f_code) in running for frame in by_frame):
        kept = []  # Python will add that frame, and the finding shows its line
    traceback = None
    for entry in reversed(kept):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    error.__traceback__ = traceback
    if cause:
        cause.__traceback__ = None
