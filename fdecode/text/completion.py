"""The text of a completion: what it adds to its prompt's text, up to a stop string that its last token completed.

Stop strings are looked for with special tokens spelled out, whether or not the text that is shown has them.
"""

from collections import deque
from collections.abc import Sequence
from functools import cached_property

from fdecode.core.public import State, last_tokens
from fdecode.text.decoder import CONTEXT, Decoder
from fdecode.text.detokenizer import Detokenizer
from fdecode.text.tokenizer import Tokenizer


class Reader:
    """Reads the rows of states with one tokenizer."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.plain, self.spelled = (Decoder(tokenizer, skip_special_tokens=skip) for skip in (True, False))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Reader) and self.plain.tokenizer is other.plain.tokenizer

    def __hash__(self) -> int:
        return id(self.plain.tokenizer)

    def rows(self, state: State, stops: Sequence[str], *, skip_special_tokens: bool) -> list["CompletionText"]:
        """A text for each row, still to be fed its completion."""
        plain = prompt_tails(state, self.plain)
        decoder, tails = (
            (self.plain, plain) if skip_special_tokens else (self.spelled, prompt_tails(state, self.spelled))
        )
        return [
            CompletionText(Detokenizer(decoder, shown), Detokenizer(self.spelled, searched), stops)
            for shown, searched in zip(tails, plain, strict=True)
        ]

    def meets(self, state: State, stops: Sequence[str]) -> list[bool]:
        """Whether each row's last token completes one of the stop strings."""
        rows = _Rows(state, self.plain)
        return [self._meets(rows, row, length, stops) for row, length in enumerate(state.new_length.tolist())]

    def _meets(self, rows: "_Rows", row: int, length: int, stops: Sequence[str]) -> bool:
        """It reads the last few tokens, and further back only while their text could be the end of a stop string."""
        span = CONTEXT
        while length:
            start = max(0, length - span)
            earlier, tokens = rows.split(row, start, length)
            text = Detokenizer(self.spelled, earlier)
            before, added = text.feed(tokens[:-1]), text.feed(tokens[-1:])
            if _start_of_match(before, added, stops) is not None:
                return True
            if not start or not any(_could_end(stop, before, added) for stop in stops):
                break
            span *= 4
        return False


class _Rows:
    def __init__(self, state: State, decoder: Decoder) -> None:
        self.state, self.decoder = state, decoder

    @cached_property
    def prompts(self) -> list[list[int]]:
        return prompt_tails(self.state, self.decoder)

    def split(self, row: int, start: int, end: int) -> tuple[list[int], list[int]]:
        """Enough of the tokens before `start`, and the completion's from there."""
        first = max(0, start - 4 * CONTEXT)
        tokens = self.state.new_ids[row, first:end].tolist()
        return ([] if first else self.prompts[row]) + tokens[: start - first], tokens[start - first :]


def prompt_tails(state: State, decoder: Decoder) -> list[list[int]]:
    """The tokens of each prompt that bear on its completion's text. There are none if the prompt has no text."""
    lengths, longest, span = state.new_length.tolist(), max(state.length.tolist(), default=0), 4 * CONTEXT
    while True:
        width = max(lengths, default=0) + span
        rows = zip(last_tokens(state, width).tolist(), lengths, strict=True)
        tails = [decoder.tail([token for token in row[: width - new] if token >= 0])[0] for row, new in rows]
        if span >= longest or all(len(tail) >= CONTEXT for tail in tails):
            return tails
        span *= 16


class CompletionText:
    """One row's text, in pieces. What could be the start of a stop string is held back until that is settled."""

    def __init__(self, shown: Detokenizer, searched: Detokenizer, stops: Sequence[str]) -> None:
        self.shown, self.searched, self.stops = shown, searched, stops
        self.held = ""  # of the searched text
        self.pieces: deque[tuple[int, str]] = deque()  # for each held token: its length there, and its shown text
        self.is_over = False

    def feed(self, tokens: Sequence[int], *, last: bool, settled: int = 0) -> str:
        """The text that these tokens settle. No stop string can begin before the first `settled` of them have ended."""
        if not tokens and (self.is_over or not last):
            return ""
        self.is_over = last
        if not self.stops:
            return self.shown.feed(tokens, last=last)
        if settled <= 0:
            return self._search(tokens, last)
        self._hold(tokens[:settled])
        return self._release(len(self.held)) + self._search(tokens[settled:], last)

    def _hold(self, tokens: Sequence[int]) -> str:
        """Returns the searched text of the last token."""
        added = [self.searched.feed([token]) for token in tokens]
        self.pieces.extend((len(text), self.shown.feed([token])) for text, token in zip(added, tokens, strict=True))
        self.held += "".join(added)
        return added[-1] if added else ""

    def _search(self, tokens: Sequence[int], last: bool) -> str:
        added = self._hold(tokens)
        if not last:
            return self._release(len(self.held) - _partial_match_length(self.held, self.stops))
        if (cut := _start_of_match(self.held[: len(self.held) - len(added)], added, self.stops)) is None:
            return self._release(len(self.held)) + self.shown.feed([], last=True)
        return self._release(cut)  # the stop string stays held, since an insertion may reopen the row

    def _release(self, count: int) -> str:
        """The shown text of the first `count` held characters. A token's two texts differ only at their start."""
        self.held, released = self.held[count:], []
        while self.pieces and self.pieces[0][0] <= count:
            length, text = self.pieces.popleft()
            released.append(text)
            count -= length
        if self.pieces:
            length, text = self.pieces[0]
            cut = max(0, len(text) - (length - count))
            released.append(text[:cut])
            self.pieces[0] = length - count, text[cut:]
        return "".join(released)


def before_stop(text: str, without_last_token: str | None, stops: Sequence[str]) -> str:
    """A text up to the stop string that its last token completed, or in a live row, up to what could begin one."""
    if without_last_token is None:
        return text[: len(text) - _partial_match_length(text, stops)]
    return text[: _start_of_match(text[: len(without_last_token)], text[len(without_last_token) :], stops)]


def _start_of_match(before: str, added: str, stops: Sequence[str]) -> int | None:
    """Where the first of the stop strings that end within `added` starts."""
    text = before + added
    starts = (text.find(stop, max(0, len(before) - len(stop) + 1)) for stop in stops)
    return min((start for start in starts if start >= 0), default=None)


def _could_end(stop: str, before: str, added: str) -> bool:
    """Whether the text up to some character of `added` is the end of `stop`."""
    return any(letter == stop[-1] and stop.endswith(before + added[: end + 1]) for end, letter in enumerate(added))


def _partial_match_length(text: str, stops: Sequence[str]) -> int:
    """The length of the longest end of `text` that could grow into one of the stop strings."""
    longest = 0
    for stop in stops:
        start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
        while start >= 0 and not stop.startswith(text[start:]):
            start = text.find(stop[0], start + 1)
        longest = max(longest, len(text) - start if start >= 0 else 0)
    return longest
