"""Build a grammar from a schema, a pattern, some choices or Lark."""

import contextlib
import json
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from fdecode.core.public import DecodeError
from fdecode.extend import TensorLike, as_integers
from fdecode.processors.compose import Processor
from fdecode.processors.grammars.grammar import Grammar
from fdecode.processors.grammars.schemas import Digits, JsonRules, SchemaCheck
from fdecode.text.tokenizer import FastTokenizer, is_text, tokens_in_mid_text
from fdecode.text.vocabulary import llguidance, vocabulary_of

MAX_CHARACTERS = 200_000
MAX_NESTING = 64
MAX_DIGITS = 20  # enough for any 64-bit integer or float
LENIENCY = "\nWith `lenient=True` (on the command line, `--lenient`), that part is checked only at the end."
# With free whitespace a model can spend its whole budget on blanks. A schema's own "x-guidance" overrides this.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

Then: TypeAlias = str | TensorLike | None
"""What follows a grammar's text in place of an eos: a marker, as text or ids, after which anything may follow."""


def json_schema(
    schema: Mapping[str, object] | str | bool,
    tokenizer: FastTokenizer,
    *,
    lenient: bool = False,
    max_digits: int | None = MAX_DIGITS,
    then: Then = None,
) -> Processor:
    """Allow only JSON that fits `schema` (a dict, or its text), on one line, and then an eos.

    Like the other grammars it needs the `grammar` extra, a fast transformers tokenizer and a state with an eos. Put it
    first in a chain, so that no cut removes all that it allows.

    >>> from transformers import AutoModelForCausalLM, AutoTokenizer
    >>> tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    >>> model = fd.wrap(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"))
    >>> step = partial(fd.greedy_step, model, process=fd.json_schema({"type": "boolean"}, tokenizer))
    >>> done = fd.run(step, fd.init(model, tokenizer("Answer:").input_ids, max_new_tokens=9))
    >>> fd.texts(done, tokenizer)[0]
    'true'

    Args:
        schema: A JSON Schema.
        tokenizer: The model's.
        lenient: Take keywords that a grammar cannot steer by, such as `uniqueItems` and `not`. They are checked when
            the JSON is whole, and a row that breaks one fails.
        max_digits: The most digits in a row in a number, unless the schema needs more. None sets no bound.
        then: A marker that follows the JSON in place of the eos, as text or ids. After it anything may follow.
    """
    text, vocabulary, marker = schema_text(schema), vocabulary_of(tokenizer), _marker(then, tokenizer)
    lenient = lenient or asks_for_leniency(json.loads(text))
    rules = JsonRules(vocabulary, Digits(vocabulary, max_digits), SchemaCheck(text, lenient=lenient))
    try:
        return Grammar("schema", _json_grammar(text, lenient), tokenizer, rules, marker)
    except DecodeError as error:
        advice = ""
        with contextlib.suppress(DecodeError):
            Grammar("schema", _json_grammar(text, lenient=True), tokenizer)
            advice = LENIENCY
        raise DecodeError(f"{error}{advice}") from None


def asks_for_leniency(schema: Mapping[str, object]) -> bool:
    return isinstance(own := schema.get("x-guidance"), dict) and own.get("lenient") is True


def _marker(then: Then, tokenizer: FastTokenizer) -> tuple[int, ...] | None:
    if then is None:
        return None
    if isinstance(then, str):
        return tuple(tokens_in_mid_text(tokenizer, within_size("then", then)))
    ids = as_integers(then, "then")
    if ids.ndim > 1 or ((ids < 0) | (ids >= len(tokenizer))).any():
        raise DecodeError(f"`then` must be a text, or one sequence of the tokenizer's ids; got {then!r:.60}.")
    return tuple(ids.flatten().tolist())


