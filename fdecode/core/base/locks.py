"""Locks that a child of `os.fork` can take, whichever thread held them in the parent."""

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, cast

_locks = weakref.WeakSet()


def fork_safe_lock() -> AbstractContextManager[object]:
    """A reentrant lock that is free in a forked child. What it guards must stay valid if its holder is interrupted.

    >>> with fd.extend.fork_safe_lock():
    ...     pass
    """
    _locks.add(lock := threading.RLock())
    return lock


def run_if_free(lock: AbstractContextManager[object], run: Callable[[], bool]) -> bool:
    """What `run` gives under the lock, or False if any thread holds it. A finalizer may have interrupted its own."""
    held = cast(Any, lock)
    if held._is_owned() or not held.acquire(blocking=False):
        return False
    try:
        return run()
    finally:
        held.release()


def _free_all() -> None:
    for lock in _locks:
        lock._at_fork_reinit()  # as the standard library does for its own


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_free_all)
