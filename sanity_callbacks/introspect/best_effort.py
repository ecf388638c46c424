"""Naming and wording must never cost a finding."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Fallback = TypeVar("_Fallback")


def best_effort(
    fallback: _Fallback,
) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result | _Fallback]]:
    """Give `fallback` where the function raises, as it may on the user's own objects and source files."""

    def decorate(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result | _Fallback]:
        @functools.wraps(function)
        def attempt(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result | _Fallback:
            try:
                return function(*args, **kwargs)
            except Exception:
                return fallback

        return attempt

    return decorate
