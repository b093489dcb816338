"""Structured output: keep only the tokens that can continue a grammar. llguidance does the parsing."""

import json
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fdecode.core.public import DecodeError, State
from fdecode.extend import eos_mask, require_values
from fdecode.processors.compose import Processor
from fdecode.processors.rule import Logits
from fdecode.text.tokenizer import FastTokenizer

MAX_CHARACTERS = 200_000
MAX_NESTING = 64
_LONGEST_SEARCH = 64  # how far back a remembered prefix is looked for, before parsing from the start
# With free whitespace a model can spend its whole budget on blanks. A schema's own "x-guidance" overrides this.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_vocabularies = WeakIdKeyDictionary()  # preparing one takes about a second


def json_schema(schema: Mapping[str, object] | str | bool, tokenizer: FastTokenizer) -> Processor:
    """Allow only JSON that fits `schema` (a dict, or its text), on one line, and then an eos.

    Like the other grammars it needs the `grammar` extra, a fast transformers tokenizer and a state with an eos. Put it
    first in a chain, so that no cut removes all that it allows.

    >>> from transformers import AutoModelForCausalLM, AutoTokenizer
    >>> tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    >>> model = fd.wrap(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"))
    >>> step = partial(fd.greedy_step, model, process=fd.json_schema({"type": "boolean"}, tokenizer))
    >>> done = fd.run(step, fd.init(model, tokenizer("Answer:").input_ids, max_new_tokens=9))
    >>> tokenizer.decode(done.new_ids[0], skip_special_tokens=True)
    'true'
    """
    try:
        schema = json.loads(_within_size("schema", schema)) if isinstance(schema, str) else schema
        _check_nesting(schema)
        text = json.dumps({} if schema is True else schema, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise DecodeError(f"`schema` is not usable JSON: {error}") from None
    if not text.startswith("{"):
        raise DecodeError(f"`schema` must be a JSON object, got {text:.40}.")
    build = _llguidance().LLMatcher.grammar_from_json_schema
    return Grammar("schema", lambda: build(_within_size("schema", text), defaults=_JSON_LAYOUT), tokenizer)


def regex(pattern: str, tokenizer: FastTokenizer) -> Processor:
    """Allow only text that matches all of `pattern`. The syntax is Rust's: no look-around or back-references.

    >>> from transformers import AutoModelForCausalLM, AutoTokenizer
    >>> tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    >>> model = fd.wrap(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"))
    >>> step = partial(fd.greedy_step, model, process=fd.regex(" [0-9]{2}", tokenizer))
    >>> done = fd.run(step, fd.init(model, tokenizer("Answer:").input_ids, max_new_tokens=9))
    >>> tokenizer.decode(done.new_ids[0], skip_special_tokens=True)
    ' 12'
    """
    build = _llguidance().LLMatcher.grammar_from_regex
    return Grammar("pattern", lambda: build(_within_size("pattern", pattern)), tokenizer)


def choice(options: Iterable[str], tokenizer: FastTokenizer) -> Processor:
    """Allow only one of the given strings.

    >>> from transformers import AutoModelForCausalLM, AutoTokenizer
    >>> tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    >>> model = fd.wrap(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"))
    >>> step = partial(fd.greedy_step, model, process=fd.choice([" Yes", " No"], tokenizer))
    >>> done = fd.run(step, fd.init(model, tokenizer("Answer:").input_ids, max_new_tokens=9))
    >>> tokenizer.decode(done.new_ids[0], skip_special_tokens=True)
    ' No'
    """
    options = [] if isinstance(options, str) else list(options)
    if not options or not all(isinstance(option, str) for option in options):
        raise DecodeError("`options` must be a list of one or more strings.")
    alternatives = " | ".join(json.dumps(each, ensure_ascii=False) for each in options)
    return lark(f"start: CHOICE\nCHOICE: {alternatives}", tokenizer)


def lark(grammar: str, tokenizer: FastTokenizer) -> Processor:
    """Allow only text that the `start` rule of a Lark grammar derives.

    >>> from transformers import AutoModelForCausalLM, AutoTokenizer
    >>> tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    >>> model = fd.wrap(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"))
    >>> step = partial(fd.greedy_step, model, process=fd.lark('start: (" Yes" | " No") "."', tokenizer))
    >>> done = fd.run(step, fd.init(model, tokenizer("Answer:").input_ids, max_new_tokens=9))
    >>> tokenizer.decode(done.new_ids[0], skip_special_tokens=True)
    ' No.'
    """
    build = _llguidance().LLMatcher.grammar_from_lark
    return Grammar("grammar", lambda: build(_within_size("grammar", grammar)), tokenizer)


class Grammar:
    """A pure function of each row's new tokens. Parsers are remembered by prefix, and copied before they move."""

    def __init__(self, name: str, compile_: Callable[[], str], tokenizer: FastTokenizer) -> None:
        self.vocabulary = _vocabulary(tokenizer)
        try:
            self.start = _llguidance().LLMatcher(self.vocabulary, compile_(), log_level=0)
        except ValueError as error:
            raise DecodeError(f"`{name}` cannot be used: {error}") from None
        self.start.compute_logit_bias()  # some faults show only now
        if self.start.is_error():
            # The message quotes the grammar, which may be long, before it gives the cause.
            lines = self.start.get_error().split("<state>")[0].splitlines()
            raise DecodeError(f"`{name}` cannot be used: " + "\n".join(line[:200] for line in lines[:12]))
        self.parsers: OrderedDict[tuple[int, ...], Any] = OrderedDict()
        self.lock = threading.Lock()

    def __call__(self, logits: Logits, state: State) -> Logits:
        require_values(state.new_ids, "A grammar")
        eos = eos_mask(state).nonzero().flatten().cpu()
        if not len(eos):
            raise DecodeError("A grammar ends its text with an eos, and this state has none. Set `eos_token_id`.")
        allowed = torch.ones(logits.shape, dtype=torch.bool)
        rows = zip(state.new_ids.tolist(), state.new_length.tolist(), state.finished.tolist(), strict=True)
        with self.lock:
            for row, (tokens, length, finished) in enumerate(rows):
                if not finished:
                    parser = self._parser_after(tuple(tokens[:length]))
                    allowed[row] = self._allowed(parser, logits.shape[1])
                    allowed[row, eos] = parser.is_accepting() and not parser.is_error()
            while len(self.parsers) > 32 + 24 * state.batch_size:  # enough for a draft's tokens in every row
                self.parsers.popitem(last=False)
        return logits.masked_fill(~allowed.to(logits.device), -torch.inf)

    def _parser_after(self, tokens: tuple[int, ...]) -> Any:
        lengths = range(len(tokens), max(0, len(tokens) - _LONGEST_SEARCH), -1)
        known = next((length for length in lengths if tokens[:length] in self.parsers), 0)
        parser = self.parsers[tokens[:known]] if known else self.start
        if known < len(tokens):
            parser = parser.deep_copy()
            parser.consume_tokens(list(tokens[known:]))
        self.parsers[tokens] = parser
        self.parsers.move_to_end(tokens)
        return parser

    def _allowed(self, parser: Any, vocab: int) -> Bool[Tensor, "vocab"]:
        """The tokens that the parser accepts next, less the tokenizer's eos: the state's eos ids count instead."""
        allowed = torch.frombuffer(bytearray(parser.compute_logit_bias()), dtype=torch.uint8).bool()
        allowed[self.vocabulary.eos_token] = False
        return torch.constant_pad_nd(allowed, (0, vocab - len(allowed)), False)


def _llguidance() -> ModuleType:
    try:
        import llguidance
    except ImportError:
        raise DecodeError("Structured output needs llguidance. Install fdecode with its `grammar` extra.") from None
    return llguidance


def _vocabulary(tokenizer: FastTokenizer) -> Any:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        raise DecodeError(f"`tokenizer` must be a fast transformers tokenizer, got a {type(tokenizer).__name__}.")
    size, vocabulary = _vocabularies.get(tokenizer) or (None, None)
    if size != len(tokenizer):  # tokens may have been added
        description = json.loads(backend.to_str()) | {"padding": None, "truncation": None}
        decoder = description.get("decoder") or {}
        if decoder.get("type") == "Metaspace":  # llguidance needs this spelled out
            space = {"type": "Replace", "pattern": {"String": decoder["replacement"]}, "content": " "}
            description["decoder"] = {"type": "Sequence", "decoders": [space, {"type": "ByteFallback"}]}
            description["pre_tokenizer"] = decoder | {"prepend_scheme": "never"}
        try:
            vocabulary = _llguidance().LLTokenizer(json.dumps(description), eos_token=tokenizer.eos_token_id)
        except ValueError as error:
            raise DecodeError(f"llguidance cannot read this `tokenizer`'s tokens: {error!s:.200}") from None
        _vocabularies[tokenizer] = len(tokenizer), vocabulary
    return vocabulary


def _within_size(name: str, text: object) -> str:
    if not isinstance(text, str):
        raise DecodeError(f"`{name}` must be a string, got a {type(text).__name__}.")
    if len(text) > MAX_CHARACTERS:
        raise DecodeError(f"it has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}.")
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
