"""Find a row's last assistant turn among its tokens, and spell it."""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from fdecode.chat.template import Template
from fdecode.core.public import State
from fdecode.text.decoder import CONTEXT, Decoder
from fdecode.text.detokenizer import Detokenizer

DEFUSED = "\ufdd2"  # breaks up a control token that ordinary tokens spell. Unicode keeps it for such inner uses
_FIRST_SEARCH, _REMEMBERED = 32, 256


class Turn(NamedTuple):
    given: str  # its text that the model did not write, such as a `<think>` that the template opens
    start: int  # of the rest, among the row's new tokens
    earlier: list[int]  # the last few tokens before that
    tokens: list[int]


class Turns:
    """`anchor` precedes a turn. Special tokens that are not `kept` have no text."""

    def __init__(self, template: Template, anchor: re.Pattern[str], kept: Collection[str]) -> None:
        self.template, self.anchor, self.silent = template, anchor, template.special - {*kept}
        self.decoder = Decoder(template.tokenizer, skip_special_tokens=False)
        self.openings: dict[tuple[int, ...], str | None] = {}

    def of(self, state: State) -> Iterator[Turn]:
        """Only the prompt and insertions can open a turn. Where none does, it is all since the last of those."""
        ids, inserted, width = state.ids.cpu().numpy(), state.inserted_mask.cpu().numpy(), state.prompt.ids.shape[1]
        for row, (given, new) in enumerate(zip(state.prompt.length.tolist(), state.new_length.tolist(), strict=True)):
            tokens = ids[row, width - given : width + new]
            edges = np.flatnonzero(np.diff(np.concatenate([[0], np.ones(given), inserted[row, :new], [0]])))
            runs = edges.reshape(-1, 2)[::-1].tolist()
            openings = ((self._opening(tokens[start:end]), end) for start, end in runs)
            text, end = next(((text, end) for text, end in openings if text is not None), ("", runs[0][1]))
            yield Turn(text, end - given, tokens[max(0, end - CONTEXT) : end].tolist(), tokens[end:].tolist())

    def _opening(self, tokens: np.ndarray) -> str | None:
        """The text after the last anchor in these tokens, which are read from the end."""
        span = _FIRST_SEARCH
        while True:
            if (text := self.openings.get(last := tuple(tokens[-span:].tolist()), DEFUSED)) == DEFUSED:
                spelled = self.spell(last, (), silent=())
                ends = [found.end() for found in self.anchor.finditer(spelled)]
                text = spelled[ends[-1] :].lstrip() if ends else None
                self.openings = (self.openings if len(self.openings) < _REMEMBERED else {}) | {last: text}
            if text is not None or span >= len(tokens):
                return text
            span *= 8

    def spell(
        self, tokens: Sequence[int], earlier: Sequence[int], *, last: bool = True, silent: Collection[str] | None = None
    ) -> str:
        """Their text, in which a control token's name stands only for that token. Bad bytes wait until the `last`."""
        controls, text, pieces = self.template.controls, Detokenizer(self.decoder, earlier), []
        silent = self.silent if silent is None else silent
        for is_control, run in groupby(tokens, controls.__contains__):
            if not is_control:
                pieces.append(text.feed(list(run)))
                continue
            for token in list(run):
                before = text.feed([token]).removesuffix(name := controls[token])
                pieces += [before] if name in silent else [before, (name,)]
        pieces.append(text.feed([], last=last))
        runs = groupby(pieces, lambda piece: isinstance(piece, str))
        return "".join(self._defused("".join(run)) if is_text else "".join(n for (n,) in run) for is_text, run in runs)

    def _defused(self, text: str) -> str:
        return self.template.control.sub(lambda found: DEFUSED.join(found[0]), text)
