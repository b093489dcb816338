"""Stops: functions that say which rows should end with the token that they have just been given."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from jaxtyping import Bool
from torch import Tensor

from fdecode.core.public import DecodeError, State, Stop, rowwise
from fdecode.extend import TensorLike, check_result, completion_from, last_insertion_end, require_values, to_device
from fdecode.processors.matching import Sequences, sequences
from fdecode.text.completion import Reader
from fdecode.text.tokenizer import Tokenizer, is_text


@rowwise
@dataclass(frozen=True)
class StopStrings:
    strings: tuple[str, ...]
    reader: Reader

    def __call__(self, state: State) -> Bool[Tensor, "batch"]:
        require_values(state.new_ids, "`stop_strings`")
        met = self.reader.meets(completion_from(state, last_insertion_end(state)), self.strings)
        return to_device(torch.tensor(met, dtype=torch.bool), state.device)


def stop_strings(strings: str | Iterable[str], tokenizer: Tokenizer) -> Stop:
    """End a row at the token that completes one of `strings` in its completion's text, special tokens spelled out.

    The row keeps that token. `texts` and `stream` leave the string, and what follows it, out. It sees only the tokens
    after the last `insert`.

    >>> from types import SimpleNamespace
    >>> letters = SimpleNamespace(decode=lambda ids, **_: "".join("abcdefghij"[token] for token in ids))
    >>> state = fd.init(counter, [[0]], max_new_tokens=9, stop=fd.stop_strings("cd", letters))
    >>> letters.decode(fd.completions(fd.run(partial(fd.greedy_step, counter), state))[0])
    'bcd'
    """
    strings = tuple(strings) if isinstance(strings, Iterable) and not isinstance(strings, str) else (strings,)
    if not strings or not all(isinstance(string, str) and string and is_text(string) for string in strings):
        raise DecodeError(f"`stop_strings` needs one or more strings of text, none of them empty; got {strings!r:.60}.")
    return StopStrings(strings, Reader(tokenizer))


@rowwise
@dataclass(frozen=True)
class StopSequences:
    ids: tuple[tuple[int, ...], ...]  # by which two stops are equal
    sequences: Sequences = field(compare=False)

    def __call__(self, state: State) -> Bool[Tensor, "batch"]:
        return self.sequences.completed(state).any(-1)


def stop_sequences(ids: TensorLike) -> Stop:
    """End a row once its completion ends with one of these sequences of ids, all after the last `insert`.

    >>> state = fd.init(counter, [[0]], max_new_tokens=9, stop=fd.stop_sequences([[2, 3]]))
    >>> fd.completions(fd.run(partial(fd.greedy_step, counter), state))
    [[1, 2, 3]]
    """
    given = sequences("stop_sequences", ids)
    return StopSequences(tuple(map(tuple, given.tokens.ids.tolist())), given)


@dataclass(frozen=True)
class AnyOf:
    stops: tuple[Stop, ...]

    @property
    def rowwise_if(self) -> tuple[object, ...]:
        return self.stops

    def __call__(self, state: State) -> Bool[Tensor, "batch"]:
        met = torch.zeros_like(state.finished)
        for stop in self.stops:
            met = met | check_result("`stop`", stop(state), met.shape, "bool").to(state.device)
        return met


def any_of(*stops: Stop | None) -> Stop:
    """One stop that is met when any of the given ones is. None is skipped.

    >>> stop = fd.any_of(fd.stop_sequences([[7]]), lambda state: state.new_length == 2)
    >>> state = fd.init(counter, [[0], [6]], max_new_tokens=9, stop=stop)
    >>> fd.completions(fd.run(partial(fd.greedy_step, counter), state))
    [[1, 2], [7]]
    """
    for stop in stops:
        if stop is not None and not callable(stop):
            raise DecodeError(f"`any_of` takes stops as separate arguments, got a {type(stop).__name__}.")
    return AnyOf(tuple(stop for stop in stops if stop is not None))


def strings_of(stop: object) -> tuple[str, ...]:
    """The stop strings within a stop."""
    if isinstance(stop, AnyOf):
        return tuple(string for each in stop.stops for string in strings_of(each))
    return stop.strings if isinstance(stop, StopStrings) else ()
