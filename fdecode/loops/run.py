"""Repeat a step until every row has finished."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Protocol, TypeVar, runtime_checkable

from jaxtyping import Bool
from torch import Tensor

from fdecode.core.errors import DecodeError
from fdecode.core.read import raise_if_failed
from fdecode.core.state import State
from fdecode.core.tracing import is_readable


@runtime_checkable
class Decoding(Protocol):
    """What a loop needs of a state: a `State` itself, or a search's own state around one."""

    @property
    def finished(self) -> Bool[Tensor, "batch"]: ...

    @property
    def state(self) -> State: ...


S = TypeVar("S", bound=Decoding)


def iterate(step: Callable[[S], S], state: S) -> Iterator[S]:
    """Yield the state after each step. If a row fails, the others go on to their ends, and then it raises.

    >>> state = fd.init(counter, [[0]], max_new_tokens=2)
    >>> [fd.completions(each) for each in fd.iterate(partial(fd.greedy_step, counter), state)]
    [[[1]], [[1, 2]]]
    """
    while not _finished(state):
        state = step(state)
        yield state
    raise_if_failed(state.state)


def run(step: Callable[[S], S], state: S) -> S:
    """The last state of `iterate`."""
    for state in iterate(step, state):  # noqa: B020, B007 (rebinding lets go of the first state's cache)
        pass
    return state


def _finished(state: object) -> bool:
    finished = getattr(state, "finished", None)
    if finished is None:
        raise DecodeError(f"A loop needs a state with `.finished`, and a `step` that returns one; got {state!r:.80}.")
    if not is_readable(finished):
        raise DecodeError(
            "A loop asks whether the rows have finished, which `vmap` and `torch.compile` hide. "
            "Take a fixed number of steps there."
        )
    return all(finished.tolist()) if finished.ndim == 1 else bool(finished.all())
