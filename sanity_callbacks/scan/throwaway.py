"""Runs the user's data code in a forked process, where it can change nothing of the training process."""

import gc
import os
import pickle
import select
import signal
import stat
import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import torch

TIME_LIMIT_SECONDS = 10.0


class NoAnswerError(Exception):
    """The text says why the work gave no result."""


def can_fork() -> bool:
    return sys.platform == "linux" and hasattr(os, "fork")  # on macOS a fork may crash in the system's libraries


def run_apart(work: Callable[[], Any], seconds: float) -> Any:
    """The result of `work`, which must be one that can be pickled."""
    if not can_fork():
        raise NoAnswerError("no throwaway process can be forked here")
    reading, writing = os.pipe()
    with open(reading, "rb", buffering=0) as answers:
        try:
            with warnings.catch_warnings(action="ignore"):  # Python warns of forks beside threads, as for any worker
                child = os.fork()
            if not child:
                _work_and_exit(work, writing)
        except OSError as error:
            raise NoAnswerError(f"no throwaway process could be started: {error}") from None
        finally:
            os.close(writing)
        try:
            answer = _read_all(answers, time.monotonic() + seconds)
        finally:
            for kill in (os.killpg, os.kill):
                with suppress(OSError):
                    kill(child, signal.SIGKILL)
            with suppress(ChildProcessError):
                os.waitpid(child, 0)
    if not answer:
        raise NoAnswerError("loading it ended the process")
    has_result, outcome = pickle.loads(answer)
    if not has_result:
        raise NoAnswerError(f"loading it raised {outcome}")
    return outcome


def _read_all(stream: Any, deadline: float) -> bytes:
    parts: list[bytes] = []
    waiter = select.poll()
    waiter.register(stream, select.POLLIN)
    while waiter.poll(max(0, deadline - time.monotonic()) * 1000):
        if not (part := stream.read(1 << 20)):
            return b"".join(parts)
        parts.append(part)
    raise NoAnswerError("loading it took too long")


def _work_and_exit(work: Callable[[], Any], writing: int) -> NoReturn:
    def answer() -> None:
        try:
            message = pickle.dumps((True, work()))
        except BaseException as error:
            message = pickle.dumps((False, type(error).__name__))
        with open(writing, "wb") as stream:
            stream.write(message)

    try:
        gc.disable()  # the parent's garbage may delete temporary files as it goes
        os.setsid()
        torch.set_num_threads(1)  # the parent's thread pool did not come along
        _stop_sharing_descriptors(keep=writing)
        # A new thread is free of the step's modes, autocast and inference mode, as the loader's own fetches are.
        thread = threading.Thread(target=answer)
        thread.start()
        thread.join()
    finally:
        os._exit(0)


def _stop_sharing_descriptors(keep: int) -> None:
    """A read here would move the parent's place in an open file, or take a reply from its connection."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in {int(name) for name in os.listdir("/proc/self/fd")} - {keep, nowhere}:
        with suppress(OSError):  # the listing's own descriptor is closed by now
            mode, own = os.fstat(descriptor).st_mode, nowhere
            if descriptor > 2 and (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
                with suppress(OSError):
                    own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
                    os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(own, descriptor)
            if own != nowhere:
                os.close(own)
