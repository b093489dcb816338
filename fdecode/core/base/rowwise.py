"""The mark for steps, processors, stops and tracks that treat each row alone."""

from functools import partial
from types import MethodType
from typing import TypeVar, cast

from torch.utils.weak import WeakIdKeyDictionary

from fdecode.core.base.errors import DecodeError

F = TypeVar("F")

# The mark is no attribute, since `functools.wraps` would copy that to a function which may do anything.
_marked = WeakIdKeyDictionary()


def rowwise(fn: F) -> F:
    """Mark a step, processor, stop or track as treating each row alone and keeping no memory, and return it.

    Only then may the engine step several requests as one batch, and may drafts move rows on unequally. An unmarked
    one gets the same tokens, more slowly. fdecode's own are marked. `fd.testing` can check that the mark is true.

    >>> @fd.rowwise
    ... def no_stutter(logits, state):
    ...     return logits.scatter(1, fd.last_tokens(state, 1), -torch.inf)
    >>> fd.extend.is_rowwise(partial(fd.greedy_step, counter, process=no_stutter))
    True

    Args:
        fn: A function, a method or any other callable; or a class, which marks all its instances.
    """
    if not callable(fn):
        raise DecodeError(f"`rowwise` marks a function, such as a step or a processor; got {fn!r:.60}.")
    if not _can_be_marked(fn):
        fn = cast(F, partial(fn))
    _marked[fn] = True
    return fn


def is_rowwise(fn: object) -> bool:
    """Whether it is marked by `fd.rowwise`, or is None.

    A `partial` is if its function and all its callable arguments are. So is a chain, or any object that lists the
    functions which it calls as `rowwise_if`, if all of those are.

    >>> fd.extend.is_rowwise(fd.top_k(5)), fd.extend.is_rowwise(fd.chain(fd.top_k(5), lambda logits, state: logits))
    (True, False)
    """
    if fn is None or type(fn) in _marked or (_can_be_marked(fn) and fn in _marked):
        return True
    if isinstance(fn, MethodType):
        return is_rowwise(fn.__func__)
    if isinstance(fn, partial):
        return all(map(is_rowwise, filter(callable, (fn.func, *fn.args, *fn.keywords.values()))))
    parts = getattr(fn, "rowwise_if", None)
    return isinstance(parts, tuple) and all(map(is_rowwise, parts))


def _can_be_marked(fn: object) -> bool:
    """It must take a weak reference, and not be made anew each time that it is looked up, as a bound method is."""
    return bool(type(fn).__weakrefoffset__) and not isinstance(fn, MethodType)
