"""A processor fails a row by banning every token. This is how it tells the loop around it why."""

import warnings
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

_reasons: ContextVar[list[str] | None] = ContextVar("reasons", default=None)


def report(reason: str) -> None:
    """In a user's own loop nobody collects it, so there it is a warning."""
    if (reasons := _reasons.get()) is None:
        warnings.warn(reason, stacklevel=2)
    elif reason not in reasons:
        reasons.append(reason)


def collecting(reasons: list[str], function: Callable[..., T], *arguments: object) -> T:
    """Call the function, and add to `reasons` what its processors report."""
    outer = _reasons.set(reasons)
    try:
        return function(*arguments)
    finally:
        _reasons.reset(outer)
