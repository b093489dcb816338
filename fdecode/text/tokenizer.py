"""What fdecode asks of a tokenizer. transformers' fast tokenizers have all of it."""

import re
from typing import Any, Protocol, runtime_checkable

from fdecode.core.public import DecodeError


@runtime_checkable
class Tokenizer(Protocol):
    """Enough to stream text and to stop at a string."""

    def decode(self, ids: list[int], /, *, skip_special_tokens: bool) -> Any: ...


@runtime_checkable
class TwoWayTokenizer(Tokenizer, Protocol):
    """Enough to pass a draft from one vocabulary to another."""

    def encode(self, text: str, /, *, add_special_tokens: bool = ..., verbose: bool = ...) -> list[int]: ...
    def get_vocab(self) -> dict[str, int]: ...


@runtime_checkable
class FastTokenizer(TwoWayTokenizer, Protocol):
    """One of transformers' own, whose other attributes grammars and the command line read."""

    def __call__(self, text: str, /, **options: object) -> Any: ...
    def __len__(self) -> int: ...
    def __getattr__(self, name: str, /) -> Any: ...


def check_tokenizer(tokenizer: object) -> None:
    if not callable(getattr(tokenizer, "decode", None)):
        raise DecodeError(f"`tokenizer` needs `decode(ids, skip_special_tokens=...)`, got {type(tokenizer).__name__}.")


def is_text(string: str) -> bool:
    """False if it holds half a character, as Python's stand-ins for bad bytes are. No tokenizer takes those."""
    return re.search("[\ud800-\udfff]", string) is None


LEAD = "0"
"""Text that goes before another and is then cut off, since many tokenizers add a space at the start of a text."""


def tokens_in_mid_text(tokenizer: TwoWayTokenizer, text: str, before: str = LEAD) -> list[int]:
    lead, both = (tokenizer.encode(each, add_special_tokens=False) for each in (before, before + text))
    return both[len(lead) :] if both[: len(lead)] == lead else tokenizer.encode(text, add_special_tokens=False)
