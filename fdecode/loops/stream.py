"""Text as it is generated."""

from collections.abc import Callable, Iterator

from fdecode.core.public import DecodeError, State
from fdecode.loops.run import S, iterate
from fdecode.processors.stops import strings_of
from fdecode.steps.candidates import completions_agree
from fdecode.text.detokenizer import Detokenizer, partial_match_length
from fdecode.text.tokenizer import Tokenizer, check_tokenizer


def stream(step: Callable[[S], S], state: S, tokenizer: Tokenizer) -> Iterator[tuple[S, list[str]]]:
    """Yield the state after each step, with each row's new text. A row's pieces join to the text of its completion.

    Special tokens are left out, and so is the text from one of the state's stop strings on. A character is held back
    until it is whole, and a possible start of a stop string until it is settled. Nothing runs between two pieces, so
    leaving the loop stops the work.

    >>> from types import SimpleNamespace
    >>> letters = SimpleNamespace(decode=lambda ids, **_: "".join("abcdefghij"[token] for token in ids))
    >>> state = fd.init(counter, [[0], [3]], max_new_tokens=2)
    >>> [pieces for _, pieces in fd.stream(partial(fd.greedy_step, counter), state, letters)]
    [['b', 'e'], ['c', 'f']]
    """
    check_tokenizer(tokenizer)
    rows = [_Row(tokenizer, strings_of(state.state.stop)) for _ in range(state.state.batch_size)]
    read, before = [0] * len(rows), state.state
    for state in iterate(step, state):  # noqa: B020 (rebinding lets go of the first state's cache)
        now = state.state
        _check_only_grew(before, now)
        lengths, finished = now.new_length.tolist(), now.finished.tolist()
        pieces = [
            row.feed(now.new_ids[index, read[index] : lengths[index]].tolist(), last=finished[index])
            for index, row in enumerate(rows)
        ]
        read, before = lengths, now
        yield state, pieces


def before_stops(text: str, stops: tuple[str, ...]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]


class _Row:
    def __init__(self, tokenizer: Tokenizer, stops: tuple[str, ...]) -> None:
        self.text, self.stops, self.held, self.over = Detokenizer(tokenizer), stops, "", False

    def feed(self, tokens: list[int], *, last: bool) -> str:
        if not tokens and (self.over or not last):
            return ""
        text, self.over = self.held + self.text.feed(tokens, last=last), last
        if last:
            self.held = ""
            return before_stops(text, self.stops)
        end = len(text) - partial_match_length(text, self.stops)
        self.held = text[end:]
        return text[:end]


def _check_only_grew(before: State, now: State) -> None:
    grew = now.batch_size == before.batch_size and (now.new_length >= before.new_length).all()
    if grew and completions_agree(before, now):
        return
    raise DecodeError("`step` changed tokens or rows that were already streamed. Use `fd.iterate` for it.", state=now)
