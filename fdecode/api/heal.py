"""Token healing: let the model choose again how the end of its prompt is cut into tokens."""

import re
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile

import torch
from torch.utils.weak import WeakIdKeyDictionary

from fdecode.core.base.pytrees import evolve
from fdecode.core.ops.turns import first_tokens
from fdecode.core.public import (
    DecodeError,
    Finish,
    State,
    append,
    completions,
    last_tokens,
    rowwise,
    with_budget,
    with_extras,
)
from fdecode.core.state.embeds import embeds_at
from fdecode.extend import check_state, require_values, to_device, tokens_only
from fdecode.processors.compose import Processor
from fdecode.processors.rule import Logits
from fdecode.text.tokenizer import FastTokenizer

_EXTRA = "healed"  # for each row, the token that was taken back or -1, and the row's length without it
_BYTE = re.compile("<0x[0-9A-F]{2}>")
_known = WeakIdKeyDictionary()


class _Spellings:
    """A tokenizer's ordinary tokens. One's name begins with another's if its text does."""

    def __init__(self, tokenizer: FastTokenizer) -> None:
        self.size, added = len(tokenizer), {*tokenizer.added_tokens_decoder, *tokenizer.all_special_ids}
        vocabulary = tokenizer.get_vocab().items()
        self.names = {token: name for name, token in vocabulary if token not in added and not _BYTE.fullmatch(name)}
        self.in_order = sorted(self.names, key=self.names.__getitem__)

    def beginning_with(self, token: int) -> list[int]:
        name = self.names[token]
        places = range(bisect_left(self.in_order, name, key=self.names.__getitem__), len(self.in_order))
        return list(takewhile(lambda each: self.names[each].startswith(name), map(self.in_order.__getitem__, places)))


@rowwise
@dataclass(frozen=True)
class _Healing:
    spellings: _Spellings

    def __call__(self, logits: Logits, state: State) -> Logits:
        if _EXTRA not in state.extras:
            raise DecodeError("This processor is for the state that `fd.heal` returned with it.")
        require_values(state.new_length, "Token healing")
        token, length = state.extras[_EXTRA].unbind(1)
        due = {row: own for row, own in enumerate(token.where(length == state.length, -1).tolist()) if own >= 0}
        if not due:
            return logits
        banned = torch.zeros(logits.shape, dtype=torch.bool)
        for row, own in due.items():
            banned[row] = True
            banned[row, [each for each in self.spellings.beginning_with(own) if each < logits.shape[1]]] = False
        return logits.masked_fill(to_device(banned, logits.device), -torch.inf)


def heal(state: State, tokenizer: FastTokenizer) -> tuple[State, Processor]:
    """The state without each prompt's last token, and a processor that makes the completion begin with that one's text.

    A prompt that ends in the middle of a word or a URL ends in a token that the model has rarely seen there. A row is
    left as it is if its last token is special, is part of an image, meets its stop, or is its only one.

    >>> from transformers import AutoModelForCausalLM, AutoTokenizer
    >>> tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    >>> model = fd.wrap(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"))
    >>> state, process = fd.heal(fd.init(model, tokenizer.encode("Go to http:"), max_new_tokens=2), tokenizer)
    >>> fd.texts(fd.run(partial(fd.greedy_step, model, process=process), state), tokenizer)
    ['://www']
    """
    check_state(state)
    require_values(state.new_length, "`heal`", "Call it before the transform.")
    if not hasattr(tokenizer, "added_tokens_decoder"):
        raise DecodeError(f"`tokenizer` must be a transformers tokenizer, got a {type(tokenizer).__name__}.")
    if state.new_length.any():
        raise DecodeError("`heal` takes a state that has no new tokens yet. Start a new turn with `fd.next_turn`.")
    if (spellings := _known.get(tokenizer)) is None or spellings.size != len(tokenizer):
        spellings = _known[tokenizer] = _Spellings(tokenizer)
    last, length, bound = last_tokens(state, 1)[:, 0], state.length, state.prompt.media_ends()
    heals = to_device([each in spellings.names for each in last.tolist()], state.device).bool() & ~state.finished
    heals &= length > (1 if bound is None else bound.clamp(min=1))
    if (embedded := embeds_at(state, length[:, None] - 1)) is not None:
        heals &= ~embedded[1][:, 0]
    if state.stop is not None:  # the token that comes back must not end the row
        again = append(with_budget(first_tokens(tokens_only(state), length - heals.long()), 1), last)
        heals &= again.finish_reason != int(Finish.STOP)
    shorter = evolve(first_tokens(state, length := length - heals.long()), logits_version=None)
    return with_extras(shorter, **{_EXTRA: torch.stack([last.where(heals, -1), length], 1)}), _Healing(spellings)


def with_healed_prompts(state: State, step: Callable[..., State], tokenizer: FastTokenizer) -> State:
    """The state, with each prompt's last token replaced by the one that `step` chooses in its place."""
    shorter, process = heal(evolve(state, stop=None), tokenizer)
    is_healed = shorter.length < state.length
    if not is_healed.any():
        return state
    chosen = step(with_budget(shorter, is_healed.long()), process=process)
    completions(chosen)  # raises if a row has failed
    whole = first_tokens(chosen, state.length)
    cache = None if state.record.keeps_activations else whole.cache  # or the first step would lack the prompt's
    return evolve(state, prompt=whole.prompt, cache=cache, record=whole.record, logits=None)
