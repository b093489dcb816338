"""Processors that wait for a sequence of tokens in the completion, such as the one that ends a model's thinking."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from fdecode.core.public import DecodeError, State
from fdecode.extend import Setting, TensorLike, as_integers, completion_from, last_insertion_end, on_host
from fdecode.processors.compose import Processor, chain
from fdecode.processors.matching import Sequences, sequences
from fdecode.processors.rule import COUNT, Logits, RowInts, rule


def _marker(name: str, ids: TensorLike) -> list[int]:
    if isinstance(ids, str):
        raise DecodeError(f"`{name}` must be token ids. Use `tokenizer.encode({ids!r:.40}, add_special_tokens=False)`.")
    tokens = as_integers(ids, name)
    if tokens.ndim > 1 or not tokens.numel():
        raise DecodeError(f"`{name}` must be one sequence of one or more token ids, got {ids!r:.60}.")
    return tokens.flatten().tolist()


def _find(marker: Sequences, logits: Logits, state: State) -> tuple[Bool[Tensor, "batch"], Int[Tensor, "batch"]]:
    """Which rows have the marker since their last insertion, and their count of new tokens at its first end, or now."""
    marker.tokens.within(logits)
    since = torch.arange(state.new_ids.shape[1], device=state.device) >= last_insertion_end(state)[:, None]
    ends = marker.ends_in(state.new_ids.where(since & state.new_mask, -1))[..., 0]
    found = ends.any(1)
    return found, ends.long().argmax(1).where(found, state.new_length)


@dataclass(frozen=True, eq=False)
class Marked:
    marker: Sequences
    process: Processor
    is_after: bool

    @property
    def rowwise_if(self) -> tuple[object, ...]:
        return (self.process,)

    def __call__(self, logits: Logits, state: State) -> Logits:
        found, end = _find(self.marker, logits, state)
        acts = (found if self.is_after else ~found) & ~state.finished
        if on_host(acts) and not acts.any():
            return logits
        processed = self.process(logits, completion_from(state, end) if self.is_after else state)
        return processed.where(acts[:, None], logits)


def after(marker: TensorLike, process: Processor) -> Processor:
    """Apply `process` only to rows whose completion has the token sequence `marker`, since its last insertion.

    For `process` the completion starts behind the marker's first occurrence, so a grammar begins there.

    >>> state = fd.init(counter, [[0]], max_new_tokens=4)
    >>> process = fd.after([1, 2], fd.suppress_tokens([3], at_start=True))
    >>> fd.completions(fd.run(partial(fd.greedy_step, counter, process=process), state))
    [[1, 2, 0, 1]]
    """
    return Marked(sequences("marker", [_marker("marker", marker)]), _checked(process), is_after=True)


def before(marker: TensorLike, process: Processor) -> Processor:
    """Apply `process` only to rows whose completion lacks the token sequence `marker`, since its last insertion.

    >>> state = fd.init(counter, [[0]], max_new_tokens=3)
    >>> process = fd.before([5], fd.logit_bias({5: 9.0}))
    >>> fd.completions(fd.run(partial(fd.greedy_step, counter, process=process), state))
    [[5, 6, 7]]
    """
    return Marked(sequences("marker", [_marker("marker", marker)]), _checked(process), is_after=False)


def _checked(process: Processor | None) -> Processor:
    if process is not None and not callable(process):
        raise DecodeError(
            f"`process` must be one processor, got a {type(process).__name__}. Join several by `fd.chain`."
        )
    return chain(process)


@dataclass(frozen=True, eq=False)
class ForcedEnd:
    end: Sequences
    beginnings: Sequences  # of `end`, from the shortest to the whole

    def __call__(self, logits: Logits, state: State, budget: RowInts) -> Logits:
        spent = state.new_length - last_insertion_end(state) >= budget[:, 0]
        tokens = self.end.tokens.within(logits)[0]
        if on_host(spent) and not spent.any():
            return logits
        forced = spent & ~_find(self.end, logits, state)[0]
        lengths = torch.arange(1, len(tokens) + 1, device=logits.device)
        written = (self.beginnings.completed(state) * lengths).amax(1).clamp(max=len(tokens) - 1)
        is_next = torch.arange(logits.shape[1], device=logits.device) == tokens[written, None]
        return torch.full_like(logits, -torch.inf).masked_fill(is_next, 0).where(forced[:, None], logits)


def thinking_budget(n: Setting, end: TensorLike) -> Processor:
    """Force the token sequence `end` once a row has `n` new tokens without it, counted from its last insertion.

    A row that has begun `end` by itself finishes it. Put this last in a chain, so that no other processor bans `end`.

    >>> state = fd.init(counter, [[0]], max_new_tokens=5)
    >>> fd.completions(fd.run(partial(fd.greedy_step, counter, process=fd.thinking_budget(2, [7, 5])), state))
    [[1, 2, 7, 5, 6]]
    """
    ids = _marker("end", end)
    beginnings = sequences("end", [ids[:length] for length in range(1, len(ids) + 1)])
    return rule(ForcedEnd(sequences("end", [ids]), beginnings), thinking_budget=(n, COUNT))
