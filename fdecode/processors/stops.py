"""Stops: functions that say which rows should end with the token that they have just been given."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch
from jaxtyping import Bool
from torch import Tensor

from fdecode.core.convert import TensorLike
from fdecode.core.edit import ask_stop
from fdecode.core.errors import DecodeError
from fdecode.core.state import State
from fdecode.core.text import check_tokenizer, decode_ending
from fdecode.core.tracing import require_values
from fdecode.processors.matching import Sequences, sequences


@runtime_checkable
class Stop(Protocol):
    """Any function from a state to a bool for each row. Give it to `init`, which asks it after every token."""

    def __call__(self, state: State, /) -> Bool[Tensor, "batch"]: ...


@dataclass(frozen=True, eq=False)
class StopStrings:
    strings: tuple[str, ...]
    tokenizer: Any

    def __call__(self, state: State) -> Bool[Tensor, "batch"]:
        require_values(state.new_ids, "`stop_strings`")
        # A token has at least a byte, so a new match lies within this many; the one more decides a leading space.
        reach = max(len(string.encode()) for string in self.strings) + 1
        met = []
        for row, length in zip(state.new_ids, state.new_length.tolist(), strict=True):
            text = decode_ending(self.tokenizer, row[max(0, length - reach - 3) : length].tolist(), reach)
            met.append(any(string in text for string in self.strings))
        return torch.tensor(met, dtype=torch.bool, device=state.new_ids.device)


def stop_strings(strings: str | Iterable[str], tokenizer: Any) -> Stop:
    """End a row once the text of its completion holds one of `strings`, however that is split into tokens.

    The row keeps the token that completed the string. `stream` leaves the string, and what follows it, out.
    """
    strings = tuple(strings) if isinstance(strings, Iterable) and not isinstance(strings, str) else (strings,)
    if not strings or not all(isinstance(string, str) and string and _is_text(string) for string in strings):
        raise DecodeError(f"`stop_strings` needs one or more strings of text, none of them empty; got {strings!r:.60}.")
    check_tokenizer(tokenizer)
    return StopStrings(strings, tokenizer)


def _is_text(string: str) -> bool:
    return not any("\ud800" <= character <= "\udfff" for character in string)


@dataclass(frozen=True)
class StopSequences:
    sequences: Sequences

    def __call__(self, state: State) -> Bool[Tensor, "batch"]:
        return self.sequences.completed(state).any(-1)


def stop_sequences(ids: TensorLike) -> Stop:
    """End a row once its completion ends with one of these sequences of ids.

    >>> state = fd.init(counter, [[0]], max_new_tokens=9, stop=fd.stop_sequences([[2, 3]]))
    >>> fd.completions(fd.run(partial(fd.greedy_step, counter), state))
    [[1, 2, 3]]
    """
    return StopSequences(sequences("stop_sequences", ids))


@dataclass(frozen=True)
class AnyOf:
    stops: tuple[Stop, ...]

    def __call__(self, state: State) -> Bool[Tensor, "batch"]:
        met = torch.zeros_like(state.finished)
        for stop in self.stops:
            met = met | ask_stop(stop, state)
        return met


def any_of(*stops: Stop | None) -> Stop:
    """One stop that is met when any of the given ones is. None is skipped."""
    for stop in stops:
        if stop is not None and not callable(stop):
            raise DecodeError(f"`any_of` takes stops as separate arguments, got a {type(stop).__name__}.")
    return AnyOf(tuple(stop for stop in stops if stop is not None))


def strings_of(stop: object) -> tuple[str, ...]:
    """The stop strings within a stop."""
    if isinstance(stop, AnyOf):
        return tuple(string for each in stop.stops for string in strings_of(each))
    return stop.strings if isinstance(stop, StopStrings) else ()
