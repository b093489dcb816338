"""The one error that fdecode raises, and the checks that many functions share."""

import difflib
import inspect
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Literal

import torch
from jaxtyping import Shaped
from torch import Tensor


class DecodeError(ValueError):
    """Bad input, a model that cannot be served, or a row that failed.

    When rows failed during decoding, `state` is the last `State`, in which the other rows are whole.

    >>> fd.top_p(1.5)
    Traceback (most recent call last):
    fdecode.DecodeError: `top_p` must be a finite number at least 0 and at most 1, got 1.5.
    """

    __module__ = "fdecode"  # as tracebacks name it

    def __init__(self, message: str, *, state: object = None) -> None:
        super().__init__(message)
        self.state: Any = state  # a `State`, which this layer cannot name


class OutOfMemory(DecodeError, torch.OutOfMemoryError):
    """A call or the KV cache has no room. Code that catches torch's own error for that catches this too."""


def check_count(name: str, value: object, least: int = 1) -> None:
    """Raise a `DecodeError` unless the argument `name` is an integer of at least `least`.

    >>> fd.extend.check_count("width", 0)
    Traceback (most recent call last):
    fdecode.DecodeError: `width` must be an integer of at least 1, got 0.
    """
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise DecodeError(f"`{name}` must be an integer of at least {least}, got {value!r}.")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise DecodeError(f"`{name}` must be True or False, got {value!r:.80}.")


def check_result(
    source: str, result: object, shape: Sequence[int], kind: Literal["bool", "float"] | None = None
) -> Shaped[Tensor, "..."]:
    """Return what a user's function gave if it is a tensor of this shape and kind. Otherwise raise, naming `source`.

    >>> fd.extend.check_result("`reward`", None, [2], "float")
    Traceback (most recent call last):
    fdecode.DecodeError: `reward` must return a float tensor of shape [2], got None.
    """
    if isinstance(result, Tensor) and result.shape == tuple(shape):
        found = "float" if result.is_floating_point() else "bool" if result.dtype == torch.bool else None
        if kind in (None, found):
            return result
    expected = f"{kind} tensor" if kind else "tensor"
    raise DecodeError(f"{source} must return a {expected} of shape {list(shape)}, got {describe(result)}.")


def check_arguments(source: str, fn: Callable[..., object], meaning: str, count: int) -> None:
    """Raise if a user's function cannot be called with `count` arguments."""
    try:
        signature = inspect.signature(fn)
    except ValueError:  # compiled code may not say
        return
    try:
        signature.bind(*range(count))
    except TypeError:
        names = ", ".join(signature.parameters)
        raise DecodeError(f"{source} must take {meaning}, but takes ({names}).") from None


def describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} of shape {list(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"


def summary(error: BaseException) -> str:
    """Its class and the start of its message, on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split()):.200}"


def check_names(
    names: Iterable[str], accepted: Collection[str], what: str = "an option, or an input that this model takes"
) -> None:
    for name in names:
        if name not in accepted:
            close = difflib.get_close_matches(name, accepted, n=1)
            advice = f"Did you mean `{close[0]}`?" if close else "Leave it out."
            raise DecodeError(f"`{repr(name)[1:-1]:.80}` is not {what}. {advice}")
