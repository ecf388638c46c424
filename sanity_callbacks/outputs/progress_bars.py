"""Gives our output a line of its own beside the progress bars of tqdm and Rich. Neither is imported here."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

_STREAM_ERRORS = (OSError, ValueError, AttributeError)  # of one that is closed, or is not there


@contextmanager
def cleared() -> Iterator[None]:
    """Get the bars out of the block's way. tqdm's lock is not used: making one fixes multiprocessing's start method."""
    with ExitStack() as stack:
        tqdm: Any = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
        with suppress(*_STREAM_ERRORS, RuntimeError):  # the last if another thread has just opened a bar
            if streams := [bar.fp for bar in getattr(tqdm, "_instances", ()) if hasattr(bar, "sp")]:
                stack.enter_context(tqdm.external_write_mode(streams[0], nolock=True))
                stack.callback(sys.stdout.flush)
                if not streams[0].isatty():  # in a log file, a carriage return begins no line
                    print(file=streams[0], flush=True)
        with _logging_through_rich():
            yield
        with suppress(*_STREAM_ERRORS):
            stack.close()


@contextmanager
def _logging_through_rich() -> Iterator[None]:
    """Point logging's handlers at Rich's proxy streams for the block, so that their output appears above its bars."""
    proxies: list[Any] = [stream for stream in (sys.stdout, sys.stderr) if hasattr(stream, "rich_proxied_file")]
    with ExitStack() as stack:
        for proxy in proxies:
            for handler in _stream_handlers():
                if handler.stream is proxy.rich_proxied_file:
                    stack.callback(handler.setStream, handler.setStream(proxy))
        if proxies:  # it would break the line at the terminal's width
            console = sys.modules["rich"].get_console()
            stack.callback(setattr, console, "soft_wrap", console.soft_wrap)
            console.soft_wrap = True
        yield


def _stream_handlers() -> list["logging.StreamHandler[Any]"]:
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    handlers = (handler for logger in loggers for handler in getattr(logger, "handlers", ()))
    return [handler for handler in handlers if isinstance(handler, logging.StreamHandler)]
