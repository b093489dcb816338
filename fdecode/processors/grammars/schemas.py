"""What JSON needs beyond llguidance's grammar: a bound on digits, and a last check of the whole text."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple, Protocol, runtime_checkable
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from fdecode.core.public import DecodeError
from fdecode.extend import check_count
from fdecode.text.vocabulary import Matcher, Vocabulary

_QUOTE, _BACKSLASH, _DIGITS = ord('"'), ord("\\"), b"0123456789"
_OUTSIDE, _IN_STRING, _ESCAPED = range(3)
_MOST_DIGITS = 400  # of a number that is turned into an integer
_PATIENCE = 1.0  # seconds for one pattern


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


@runtime_checkable
class Rules(Protocol):
    """What is asked of a text beyond its grammar."""

    def after(self, scan: Scan, text: bytes, /) -> Scan: ...
    def narrowed(self, allowed: Bool[Tensor, "tokens"], scan: Scan, matcher: Matcher, /) -> Bool[Tensor, "tokens"]: ...
    def fault(self, tokens: Sequence[int], matcher: Matcher, /) -> str | None: ...


class JsonRules:
    """For a text that is all JSON."""

    def __init__(self, vocabulary: Vocabulary, digits: Digits, check: SchemaCheck) -> None:
        self.vocabulary, self.narrowed, self.check = vocabulary, digits.narrowed, check

    def after(self, scan: Scan, text: bytes) -> Scan:
        return scan.after(text)

    def fault(self, tokens: Sequence[int], matcher: Matcher) -> str | None:
        return self.check.fault(b"".join(self.vocabulary.tokens[each] for each in tokens))


class Digits:
    def __init__(self, vocabulary: Vocabulary, max_digits: int | None) -> None:
        if max_digits is not None:
            check_count("max_digits", max_digits)
        if vocabulary not in _known_numerals:
            _known_numerals[vocabulary] = _numerals(vocabulary)
        self.numerals, self.max_digits = _known_numerals[vocabulary], max_digits

    def narrowed(self, allowed: Bool[Tensor, "tokens"], scan: Scan, matcher: Matcher) -> Bool[Tensor, "tokens"]:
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


class SchemaCheck:
    def __init__(self, schema: str, *, lenient: bool) -> None:
        self.validator, self.lenient = _validator(json.loads(schema, parse_float=_exact), lenient), lenient

    def fault(self, text: bytes) -> str | None:
        """How a whole JSON text breaks the schema, if it does."""
        try:
            value = json.loads(text.decode(), parse_float=_exact)
        except (ValueError, RecursionError) as error:
            return f"it is not JSON: {error}"
        try:
            errors = () if self.validator is None else self.validator.iter_errors(value)
            return next((f"`{each.validator}` fails at {each.json_path:.60}: {each.message}" for each in errors), None)
        except Exception as error:  # a schema is a program, and a faulty one may raise anything
            return f"jsonschema cannot check it: {error}" if self.lenient else None


def _exact(text: str) -> Decimal | int:
    """In floats, 0.07 is no multiple of 0.01."""
    number = Decimal(text)
    return int(number) if number.adjusted() < _MOST_DIGITS and number == number.to_integral_value() else number


def _validator(schema: Mapping[str, object], lenient: bool) -> Validator | None:
    """None for a schema that only llguidance can read, such as one in an older dialect that it does not name."""
    try:
        import regex
        from jsonschema import ValidationError, validators
        from referencing import Registry
    except ImportError:
        raise DecodeError("`json_schema` needs jsonschema. Install fdecode with its `grammar` extra.") from None

    def pattern(validator: object, wanted: str, value: object, schema: object) -> Iterator[Exception]:
        """Python's own patterns have no time limit, and no Unicode classes. V1 reads sets as llguidance does."""
        dialects = (regex.V0, regex.V1)
        if isinstance(value, str) and not any(
            regex.search(wanted, value, each, timeout=_PATIENCE) for each in dialects
        ):
            yield ValidationError(f"{value!r} does not match {wanted!r}")

    if not isinstance(schema.get("$schema", ""), str):
        raise DecodeError("The `$schema` of `schema` must be a string.")
    kind = validators.validator_for(schema)
    # With a registry of its own, it fetches nothing that a schema names.
    if not lenient and not kind(kind.META_SCHEMA, registry=Registry()).is_valid(schema):  # pyright: ignore
        return None
    keywords = {"pattern": pattern}
    if isinstance(own := schema.get("x-guidance"), dict) and own.get("coerce_one_of") is True:
        keywords["oneOf"] = kind.VALIDATORS["anyOf"]
    return validators.extend(kind, keywords)(schema, registry=Registry())


@runtime_checkable
class Validator(Protocol):
    def iter_errors(self, instance: object, /) -> Iterator[Any]: ...
