"""Greedy and sampled decoding."""

from __future__ import annotations

from fdecode.core.choose import greedy, sample
from fdecode.core.edit import append
from fdecode.core.forward import forward
from fdecode.core.model import Model
from fdecode.core.state import State
from fdecode.processors.compose import Processor, processed


def greedy_step(model: Model, state: State, *, process: Processor | None = None) -> State:
    """Give each live row its best next token."""
    state = forward(model, state)
    logits = processed(process, state.logits, state)
    return append(state, greedy(logits), logits=logits)


def sample_step(model: Model, state: State, *, process: Processor | None = None) -> State:
    """Give each live row a token drawn from its distribution."""
    state = forward(model, state)
    logits = processed(process, state.logits, state)
    return append(state, sample(logits, state), logits=logits)
