"""The text of a list of tokens."""

import re
from collections.abc import Sequence
from itertools import groupby, islice
from typing import cast

from fdecode.text.tokenizer import FastTokenizer, Tokenizer, check_tokenizer

INVALID = "\ufffd"  # what stands for bytes that are not a character, or not yet
CONTEXT = 4  # tokens that can bear on the next one's text: a character has at most four bytes
_BYTE = re.compile("<0x([0-9A-F]{2})>")  # SentencePiece's name for a token of one byte


class Decoder:
    """A tokenizer's `decode`, made so that a later token never rewrites a whole character before it."""

    def __init__(self, tokenizer: Tokenizer, *, skip_special_tokens: bool) -> None:
        check_tokenizer(tokenizer)
        self.tokenizer, self.options = tokenizer, {"skip_special_tokens": skip_special_tokens}
        if getattr(tokenizer, "clean_up_tokenization_spaces", False):  # it would turn "a ." into "a."
            self.options["clean_up_tokenization_spaces"] = False
        self.audible: dict[int, bool] = {}

    def __call__(self, tokens: list[int]) -> str:
        text = self.tokenizer.decode(tokens, **self.options)
        if INVALID not in text or (mended := self._with_valid_bytes(tokens)) is None:
            return text
        return self.tokenizer.decode(mended, **self.options)

    def has_text(self, token: int) -> bool:
        """False for a special token that is skipped, and for an id that the tokenizer lacks."""
        if token not in self.audible:  # twice, since a space is dropped at the start of a text
            self.audible[token] = bool(self.tokenizer.decode([token, token], **self.options))
        return self.audible[token]

    def tail(self, tokens: Sequence[int]) -> tuple[list[int], str]:
        """The last few tokens, after which any others have the text that they have after all, and their own text."""
        kept = (
            token for age, token in enumerate(reversed(tokens)) if self.has_text(token) or self._may_join(token, age)
        )
        recent = [*islice(kept, 3 * CONTEXT)][::-1]
        start = max(0, len(recent) - CONTEXT - sum(not self.has_text(token) for token in recent))
        while (text := self(recent[start:])).startswith(INVALID) and start:  # go back to the start of a character
            start -= 1
        return recent[start:], text

    def _may_join(self, token: int, age: int) -> bool:
        """Some tokenizers give no text at all for the first bytes of a character."""
        return age < CONTEXT - 1 and not self.tokenizer.decode([token], skip_special_tokens=False)

    def _with_valid_bytes(self, tokens: list[int]) -> list[int] | None:
        """The tokens with each bad byte replaced, if they have byte tokens. SentencePiece would spoil the whole run."""
        if not hasattr(tokenizer := cast(FastTokenizer, self.tokenizer), "convert_ids_to_tokens"):
            return None
        tokens, mended = list(filter(self.has_text, tokens)), []
        matches = [_BYTE.fullmatch(name or "") for name in tokenizer.convert_ids_to_tokens(tokens)]
        for are_bytes, run in groupby(zip(tokens, matches, strict=True), lambda pair: pair[1] is not None):
            if are_bytes:
                valid = bytes(int(match[1], 16) for _, match in run if match).decode(errors="replace").encode()
                mended += tokenizer.convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in valid])
            else:
                mended += (token for token, _ in run)
        return mended if any(matches) else None
