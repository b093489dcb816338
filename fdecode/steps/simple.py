"""Greedy and sampled decoding."""

from __future__ import annotations

from fdecode.core.public import Model, State, append, forward, greedy, sample
from fdecode.processors.compose import Processor, apply_processor


def greedy_step(model: Model, state: State, *, process: Processor | None = None) -> State:
    """Give each live row its best next token.

    >>> fd.completions(fd.greedy_step(counter, fd.init(counter, [[0], [4]], max_new_tokens=3)))
    [[1], [5]]
    """
    state = forward(model, state)
    logits = apply_processor(process, state.logits, state)
    return append(state, greedy(logits), logits=logits)


def sample_step(model: Model, state: State, *, process: Processor | None = None) -> State:
    """Give each live row a token drawn from its distribution.

    >>> state = fd.init(counter, [[0], [4]], max_new_tokens=3, seed=0)
    >>> fd.completions(fd.sample_step(counter, state, process=fd.top_p(0.9)))
    [[1], [5]]
    """
    state = forward(model, state)
    logits = apply_processor(process, state.logits, state)
    return append(state, sample(logits, state), logits=logits)
