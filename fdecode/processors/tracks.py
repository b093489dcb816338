"""Functions of the logits for `init(track=...)`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fdecode.core.public import DecodeError, State, rowwise
from fdecode.extend import check_count
from fdecode.processors.ranking import largest
from fdecode.processors.rule import Logits


@rowwise
def entropy(logits: Logits, state: State | None = None) -> Float[Tensor, "batch"]:
    """The entropy of each row's distribution, in nats.

    >>> state = fd.init(counter, [[0]], max_new_tokens=2, track={"entropy": fd.entropy})
    >>> fd.run(partial(fd.greedy_step, counter), state).tracks["entropy"]
    tensor([[0.3447, 0.3447]])
    """
    logprobs = _logprobs(logits)
    # A banned token adds 0, where 0 times -inf would be NaN, in the gradient too.
    return -(logprobs.exp() * logprobs.masked_fill(logprobs.isneginf(), 0)).sum(-1)


class TopLogprobs(NamedTuple):
    ids: Int[Tensor, "*tokens k"]
    logprobs: Float[Tensor, "*tokens k"]


@rowwise
@dataclass(frozen=True)
class Top:
    k: int

    def __call__(self, logits: Logits, state: State | None = None) -> TopLogprobs:
        logprobs = _logprobs(logits)
        if self.k > logits.shape[1]:
            raise DecodeError(f"`top_logprobs` asks for {self.k} tokens, but the vocabulary has {logits.shape[1]}.")
        best, ids = largest(logprobs, self.k)
        return TopLogprobs(ids, best)


def top_logprobs(k: int) -> Callable[[Logits, State], TopLogprobs]:
    """A track of the `k` likeliest tokens, best first: their `.ids` and their `.logprobs`.

    >>> state = fd.init(counter, [[0]], max_new_tokens=2, track={"top": fd.top_logprobs(1)})
    >>> fd.run(partial(fd.greedy_step, counter), state).tracks["top"].ids.tolist()
    [[[1], [2]]]
    """
    check_count("k", k)
    return Top(k)


def _logprobs(logits: Logits) -> Logits:
    if not isinstance(logits, Tensor) or logits.ndim != 2:
        raise DecodeError("`logits` must be a [batch, vocab] tensor. A state has them only after `fd.forward`.")
    return logits.to(torch.promote_types(logits.dtype, torch.float32)).log_softmax(-1)
