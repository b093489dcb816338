"""The processor behind every grammar."""

from collections import OrderedDict
from dataclasses import dataclass

import torch
from jaxtyping import Bool
from torch import Tensor

from fdecode.core.public import DecodeError, State, rowwise
from fdecode.extend import completion_from, eos_mask, fork_safe_lock, last_insertion_end, require_values, to_device
from fdecode.processors.failures import report
from fdecode.processors.grammars.schemas import JsonRules, Scan
from fdecode.processors.rule import Logits
from fdecode.text.completion import prompt_tails
from fdecode.text.decoder import Decoder
from fdecode.text.tokenizer import FastTokenizer
from fdecode.text.vocabulary import Matcher, llguidance, vocabulary_of

_LONGEST_SEARCH = 64  # how far back a remembered prefix is looked for, before parsing from the start


@dataclass
class _Parse:
    """Where some tokens have led. It is copied before it moves."""

    matcher: Matcher | None  # None after a token that the grammar does not allow
    at_start: bool  # no text precedes, not even the prompt's
    scan: Scan
    first_tokens: Bool[Tensor, "_"] | None = None  # remembered, since they are tried one by one


@rowwise
class Grammar:
    """A pure function of each row's tokens since its last insertion. Parses are remembered by prefix."""

    def __init__(self, name: str, source: str, tokenizer: FastTokenizer, json: JsonRules | None = None) -> None:
        self.vocabulary, self.json = vocabulary_of(tokenizer), json
        self.decoder = Decoder(tokenizer, skip_special_tokens=True)
        self.start = llguidance().LLMatcher(self.vocabulary.parsed, source, log_level=0)
        self.start.compute_logit_bias()  # some faults show only now
        if self.start.is_error():
            raise DecodeError(f"`{name}` cannot be used: {_cause(self.start)}")
        self.parses: OrderedDict[tuple[bool, tuple[int, ...]], _Parse] = OrderedDict()
        self.lock = fork_safe_lock()

    def __call__(self, logits: Logits, state: State) -> Logits:
        require_values(state.new_ids, "A grammar")
        eos = eos_mask(state).nonzero().flatten().cpu()
        if not len(eos):
            raise DecodeError("A grammar ends its text with an eos, and this state has none. Set `eos_token_id`.")
        state = completion_from(state, last_insertion_end(state))
        allowed, starts = torch.ones(logits.shape, dtype=torch.bool), self._starts_the_text(state)
        rows = zip(state.new_ids.tolist(), state.new_length.tolist(), state.finished.tolist(), strict=True)
        with self.lock:
            for row, (tokens, length, finished) in enumerate(rows):
                if not finished:
                    parse = self._parse(starts[row], tuple(tokens[:length]))
                    mask = self._allowed(parse)
                    allowed[row] = torch.constant_pad_nd(mask, (0, logits.shape[1] - len(mask)), False)
                    allowed[row, eos] = self._may_end(parse, tokens[:length], must=not mask.any())
            while len(self.parses) > 32 + 24 * state.batch_size:  # enough for a draft's tokens in every row
                self.parses.popitem(last=False)
        return logits.masked_fill(~to_device(allowed, logits.device), -torch.inf)

    def _starts_the_text(self, state: State) -> list[bool]:
        if not self.vocabulary.respelled_at_start:
            return [False] * state.batch_size
        return [not tail for tail in prompt_tails(state, self.decoder)]

    def _parse(self, starts: bool, tokens: tuple[int, ...]) -> _Parse:
        lengths = range(len(tokens), max(0, len(tokens) - _LONGEST_SEARCH), -1)
        known = next((length for length in lengths if (starts, tokens[:length]) in self.parses), 0)
        parse = self.parses.get((starts, tokens[:known])) or _Parse(self.start, starts, Scan())
        if known < len(tokens) and parse.matcher is not None:
            parse = _Parse(parse.matcher.deep_copy(), parse.at_start, parse.scan)
            for token in tokens[known:]:
                self._advance(parse, token)
        self.parses[starts, tokens] = parse
        self.parses.move_to_end((starts, tokens))
        return parse

    def _advance(self, parse: _Parse, token: int) -> None:
        vocabulary, matcher = self.vocabulary, parse.matcher
        if matcher is None or matcher.is_error():
            return
        spelling = vocabulary.respelled_at_start.get(token, [token]) if parse.at_start else [token]
        if token in vocabulary.aliases and matcher.validate_tokens([vocabulary.aliases[token]]):
            spelling = [vocabulary.aliases[token]]
        if token >= vocabulary.own.vocab_size or (
            matcher.validate_tokens(spelling) < len(spelling) and not matcher.is_error()
        ):
            parse.matcher = None
            return
        matcher.consume_tokens(spelling)
        parse.at_start = parse.at_start and token in vocabulary.special
        parse.scan = parse.scan if self.json is None else parse.scan.after(vocabulary.tokens[token])

    def _allowed(self, parse: _Parse) -> Bool[Tensor, "tokens"]:
        """The tokens that may come next, less the tokenizer's eos: the state's eos ids count instead."""
        vocabulary, matcher = self.vocabulary, parse.matcher
        if matcher is None:
            return torch.zeros(0, dtype=torch.bool)
        bias = torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8)
        allowed = vocabulary.without_aliases(bias.bool())
        if parse.at_start:
            spellings = vocabulary.respelled_at_start
            if parse.first_tokens is None:
                fit = [matcher.validate_tokens(each) == len(each) for each in spellings.values()]
                parse.first_tokens = torch.tensor(fit)
            allowed[list(spellings)] = parse.first_tokens
        allowed[vocabulary.eos_token_id] = False
        if matcher.is_error():
            report(f"llguidance gave up on the grammar: {_cause(matcher)}")
            return allowed[:0]
        unknown = vocabulary.unknown
        if unknown is not None and allowed[unknown] and not matcher.validate_tokens([unknown]):
            allowed[unknown] = False
            if not allowed.any():
                needed = matcher.compute_ff_bytes().decode(errors="replace")
                report(f"The grammar needs {needed!r:.40} next, and the tokenizer has no token that starts it.")
        return allowed if self.json is None else self.json.within_digits(allowed, parse.scan, matcher)

    def _may_end(self, parse: _Parse, tokens: list[int], *, must: bool) -> bool:
        if parse.matcher is None or not parse.matcher.is_accepting() or parse.matcher.is_error():
            return False
        fault = (
            None if self.json is None else self.json.fault(b"".join(self.vocabulary.tokens[each] for each in tokens))
        )
        if fault is not None and must:
            report(f"The JSON breaks a part of its schema that the grammar cannot steer by: {fault:.200}")
        return fault is None


def _cause(matcher: Matcher) -> str:
    """llguidance's message quotes the grammar, which may be long, before it gives the cause."""
    return "\n".join(line[:200] for line in matcher.get_error().split("<state>")[0].splitlines()[:12])
