"""What JSON needs beyond llguidance's grammar: a bound on digits, and a last check if keywords were left out."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from fdecode.core.public import DecodeError
from fdecode.text.vocabulary import Matcher, Vocabulary

_QUOTE, _BACKSLASH, _DIGITS = ord('"'), ord("\\"), b"0123456789"
_OUTSIDE, _IN_STRING, _ESCAPED = range(3)


class Scan(NamedTuple):
    """Where a JSON text has got to."""

    place: int = _OUTSIDE
    digits: int = 0  # in a row, at its end, outside a string
    most_digits: int = 0

    def after(self, text: bytes) -> Scan:
        place, digits, most = self
        for byte in text:
            if place == _OUTSIDE:
                place, digits = _IN_STRING if byte == _QUOTE else place, digits + 1 if byte in _DIGITS else 0
            elif place == _IN_STRING:
                place = {_QUOTE: _OUTSIDE, _BACKSLASH: _ESCAPED}.get(byte, place)
            else:
                place = _IN_STRING
            most = max(most, digits)
        return Scan(place, digits, most)


class _Numerals(NamedTuple):
    """The tokens that hold a digit."""

    ids: Int[Tensor, "tokens"]
    leading: Int[Tensor, "tokens"]  # how many digits each starts with
    most: Int[Tensor, "places tokens"]  # its most digits in a row outside a string, from each place
    closers: list[int]  # the tokens that can follow a number


_known_numerals: WeakKeyDictionary[Vocabulary, _Numerals] = WeakKeyDictionary()


def _numerals(vocabulary: Vocabulary) -> _Numerals:
    texts = enumerate(vocabulary.tokens[: vocabulary.own.vocab_size])
    found = {token: text for token, text in texts if re.search(b"[0-9]", text)}
    leading = [len(text) - len(text.lstrip(_DIGITS)) for text in found.values()]
    most = [[Scan(place).after(text).most_digits for text in found.values()] for place in range(3)]
    closers = [vocabulary.eos_token_id, *(token for text in (b",", b"]", b"}") for token in vocabulary(text))]
    integers = functools.partial(torch.tensor, dtype=torch.long)
    return _Numerals(integers(list(found)), integers(leading), integers(most), closers)


class JsonRules:
    def __init__(self, vocabulary: Vocabulary, max_digits: int | None, checked: Mapping[str, object] | None) -> None:
        """`checked` is the schema, if the grammar may allow more than it does."""
        if vocabulary not in _known_numerals:
            _known_numerals[vocabulary] = _numerals(vocabulary)
        self.numerals, self.max_digits = _known_numerals[vocabulary], max_digits
        self.validator = None
        if checked is not None:
            try:
                from jsonschema.validators import validator_for
                from referencing import Registry
            except ImportError:
                raise DecodeError("`lenient` needs jsonschema. Install fdecode with its `grammar` extra.") from None
            if not isinstance(checked.get("$schema", ""), str):
                raise DecodeError("The `$schema` of `schema` must be a string.")
            # With a registry of its own, it fetches nothing that a schema names.
            self.validator = validator_for(checked)(checked, registry=Registry())

    def within_digits(self, allowed: Bool[Tensor, "tokens"], scan: Scan, matcher: Matcher) -> Bool[Tensor, "tokens"]:
        """Less the tokens that make too many digits in a row. If the schema needs more, those that let it end."""
        if self.max_digits is None:
            return allowed
        ids, leading, most, closers = self.numerals
        over = most[scan.place].maximum((leading + scan.digits) * (leading > 0) * (scan.place == _OUTSIDE))
        fewer = allowed.index_fill(0, ids[over > self.max_digits], False)
        if fewer.any() or matcher.is_accepting():
            return fewer
        for token in ids[allowed[ids]].tolist():
            fewer[token] = any(matcher.validate_tokens([token, closer]) == 2 for closer in closers)
        return fewer if fewer.any() else allowed

    def fault(self, text: bytes) -> str | None:
        """How a whole JSON text breaks the schema, if it does."""
        if self.validator is None:
            return None
        try:
            errors = self.validator.iter_errors(json.loads(text))
            return next((f"`{each.validator}` fails at {each.json_path:.60}: {each.message}" for each in errors), None)
        except Exception as error:  # a schema is a program, and a faulty one may raise anything
            return f"jsonschema cannot check it: {error}"
