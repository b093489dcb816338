"""Numbers that stand for objects without keeping them alive. Unlike an `id`, one is never used twice."""

import itertools
import threading

from torch.utils.weak import WeakIdKeyDictionary

_serials = WeakIdKeyDictionary()
_counter = itertools.count()
_lock = threading.Lock()


def serial(part: object) -> int | None:
    """None for an object that takes no weak reference."""
    try:
        with _lock:
            return _serials.setdefault(part, next(_counter))  # pyright: ignore[reportReturnType]
    except TypeError:
        return None


def fresh_serial() -> int:
    return next(_counter)
