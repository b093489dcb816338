"""Count model calls, and the tokens in them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch


@dataclass
class CallCounts:
    calls: int = 0
    tokens: int = 0


_open: ContextVar[tuple[CallCounts, ...]] = ContextVar("counts", default=())


@contextmanager
def count_calls() -> Iterator[CallCounts]:
    """Count this thread's model `.calls` and their `.tokens`, padding included, without changing them as a hook would.

    An encoder's calls are left out, and so are those inside `torch.compile`.

    >>> with fd.extend.count_calls() as counts:
    ...     _ = fd.generate(counter, [[0, 1, 2]], max_new_tokens=2)
    >>> counts.calls, counts.tokens
    (2, 4)
    """
    outer = _open.set((*_open.get(), counts := CallCounts()))
    try:
        yield counts
    finally:
        _open.reset(outer)


def note_call(tokens: int) -> None:
    if not torch.compiler.is_compiling():
        for counts in _open.get():
            counts.calls += 1
            counts.tokens += tokens
