"""The text of completions: whole, or as it is generated."""

from collections.abc import Callable, Iterator

from fdecode.core.public import DecodeError, State, completions
from fdecode.extend import check_state, last_insertion_end, require_values
from fdecode.loops.decoding import S
from fdecode.loops.run import iterate
from fdecode.processors.stops import strings_of
from fdecode.steps.candidates import completions_agree
from fdecode.text.completion import CompletionText, Reader
from fdecode.text.tokenizer import Tokenizer


def texts(state: State, tokenizer: Tokenizer, *, skip_special_tokens: bool = True) -> list[str]:
    """Each completion as text: what it adds to its prompt's text, up to a stop string that ended it.

    It is what the pieces of `stream` join to, so a live row gives only its settled text. Raises if a row has failed.

    >>> from types import SimpleNamespace
    >>> letters = SimpleNamespace(decode=lambda ids, **_: "".join("abcdefghij"[token] for token in ids))
    >>> state = fd.init(counter, [[0], [5]], max_new_tokens=4, stop=fd.stop_strings("de", letters))
    >>> fd.texts(fd.run(partial(fd.greedy_step, counter), state), letters)
    ['bc', 'ghij']
    """
    rows = _rows(state, tokenizer, skip_special_tokens)
    completions(state)  # raises if a row has failed
    return _pieces(rows, state, [0] * len(rows))


def stream(
    step: Callable[[S], S], state: S, tokenizer: Tokenizer, *, skip_special_tokens: bool = True
) -> Iterator[tuple[S, list[str]]]:
    """Yield the state after each step, with each row's new text. A row's pieces join to what `texts` gives.

    A character is held back until it is whole, and a possible start of a stop string until it is settled. Nothing
    runs between two pieces, so leaving the loop stops the work.

    >>> from types import SimpleNamespace
    >>> letters = SimpleNamespace(decode=lambda ids, **_: "".join("abcdefghij"[token] for token in ids))
    >>> state = fd.init(counter, [[0], [3]], max_new_tokens=2)
    >>> [pieces for _, pieces in fd.stream(partial(fd.greedy_step, counter), state, letters)]
    [['b', 'e'], ['c', 'f']]
    """
    text = NewText(state.state, tokenizer, skip_special_tokens=skip_special_tokens)
    for state in iterate(step, state):  # noqa: B020 (rebinding lets go of the first state's cache)
        yield state, text.since_last(state.state)


class NewText:
    """Reads the states of one loop, in their order."""

    def __init__(self, state: State, tokenizer: Tokenizer, *, skip_special_tokens: bool) -> None:
        self.rows = _rows(state, tokenizer, skip_special_tokens)
        self.read, self.last = [0] * len(self.rows), state

    def since_last(self, state: State) -> list[str]:
        _check_only_grew(self.last, state)
        pieces = _pieces(self.rows, state, self.read)
        self.read, self.last = state.new_length.tolist(), state
        return pieces


def _pieces(rows: list[CompletionText], state: State, read: list[int]) -> list[str]:
    """The text of each row's tokens after the first `read`."""
    lengths, finished, inserted = (
        each.tolist() for each in (state.new_length, state.finished, last_insertion_end(state))
    )
    return [
        row.feed(state.new_ids[at, read[at] : lengths[at]].tolist(), last=finished[at], settled=inserted[at] - read[at])
        for at, row in enumerate(rows)
    ]


def _rows(state: State, tokenizer: Tokenizer, skip_special_tokens: bool) -> list[CompletionText]:
    check_state(state)
    require_values(state.new_ids, "Text")
    return Reader(tokenizer).rows(state, strings_of(state.stop), skip_special_tokens=skip_special_tokens)


def _check_only_grew(before: State, now: State) -> None:
    grew = now.batch_size == before.batch_size and (now.new_length >= before.new_length).all()
    if grew and completions_agree(before, now):
        return
    raise DecodeError("`step` changed tokens or rows that were already streamed. Use `fd.iterate` for it.", state=now)
