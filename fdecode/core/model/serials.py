"""Numbers that stand for objects without keeping them alive.

Unlike an `id`, one is never used twice. Each process counts from a random start, so no two processes share one either.
"""

import itertools
import os
import secrets

from torch.utils.weak import WeakIdKeyDictionary

from fdecode.core.base.locks import fork_safe_lock

_serials = WeakIdKeyDictionary()
_lock = fork_safe_lock()


def _count_anew() -> None:
    global _start, _counter
    _start = secrets.randbits(60)
    _counter = itertools.count(_start)


_count_anew()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_count_anew)


def serial(part: object) -> int | None:
    """None for an object that takes no weak reference."""
    try:
        with _lock:
            return _serials.setdefault(part, next(_counter))  # pyright: ignore[reportReturnType]
    except TypeError:
        return None


def fresh_serial() -> int:
    return next(_counter)


def process_serial() -> int:
    """The number that stands for this process."""
    return _start
