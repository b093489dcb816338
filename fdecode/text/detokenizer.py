"""Turn tokens into text a few at a time, at a cost that does not grow with the text."""

from collections.abc import Sequence

from fdecode.text.tokenizer import Tokenizer

_INCOMPLETE = "\ufffd"  # what a tokenizer writes for the first bytes of a character
_LONGEST_WAIT = 24  # tokens that end inside a character
# A tokenizer that "cleans up spaces" rewrites these once it sees the text after them.
_CLEANED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


class Detokenizer:
    """One row's text. The pieces that `feed` returns join to the tokenizer's text for all the tokens.

    A token's text depends on its neighbours, so new tokens are decoded after the last few settled ones.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.unstable = _CLEANED if getattr(tokenizer, "clean_up_tokenization_spaces", False) else ()
        self.context: list[int] = []
        self.waiting: list[int] = []
        self.emitted = 0  # characters of the text of context + waiting

    def feed(self, tokens: Sequence[int], *, last: bool) -> str:
        self.waiting += tokens
        text = self._decode(self.context + self.waiting)
        whole = len(text.rstrip(_INCOMPLETE))
        if overdue := len(self.waiting) > _LONGEST_WAIT:  # a character has four bytes, so the earlier ones are invalid
            whole = max(whole, len(text) - 3)
        end = len(text) if last else whole - partial_match_length(text, self.unstable)
        piece = text[self.emitted : end]
        self.emitted += len(piece)
        if end == len(text):
            self._settle()
        elif overdue:
            self._forget_all_but(text[self.emitted :])
        return piece

    def _forget_all_but(self, held: str) -> None:
        """Go on from the last few tokens. Their text may start differently, but ends the same."""
        recent = self.waiting[-_LONGEST_WAIT // 2 :]
        if (text := self._decode(recent)).endswith(held) and len(text) > len(held):
            self.context, self.waiting, self.emitted = [], recent, len(text) - len(held)

    def _settle(self) -> None:
        if text := self._decode(self.waiting):
            self.context, self.emitted = self.waiting, len(text)
        elif not self.emitted:  # tokens with no text yet may still decide whether the first word starts with a space
            self.context = (self.context + self.waiting)[-4:]
        else:
            self.emitted = len(self._decode(self.context))
        self.waiting = []

    def _decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True)


def partial_match_length(text: str, strings: Sequence[str]) -> int:
    """The length of the longest end of `text` that could grow into one of `strings`."""
    longest = 0
    for string in strings:
        start = text.find(string[0], max(0, len(text) - len(string) + 1))
        while start >= 0 and not string.startswith(text[start:]):
            start = text.find(string[0], start + 1)
        longest = max(longest, len(text) - start if start >= 0 else 0)
    return longest


def decode_suffix(tokenizer: Tokenizer, tokens: list[int], at_least: int) -> str:
    """The text, special tokens included, of the last `at_least` tokens or more, starting at a whole character.

    Some tokenizers give up on a whole run of byte tokens if it starts inside a character.
    """
    text = ""
    for start in range(max(len(tokens) - at_least, 0) + 1):
        text = tokenizer.decode(tokens[start:], skip_special_tokens=False)
        if not text.startswith(_INCOMPLETE):
            break
    return text
