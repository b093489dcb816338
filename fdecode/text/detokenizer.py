"""Turn tokens into text a few at a time, at a cost that does not grow with the text."""

from collections.abc import Sequence

from fdecode.text.decoder import CONTEXT, INVALID, Decoder


class Detokenizer:
    """The text that tokens add to that of the `earlier` ones. However they are fed, the pieces join to the same.

    tokenizers' `DecodeStream` cannot do this job: it has no way to end, and it keeps every token of a run of bad bytes.
    """

    def __init__(self, decoder: Decoder, earlier: Sequence[int]) -> None:
        self.decoder = decoder
        self._go_on_from(earlier, held=0)

    def feed(self, tokens: Sequence[int], *, last: bool = False) -> str:
        """The text that is settled by these tokens. Until the `last`, bad bytes at its end may become a character."""
        text = self.decoder([*self.tokens, *tokens])
        if len(tokens) > 1 and INVALID in text:  # a user's own tokenizer may spoil the characters around a bad byte
            return "".join(self.feed([token]) for token in tokens) + self.feed([], last=last)
        self.tokens += tokens
        end = len(text if last else text.rstrip(INVALID))
        piece = text[self.read : end]
        if piece:
            rest = piece.lstrip(INVALID)
            piece, self.read, self.owed = INVALID * (len(piece) - len(rest) + self.owed) + rest, end, 0
        if len(self.tokens) > (3 if end == len(text) else 4) * CONTEXT:
            self._go_on_from(self.tokens, held=len(text) - self.read + self.owed)
        return piece

    def _go_on_from(self, tokens: Sequence[int], held: int) -> None:
        """Keep the last few tokens. `held` is how many marks of bad bytes at their end are still to be given out."""
        self.tokens, text = self.decoder.tail(tokens)
        self.read = len(text.rstrip(INVALID))
        self.owed = held - (len(text) - self.read)
