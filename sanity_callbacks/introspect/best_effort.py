"""Keeps a bug in naming or wording code from suppressing a finding."""

import functools
import logging
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from sanity_callbacks.authors import PACKAGE

# The project's own tests set this, so that a bug fails them and is not contained.
STRICT_VARIABLE = "SANITY_CALLBACKS_RAISE_BUGS"

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Fallback = TypeVar("_Fallback")


def best_effort(
    fallback: _Fallback,
) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result | _Fallback]]:
    """Decorate a function to log any exception and return `fallback`. Under `STRICT_VARIABLE`, it still raises."""

    def decorate(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result | _Fallback]:
        @functools.wraps(function)
        def attempt(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result | _Fallback:
            try:
                return function(*args, **kwargs)
            except Exception as error:
                if os.environ.get(STRICT_VARIABLE):
                    raise
                logging.getLogger(PACKAGE).debug("%s raised %s", function.__qualname__, type(error).__name__)
                return fallback

        return attempt

    return decorate
