"""Feed one of transformers' streamers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol, runtime_checkable

from jaxtyping import Int
from torch import Tensor

from fdecode.core.base.errors import DecodeError, describe
from fdecode.loops.decoding import S
from fdecode.loops.run import iterate


@runtime_checkable
class Streamer(Protocol):
    def put(self, value: Int[Tensor, "..."], /) -> object: ...
    def end(self) -> object: ...


class AfterPrompts:
    """Passes the new tokens to a streamer that has been given the prompts, and that its owner will end."""

    def __init__(self, streamer: Streamer) -> None:
        self.streamer, self.has_begun = streamer, False

    def put(self, value: Int[Tensor, "..."], /) -> None:
        if self.has_begun:
            self.streamer.put(value)
        self.has_begun = True

    def end(self) -> None:
        pass


@contextmanager
def ending(streamer: object) -> Iterator[None]:
    """End the stream even after an error, or a reader in another thread would wait for ever."""
    if streamer is not None and not isinstance(streamer, Streamer):
        raise DecodeError(f"`streamer` must have the methods `put` and `end`, got {describe(streamer)}.")
    try:
        yield
    finally:
        if streamer is not None:
            streamer.end()


def run_with_streamer(step: Callable[[S], S], state: S, streamer: Streamer, prompts: Int[Tensor, "prompts width"]) -> S:
    """As `run`. The streamer gets the prompts, then one column at a time, as soon as every live row has filled it."""
    sent = 0
    streamer.put(prompts.repeat_interleave(state.state.batch_size // len(prompts), dim=0).cpu())
    for state in iterate(step, state):  # noqa: B020 (rebinding lets go of the first state's cache)
        now = state.state
        ready = int(now.new_length.masked_fill(now.finished, now.new_length.max()).min())
        for column in now.new_ids[:, sent:ready].cpu().unbind(1):
            streamer.put(column)
        sent = ready
    return state
