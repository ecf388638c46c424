"""Sends records to the `sanity_callbacks` logger, and keeps those off the console that it shows in another way."""

import logging
import os
import sys
import warnings
from contextlib import ExitStack, suppress
from enum import Enum, auto
from functools import cache, partial
from typing import Any

from sanity_callbacks import render
from sanity_callbacks.authors import PACKAGE, comes_from


class Display(Enum):
    """What the console does with a record's text, apart from logging."""

    PRINTED = auto()  # unless a handler shows it there
    LEFT_OUT = auto()
    RAISED = auto()  # it is in the text of an exception or a warning that Python shows


@cache
def logger() -> logging.Logger:
    """Our logger. It is made as late as possible, since `dictConfig` disables those that exist."""
    ours = logging.getLogger(PACKAGE)
    ours.addHandler(logging.NullHandler())  # else logging's last resort would print each warning again
    return ours


def send(level: int, text: str, display: Display, **attributes: Any) -> bool:
    """Log the text, and return whether a handler has shown it on the console.

    Handlers of our own logger get every level until one is set on it. The root's handlers follow the root's level.
    """
    ours = logger()
    if ours.level > level or ours.manager.disable >= level:
        return False
    subject = attributes.get("finding") or attributes.get("evidence")
    file, line = (subject and subject.file) or __file__, (subject and subject.line) or 0
    record = ours.makeRecord(ours.name, level, file, line, text, (), None, extra=attributes)
    shown_by: list[logging.Handler] = []

    def admits(handler: logging.Handler, given: logging.LogRecord) -> bool:
        if given is not record:
            return True
        is_ours = handler in ours.handlers
        if not (is_ours or ours.isEnabledFor(level)):
            return False
        if (stream := _console_stream(handler)) is None:
            return True
        is_shown = bool(shown_by) or (display is Display.RAISED and _is_stderr(stream))
        if is_shown or not (is_ours or display is Display.PRINTED):
            return False
        shown_by.append(handler)
        return True

    with ExitStack() as stack:
        for handler in _handlers():  # as its last filter, so that the handler's level and own filters come first
            handler.addFilter(gate := partial(admits, handler))
            stack.callback(handler.removeFilter, gate)
        try:
            ours.handle(record)
        except Exception as error:  # a tracker that is down must not end the run
            render.remark(f"sanity_callbacks: a log handler raised {type(error).__name__}, and has lost a record")
    return bool(shown_by)


def has_console_handler() -> bool:
    return any(_console_stream(handler) is not None for handler in _handlers())


def has_warnings_on_the_console() -> bool:
    """Whether `captureWarnings` leads Python's warnings to a handler that prints them."""
    consoles = filter(None, map(_console_stream, logging.root.handlers))
    return comes_from(warnings.showwarning, "logging") and any(consoles)


def _handlers() -> list[logging.Handler]:
    return list(dict.fromkeys([*logger().handlers, *(logging.root.handlers if logger().propagate else ())]))


def _console_stream(handler: logging.Handler) -> Any:
    """The standard stream that the handler writes to, if it is one of logging's own kind, Rich's or Abseil's."""
    handler = getattr(handler, "python_handler", handler)
    stream = getattr(handler, "stream", None) or getattr(getattr(handler, "console", None), "file", None)
    standard = sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__
    is_standard = any(stream is one or stream is getattr(one, "rich_proxied_file", one) for one in standard)
    return stream if is_standard else None


def _is_stderr(stream: Any) -> bool:
    """Whether the stream leads where a traceback does, as standard output does on a terminal."""
    with suppress(OSError, ValueError, AttributeError):  # it has no descriptor
        return stream is sys.stderr or os.path.sameopenfile(stream.fileno(), 2)
    return False
