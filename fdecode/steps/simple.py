"""Greedy and sampled decoding."""

from fdecode.core import public as fd
from fdecode.extend import sample_at
from fdecode.processors.compose import Processor, apply_processor
from fdecode.processors.truncation import split_temperature


@fd.rowwise
def greedy_step(model: fd.Model, state: fd.State, *, process: Processor | None = None) -> fd.State:
    """Give each live row its best next token.

    >>> fd.completions(fd.greedy_step(counter, fd.init(counter, [[0], [4]], max_new_tokens=3)))
    [[1], [5]]
    """
    state = fd.forward(model, state)
    logits = apply_processor(process, state.logits, state)
    return fd.append(state, fd.greedy(logits), logits=logits)


@fd.rowwise
def sample_step(model: fd.Model, state: fd.State, *, process: Processor | None = None) -> fd.State:
    """Give each live row a token drawn from its distribution.

    >>> state = fd.init(counter, [[0], [4]], max_new_tokens=3, seed=0)
    >>> fd.completions(fd.sample_step(counter, state, process=fd.top_p(0.9)))
    [[1], [5]]
    """
    state = fd.forward(model, state)
    # A last temperature is left to the draw, unless the record needs the scores that it gives.
    process, heat = split_temperature(process) if state.record.raw_logprobs is None else (process, None)
    logits = apply_processor(process, state.logits, state)
    return fd.append(state, sample_at(logits, state, heat and heat.per_row(state)), logits=logits)
