"""The processor behind every grammar."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from fdecode.core.public import DecodeError, State, rowwise
from fdecode.extend import completion_from, eos_mask, fork_safe_lock, require_values, to_device
from fdecode.processors.failures import report
from fdecode.processors.grammars.schemas import Rules, Scan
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
    tokens: list[int]  # that the grammar has taken
    written: frozenset[int] = frozenset()  # how many tokens of the closing marker the row may have written
    first_tokens: Bool[Tensor, "_"] | None = None  # remembered, since they are tried one by one

    def copy(self) -> "_Parse":
        return replace(
            self, matcher=self.matcher and self.matcher.deep_copy(), tokens=[*self.tokens], first_tokens=None
        )


@rowwise
class Grammar:
    """A pure function of each row's new tokens. Parses are remembered by prefix, in which an inserted id is `~id`.

    The marker `then` follows its text in place of an eos. The tokens of `markers` never stand for their text.
    """

    def __init__(
        self,
        name: str,
        source: str,
        tokenizer: FastTokenizer,
        rules: Rules | None = None,
        then: tuple[int, ...] | None = None,
        markers: Sequence[int] = (),
    ) -> None:
        self.vocabulary, self.rules, self.then, self.markers = vocabulary_of(tokenizer), rules, then, list(markers)
        self.decoder = Decoder(tokenizer, skip_special_tokens=True)
        self.start = llguidance().LLMatcher(self.vocabulary.parsed, source, log_level=0)
        self.start.compute_logit_bias()  # some faults show only now
        if self.start.is_error():
            raise DecodeError(f"`{name}` cannot be used: {_cause(self.start)}")
        self.parses: OrderedDict[tuple[bool, tuple[int, ...]], _Parse] = OrderedDict()
        self.lock = fork_safe_lock()

    def __call__(self, logits: Logits, state: State) -> Logits:
        return self.after_given([[]] * state.batch_size, logits, state)

    def forces(self, state: State, given: Sequence[Sequence[int]] | None = None) -> list[list[int]]:
        """The tokens that must come next in each row."""
        forced, names = [list[int]() for _ in range(state.batch_size)], self.vocabulary.by_alias
        with self.lock:
            for row, parse in self._parses(given or [[]] * state.batch_size, state, self._eos_of(state)).items():
                if parse.matcher is not None and not (parse.at_start and self.vocabulary.respelled_at_start):
                    forced[row] = [names.get(token, token) for token in parse.matcher.compute_ff_tokens()]
        return forced

    def after_given(self, given: Sequence[Sequence[int]], logits: Logits, state: State) -> Logits:
        """As if each row's completion began with an insertion of these tokens."""
        eos, banned = self._eos_of(state), torch.zeros(logits.shape, dtype=torch.bool)
        with self.lock:
            for row, parse in self._parses(given, state, eos).items():
                mask = self._allowed(parse)
                allowed = torch.constant_pad_nd(mask, (0, logits.shape[1] - len(mask)), False)
                may_end = self._may_end(parse, must=not mask.numpy().any())
                allowed[eos] = may_end and self.then is None
                if self.then:
                    allowed[[self.then[at] for at in parse.written | ({0} if may_end else set())]] = True
                banned[row] = ~allowed
        return logits.masked_fill(to_device(banned, logits.device), -torch.inf)

    def _eos_of(self, state: State) -> Int[Tensor, "_"]:
        require_values(state.new_ids, "A grammar")
        eos = eos_mask(state).nonzero().flatten().cpu()
        if not len(eos) and self.then is None:
            raise DecodeError("A grammar ends its text with an eos, and this state has none. Set `eos_token_id`.")
        return eos

    def _parses(self, given: Sequence[Sequence[int]], state: State, eos: Int[Tensor, "_"]) -> dict[int, _Parse]:
        """Those of the rows that it still has a say in."""
        state, parses = completion_from(state, _last_reopening(state, to_device(eos, state.device))), {}
        ids, starts = state.new_ids.where(~state.inserted_mask, ~state.new_ids), self._starts_the_text(state)
        rows = zip(ids.tolist(), state.new_length.tolist(), state.finished.tolist(), strict=True)
        for row, (tokens, length, finished) in enumerate(rows):
            if not finished:
                parses[row] = self._parse(starts[row], (*(~token for token in given[row]), *tokens[:length]))
        while len(self.parses) > 32 + 24 * state.batch_size:  # enough for a draft's tokens in every row
            self.parses.popitem(last=False)
        return {row: parse for row, parse in parses.items() if not self._is_over(parse)}

    def _starts_the_text(self, state: State) -> list[bool]:
        if not self.vocabulary.respelled_at_start:
            return [False] * state.batch_size
        return [not tail for tail in prompt_tails(state, self.decoder)]

    def _parse(self, starts: bool, tokens: tuple[int, ...]) -> _Parse:
        lengths = range(len(tokens), max(0, len(tokens) - _LONGEST_SEARCH), -1)
        whole = (at for at in lengths if at == len(tokens) or max(tokens[at - 1 : at + 1]) >= 0)  # not in an insertion
        known = next((length for length in whole if (starts, tokens[:length]) in self.parses), 0)
        parse = self.parses.get((starts, tokens[:known])) or _Parse(self.start, starts, Scan(), [])
        for is_inserted, run in groupby(tokens[known:], lambda token: token < 0):
            own = [max(token, ~token) for token in run]
            parse = self._after_insertion(parse, own) if is_inserted else self._after(parse, own)
        self.parses[starts, tokens] = parse
        self.parses.move_to_end((starts, tokens))
        return parse

    def _after_insertion(self, before: _Parse, tokens: list[int]) -> _Parse:
        """Tokens that fit are part of the text. Others are passed over, unless the text is whole or they end a turn."""
        after, stays_in_turn = self._after(before, tokens), self.vocabulary.special.isdisjoint(tokens)
        if not self._is_over(before) and (after.matcher or after.written):
            return after
        if self.then and self._may_end(before) and self.decoder(tokens).startswith(self.decoder([*self.then]) or "\0"):
            return replace(after, written=frozenset({len(self.then)}))  # the marker, cut into other tokens
        if stays_in_turn and (self._is_over(before) or (before.matcher and not before.matcher.is_accepting())):
            return before
        return _Parse(self.start, False, Scan(), [])

    def _after(self, parse: _Parse, tokens: list[int]) -> _Parse:
        parse = parse.copy()
        for token in tokens:
            if self._is_over(parse):
                break
            if self.then:
                begun = {0} if token == self.then[0] and self._may_end(parse) else set()
                parse.written = frozenset(at + 1 for at in parse.written | begun if self.then[at] == token)
            self._advance(parse, token)
        return parse

    def _is_over(self, parse: _Parse) -> bool:
        """Whether the text and its marker are whole, so that anything may follow."""
        return self.then is not None and (len(self.then) in parse.written if self.then else self._may_end(parse))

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
        if self.rules is not None:
            parse.scan = self.rules.after(parse.scan, vocabulary.tokens[token])
            parse.tokens.append(token)

    def _allowed(self, parse: _Parse) -> Bool[Tensor, "tokens"]:
        """The tokens that may come next, less the tokenizer's eos: the state's eos ids count instead."""
        vocabulary, matcher = self.vocabulary, parse.matcher
        if matcher is None:
            return torch.zeros(0, dtype=torch.bool)
        bias = torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8)
        bias[self.markers] = 0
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
        return allowed if self.rules is None else self.rules.narrowed(allowed, parse.scan, matcher)

    def _may_end(self, parse: _Parse, *, must: bool = False) -> bool:
        if parse.matcher is None or not parse.matcher.is_accepting() or parse.matcher.is_error():
            return False
        fault = None if self.rules is None else self.rules.fault(parse.tokens, parse.matcher)
        if fault is not None and must:
            report(f"The JSON breaks a part of its schema that the grammar cannot steer by: {fault:.200}")
        return fault is None


def _last_reopening(state: State, eos: Int[Tensor, "_"]) -> Int[Tensor, "batch"]:
    """The end of each row's last insertion that follows an eos or holds one, or 0. A new text begins there."""
    ends = torch.constant_pad_nd(torch.isin(state.new_ids, eos) & state.new_mask, (1, 0), True)
    columns = torch.arange(ends.shape[1], device=state.device)
    last = (ends * columns).amax(1, keepdim=True)
    is_own = torch.constant_pad_nd(~state.inserted_mask, (0, 1), True)
    return (is_own & (columns >= last)).long().argmax(1) * (last[:, 0] > 0)


def _cause(matcher: Matcher) -> str:
    """llguidance's message quotes the grammar, which may be long, before it gives the cause."""
    return "\n".join(line[:200] for line in matcher.get_error().split("<state>")[0].splitlines()[:12])