def schema_text(schema: object) -> str:
    schema = within_size("schema", schema) if isinstance(schema, str) else schema
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
        _check_nesting(schema)
        text = json.dumps({} if schema is True else schema, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise DecodeError(f"`schema` is not usable JSON: {error}") from None
    if not text.startswith("{"):
        raise DecodeError(f"`schema` must be a JSON object, got {text:.40}.")
    return within_size("schema", text)


def _json_grammar(text: str, lenient: bool) -> str:
    build, overrides = llguidance().LLMatcher.grammar_from_json_schema, {"lenient": True} if lenient else None
    try:
        return build(text, defaults=JSON_LAYOUT, overrides=overrides)
    except ValueError as error:
        raise DecodeError(f"`schema` cannot be used: {error}") from None


def regex(pattern: str, tokenizer: FastTokenizer, *, then: Then = None) -> Processor:
    """Allow only text that matches all of `pattern`. The syntax is Rust's: no look-around or back-references.

    >>> from transformers import AutoModelForCausalLM, AutoTokenizer
    >>> tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    >>> model = fd.wrap(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"))
    >>> step = partial(fd.greedy_step, model, process=fd.regex(" [0-9]{2}", tokenizer))
    >>> done = fd.run(step, fd.init(model, tokenizer("Answer:").input_ids, max_new_tokens=9))
    >>> fd.texts(done, tokenizer)[0]
    ' 12'
    """
    source = llguidance().LLMatcher.grammar_from_regex(within_size("pattern", pattern))
    return Grammar("pattern", source, tokenizer, then=_marker(then, tokenizer))


def choice(options: Iterable[str], tokenizer: FastTokenizer, *, then: Then = None) -> Processor:
    """Allow only one of the given strings.

    >>> from transformers import AutoModelForCausalLM, AutoTokenizer
    >>> tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    >>> model = fd.wrap(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"))
    >>> step = partial(fd.greedy_step, model, process=fd.choice([" Yes", " No"], tokenizer))
    >>> done = fd.run(step, fd.init(model, tokenizer("Answer:").input_ids, max_new_tokens=9))
    >>> fd.texts(done, tokenizer)[0]
    ' No'
    """
    options = [] if isinstance(options, str) else list(options)
    if not options or not all(isinstance(option, str) for option in options):
        raise DecodeError("`options` must be a list of one or more strings.")
    alternatives = " | ".join(json.dumps(each, ensure_ascii=False) for each in options)
    return lark(f"start: CHOICE\nCHOICE: {alternatives}", tokenizer, then=then)


def lark(grammar: str, tokenizer: FastTokenizer, *, then: Then = None) -> Processor:
    """Allow only text that the `start` rule of a Lark grammar derives.

    >>> from transformers import AutoModelForCausalLM, AutoTokenizer
    >>> tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    >>> model = fd.wrap(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"))
    >>> step = partial(fd.greedy_step, model, process=fd.lark('start: (" Yes" | " No") "."', tokenizer))
    >>> done = fd.run(step, fd.init(model, tokenizer("Answer:").input_ids, max_new_tokens=9))
    >>> fd.texts(done, tokenizer)[0]
    ' No.'
    """
    source = llguidance().LLMatcher.grammar_from_lark(within_size("grammar", grammar))
    return Grammar("grammar", source, tokenizer, then=_marker(then, tokenizer))


def within_size(name: str, text: object) -> str:
    if not isinstance(text, str):
        raise DecodeError(f"`{name}` must be a string, got a {type(text).__name__}.")
    if len(text) > MAX_CHARACTERS:
        raise DecodeError(f"`{name}` has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}.")
    if not is_text(text):
        raise DecodeError(f"`{name}` is not valid text.")
    return text


def _check_nesting(schema: object) -> None:
    """Raise if the schema is nested too deeply or is circular. It goes level by level, to spare the stack."""
    level = [schema]
    for _ in range(MAX_NESTING + 1):
        nested = [node for node in level if isinstance(node, Mapping | list | tuple)]
        level = [child for node in nested for child in (node.values() if isinstance(node, Mapping) else node)]
        if not nested:
            return
        if len(level) > MAX_CHARACTERS:
            raise DecodeError(f"it has more than the limit of {MAX_CHARACTERS:,} characters.")
    raise DecodeError(f"it is nested deeper than the limit of {MAX_NESTING} levels.")
