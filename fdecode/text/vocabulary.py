"""A tokenizer's tokens as llguidance reads them: each one as the text that it adds to a completion."""

import json
import weakref
from functools import cached_property
from types import ModuleType
from typing import Any, Protocol, runtime_checkable

from jaxtyping import Bool
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fdecode.core.public import DecodeError
from fdecode.text.decoder import Decoder
from fdecode.text.detokenizer import Detokenizer
from fdecode.text.tokenizer import FastTokenizer

_vocabularies = WeakIdKeyDictionary()  # preparing one takes about a second


@runtime_checkable
class Matcher(Protocol):
    """llguidance's parser. It is imported only when a grammar is built."""

    def deep_copy(self) -> "Matcher": ...
    def consume_tokens(self, tokens: list[int], /) -> bool: ...
    def validate_tokens(self, tokens: list[int], /) -> int: ...
    def compute_logit_bias(self) -> bytes: ...
    def compute_ff_bytes(self) -> bytes: ...
    def compute_ff_tokens(self) -> list[int]: ...
    def is_accepting(self) -> bool: ...
    def is_error(self) -> bool: ...
    def get_error(self) -> str: ...


def llguidance() -> ModuleType:
    try:
        import llguidance
    except ImportError:
        raise DecodeError("Structured output needs llguidance. Install fdecode with its `grammar` extra.") from None
    return llguidance


class Vocabulary:
    """llguidance takes every added token like `<t>` for a special one, which a Lark grammar names but cannot spell.

    So each of those that is ordinary has two ids here: its own for its text, and an alias after the last for its name.
    """

    def __init__(self, tokenizer: FastTokenizer) -> None:
        self.size, self.backend = len(tokenizer), tokenizer.backend_tokenizer
        try:
            self.own = llguidance().LLTokenizer(_description(tokenizer), eos_token=tokenizer.eos_token_id)
        except ValueError as error:
            raise DecodeError(f"llguidance cannot read this `tokenizer`'s tokens: {error!s:.200}") from None
        ids, added = range(self.own.vocab_size), self.backend.get_added_tokens_decoder()
        named = set(filter(self.own.is_special_token, ids))
        decoder = Decoder(tokenizer, skip_special_tokens=True)
        spelled = [token for token in added if token != self.own.eos_token and decoder.has_text(token)]
        ordinary = [token for token in spelled if token in named]
        self.aliases = {token: len(ids) + index for index, token in enumerate(ordinary)}
        self.by_alias = {alias: token for token, alias in self.aliases.items()}
        self.unknown = tokenizer.unk_token_id
        self.special = named - self.aliases.keys()
        # What follows is how llguidance asks for a tokenizer.
        self.tokens = [self._bytes(token) for token in (*ids, *ordinary)]
        for token in spelled:  # it may have been normalized, and so bring a space
            self.tokens[token] = Detokenizer(decoder, [token]).feed([token], last=True).encode() or self.tokens[token]
        self.special_token_ids = [*self.special, *self.aliases.values()]
        self.eos_token_id, self.bos_token_id = self.own.eos_token, None
        self.parsed: Any = None  # llguidance tries a call while it is built
        # A cycle through llguidance's object would never be collected.
        self.parsed = llguidance().LLTokenizer(llguidance().TokenizerWrapper(weakref.proxy(self)))

    def __call__(self, text: bytes) -> list[int]:
        """Tokens for `text`: the tokenizer's own, unless those have another text, as when one of them is special."""
        tokens = self.own.tokenize_bytes(text)
        if self._spell(tokens, text) or self.parsed is None:
            return tokens
        greedy = self.parsed.greedy_tokenize(text.decode(errors="ignore"))
        return greedy if self._spell(greedy, text) else tokens  # it skips what no token spells

    def _spell(self, tokens: list[int], text: bytes) -> bool:
        return self.special.isdisjoint(tokens) and b"".join(self.tokens[token] for token in tokens) == text

    def _bytes(self, token: int) -> bytes:
        return self.own.decode_bytes([token]) if self.backend.id_to_token(token) else b""

    @cached_property
    def respelled_at_start(self) -> dict[int, list[int]]:
        """The tokens that lose their leading space at the start of a text, each with tokens that spell the rest."""
        decoder = Decoder(self.backend, skip_special_tokens=True)
        texts = ((token, decoder([token]).encode()) for token, text in enumerate(self.tokens) if text[:1] == b" ")
        return {
            token: self(text)
            for token, text in texts
            if self.tokens[token] != text and self.tokens[token].endswith(text)
        }

    def without_aliases(self, allowed: Bool[Tensor, "ids"]) -> Bool[Tensor, "tokens"]:
        count = self.own.vocab_size
        if self.aliases:
            allowed[list(self.aliases)] |= allowed[count:]
        return allowed[:count]


def vocabulary_of(tokenizer: FastTokenizer) -> Vocabulary:
    if getattr(tokenizer, "backend_tokenizer", None) is None:
        raise DecodeError(f"`tokenizer` must be a fast transformers tokenizer, got a {type(tokenizer).__name__}.")
    known = _vocabularies.get(tokenizer)
    if known is None or known.size != len(tokenizer):  # tokens may have been added
        known = _vocabularies[tokenizer] = Vocabulary(tokenizer)
    return known


def _description(tokenizer: FastTokenizer) -> str:
    description = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
    decoder = description.get("decoder") or {}
    if decoder.get("type") == "Metaspace":  # llguidance needs this spelled out
        space = {"type": "Replace", "pattern": {"String": decoder["replacement"]}, "content": " "}
        description["decoder"] = {"type": "Sequence", "decoders": [space, {"type": "ByteFallback"}]}
        description["pre_tokenizer"] = decoder | {"prepend_scheme": "never"}
    return json.dumps(description)
