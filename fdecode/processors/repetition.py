"""Processors that discourage repetition. Padding, and the filler under embeddings, are not history."""

from functools import partial

import torch
from jaxtyping import Int
from torch import Tensor

from fdecode.core.public import DecodeError, State, last_tokens
from fdecode.extend import Range, Setting, encoder_tokens
from fdecode.processors.compose import Processor
from fdecode.processors.matching import (
    IdsLike,
    TokenIds,
    by_token,
    change_tokens,
    history,
    occurs,
    suffix_matches,
    token_ids,
)
from fdecode.processors.rule import (
    ANY,
    NON_NEGATIVE,
    POSITIVE,
    Logits,
    RowFloats,
    RowInts,
    rule,
    sized_rule,
    upper_bound,
)

_LONGEST_DRY_MATCH = 50  # by then the penalty is a ban


def repetition_penalty(penalty: Setting) -> Processor:
    """Move the score of every token in the row, prompt included, down by a factor of `penalty` (Keskar et al. 2019).

    >>> state = fd.append(fd.init(counter, [[0, 1]], max_new_tokens=4), [[2, 2, 0]])
    >>> fd.repetition_penalty(2)(torch.ones(1, 4), state).tolist()
    [[0.5, 0.5, 0.5, 1.0]]
    """
    return rule(_repetition_penalty, repetition_penalty=(penalty, POSITIVE))


def _repetition_penalty(logits: Logits, state: State, penalty: RowFloats) -> Logits:
    return _scaled_down(logits, history(state), penalty)


def encoder_repetition_penalty(penalty: Setting) -> Processor:
    """Move the score of every token of the encoder's input (with no encoder, the prompt) up by that factor.

    >>> state = fd.append(fd.init(counter, [[0, 1]], max_new_tokens=4), [[2, 2, 0]])
    >>> fd.encoder_repetition_penalty(2)(torch.ones(1, 4), state).tolist()
    [[2.0, 2.0, 1.0, 1.0]]
    """
    return rule(_encoder_repetition_penalty, encoder_repetition_penalty=(penalty, POSITIVE))


def _encoder_repetition_penalty(logits: Logits, state: State, penalty: RowFloats) -> Logits:
    return _scaled_down(logits, _source_tokens(state), 1 / penalty)


def _source_tokens(state: State) -> Int[Tensor, "batch source"]:
    """What the encoder read, or with no encoder the prompt, with -1 for what is not a real token."""
    if (tokens := encoder_tokens(state)) is None:
        tokens = history(state)
        return tokens.where(torch.arange(tokens.shape[1], 0, -1, device=state.device) > state.new_length[:, None], -1)
    if not tokens.shape[1]:
        raise DecodeError("The `encoder_` processors read the encoder's `input_ids`, and this state was given none.")
    return tokens


def _scaled_down(logits: Logits, tokens: Int[Tensor, "batch length"], penalty: RowFloats) -> Logits:
    return change_tokens(logits, tokens, lambda scores: (scores * penalty).where(scores < 0, scores / penalty))


def presence_penalty(penalty: Setting) -> Processor:
    """Subtract `penalty` from every token that the completion has.

    >>> state = fd.append(fd.init(counter, [[0, 1]], max_new_tokens=4), [[2, 2, 0]])
    >>> fd.presence_penalty(1)(torch.ones(1, 4), state).tolist()
    [[0.0, 1.0, 0.0, 1.0]]
    """
    return rule(partial(_count_penalty, reduce="amax"), presence_penalty=(penalty, ANY))


def frequency_penalty(penalty: Setting) -> Processor:
    """Subtract `penalty` from a token for each time that the completion has it.

    >>> state = fd.append(fd.init(counter, [[0, 1]], max_new_tokens=4), [[2, 2, 0]])
    >>> fd.frequency_penalty(1)(torch.ones(1, 4), state).tolist()
    [[0.0, 1.0, -1.0, 1.0]]
    """
    return rule(partial(_count_penalty, reduce="sum"), frequency_penalty=(penalty, ANY))


def _count_penalty(logits: Logits, state: State, penalty: RowFloats, *, reduce: str) -> Logits:
    return logits - penalty * by_token(state.new_ids, state.new_mask.to(logits.dtype), logits.shape[1], reduce)


def no_repeat_ngram_size(n: Setting) -> Processor:
    """Ban the tokens that would repeat a run of `n` tokens in the row, prompt included. 0 bans nothing.

    >>> fd.no_repeat_ngram_size(2)(torch.zeros(1, 3), fd.init(counter, [[0, 2, 0]], max_new_tokens=1)).tolist()
    [[0.0, 0.0, -inf]]
    """
    return sized_rule(partial(_ngram_ban, of_source=False), "no_repeat_ngram_size", n)


def encoder_no_repeat_ngram_size(n: Setting) -> Processor:
    """Ban the tokens that would copy a run of `n` tokens from the encoder's input (with no encoder, the prompt).

    >>> state = fd.append(fd.init(counter, [[0, 1]], max_new_tokens=4), [[2, 2, 0]])
    >>> fd.encoder_no_repeat_ngram_size(2)(torch.ones(1, 4), state).tolist()
    [[1.0, -inf, 1.0, 1.0]]
    """
    return sized_rule(partial(_ngram_ban, of_source=True), "encoder_no_repeat_ngram_size", n)


def _ngram_ban(logits: Logits, state: State, n: RowInts, *, of_source: bool, most: int | None) -> Logits:
    text = _source_tokens(state) if of_source else history(state)
    tail = last_tokens(state, max(upper_bound(n, most, text.shape[1] + 1) - 1, 0))
    repeats = (suffix_matches(text, tail) >= n - 1) & (n > 0)
    return change_tokens(logits, text.where(repeats, -1), lambda scores: torch.full_like(scores, -torch.inf))


def dry(
    multiplier: Setting = 0.8, base: Setting = 1.75, allowed_length: Setting = 2, *, breakers: IdsLike = ()
) -> Processor:
    """Don't repeat yourself: penalise a token that would extend an earlier run of `n` tokens, more as `n` grows.

    The penalty is `multiplier * base ** (n - allowed_length)`, from `n = allowed_length` on, and `n` counts up to 50.
    No run goes through one of the token ids in `breakers`, such as a newline's, and those are never penalised.

    >>> state = fd.init(counter, [[0, 1, 2, 0, 1]], max_new_tokens=1)
    >>> fd.dry(multiplier=1)(torch.ones(1, 4), state).tolist()
    [[1.0, 1.0, 0.0, 1.0]]
    """
    return rule(
        partial(_dry, breakers=token_ids("breakers", breakers)),
        multiplier=(multiplier, NON_NEGATIVE),
        base=(base, Range(1)),
        allowed_length=(allowed_length, Range(1, integer=True)),
    )


def _dry(
    logits: Logits, state: State, multiplier: RowFloats, base: RowFloats, allowed_length: RowInts, *, breakers: TokenIds
) -> Logits:
    text = history(state)
    vocab = logits.shape[1]
    breaks = occurs(breakers.within(logits)[None], vocab + 1)[0]
    text = text.masked_fill(breaks[text.clamp(max=vocab)], -1)
    beyond = suffix_matches(text, text[:, -_LONGEST_DRY_MATCH:]) - allowed_length
    penalties = (multiplier * base**beyond).where((beyond >= 0) & (multiplier > 0), 0)
    return logits - by_token(text, penalties, logits.shape[1], "amax")
