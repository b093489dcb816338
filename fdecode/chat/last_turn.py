"""Find a row's last assistant turn among its tokens, and spell it."""

from collections.abc import Collection, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from jaxtyping import Int

from fdecode.chat.template import Template
from fdecode.core.public import State
from fdecode.text.decoder import CONTEXT, Decoder
from fdecode.text.detokenizer import Detokenizer

BREAK = "\ufdd2"  # parts text that must not be read as one marker or word. Unicode keeps it for such inner uses
_FIRST_SEARCH, _REMEMBERED = 32, 256


@runtime_checkable
class Pattern(Protocol):
    """transformers compiles its patterns with the `regex` package."""

    def finditer(self, text: str, /) -> Iterator[Any]: ...


class Turn(NamedTuple):
    given: str  # its text that the model did not write, such as a `<think>` that the template opens
    start: int  # of the rest, among the row's new tokens
    earlier: list[int]  # the last few tokens before that
    tokens: list[int]


class LastTurns:
    """`anchor` precedes a turn. Special tokens that are not `kept` are `silent`: they have no text."""

    def __init__(self, template: Template, anchor: Pattern, kept: Collection[str]) -> None:
        self.controls, self.anchor, self.silent = template.controls, anchor, template.controls.special - {*kept}
        self.decoder = Decoder(template.tokenizer, skip_special_tokens=False)
        self.openings: dict[tuple[int, ...], list[str]] = {}

    def of(self, state: State) -> Iterator[Turn]:
        """Only the prompt and insertions can open a turn. Where none does, it is all since the last of those."""
        ids, inserted, width = state.ids.cpu().numpy(), state.inserted_mask.cpu().numpy(), state.prompt.ids.shape[1]
        for row, (given, new) in enumerate(zip(state.prompt.length.tolist(), state.new_length.tolist(), strict=True)):
            tokens = ids[row, width - given : width + new]
            edges = np.flatnonzero(np.diff(np.concatenate([[0], np.ones(given), inserted[row, :new], [0]])))
            runs = edges.reshape(-1, 2)[::-1].tolist()
            openings = ((text, end) for start, end in runs for text in self._opening(tokens[start:end]))
            text, end = next(openings, ("", runs[0][1]))
            yield Turn(text, end - given, tokens[max(0, end - CONTEXT) : end].tolist(), tokens[end:].tolist())

    def _opening(self, tokens: Int[np.ndarray, "n"]) -> list[str]:
        """The text after the last anchor in these tokens, if there is one. They are read from the end."""
        span = _FIRST_SEARCH
        while True:
            if (found := self.openings.get(last := tuple(tokens[-span:].tolist()))) is None:
                text = self._spelled(last, (), True, silent=())
                found = [text[anchor.end() :].lstrip() for anchor in [*self.anchor.finditer(text)][-1:]]
                self.openings = (self.openings if len(self.openings) < _REMEMBERED else {}) | {last: found}
            if found or span >= len(tokens):
                return found
            span *= 8

    def spell(self, tokens: Sequence[int], earlier: Sequence[int], *, last: bool = True) -> str:
        """Their text, in which a control token's name stands only for that token. Bad bytes wait until the `last`."""
        return self._spelled(tokens, earlier, last, self.silent)

    def _spelled(self, tokens: Sequence[int], earlier: Sequence[int], last: bool, silent: Collection[str]) -> str:
        names, detokenizer, pieces, text = self.controls.names, Detokenizer(self.decoder, earlier), [], ""
        for is_control, run in groupby(tokens, names.__contains__):
            if not is_control:
                text += detokenizer.feed(list(run))
                continue
            for token in list(run):
                text += detokenizer.feed([token]).removesuffix(name := names[token])
                if name in silent:
                    text += BREAK if text[-1:].isalnum() else ""
                else:
                    pieces += (self._as_text(text), name)
                    text = ""
        return "".join(pieces) + self._as_text(text + detokenizer.feed([], last=last))

    def _as_text(self, text: str) -> str:
        return self.controls.pattern.sub(lambda found: BREAK.join(found[0]), text)
