"""Run the model."""

from __future__ import annotations

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fdecode.core.call import call_model
from fdecode.core.convert import TensorLike
from fdecode.core.edit import append, as_columns
from fdecode.core.errors import DecodeError
from fdecode.core.gradients import check_transformable, gradients_for
from fdecode.core.model import Model, check_model
from fdecode.core.record import Record
from fdecode.core.state import State, check_state
from fdecode.core.tracing import is_traced, on_host
from fdecode.core.tree import evolve
from fdecode.core.weights import Stamp


def forward(model: Model, state: State) -> State:
    """Run the tokens that the cache has not seen, and set `logits`. If they are set already, nothing is called.

    >>> fd.forward(counter, fd.init(counter, [[2]], max_new_tokens=1)).logits.argmax(-1).tolist()
    [3]
    """
    stamp = _check(model, state)
    if state.logits is not None:
        return state
    if not state.batch_size:
        return evolve(state, logits=torch.zeros(0, model.vocab_size, device=model.device))
    logits, state = _run(model, state, stamp, None)
    return _with_logits(state, logits.select(1, 0))


def forward_each(model: Model, state: State, tokens: TensorLike, *, mask: TensorLike = None) -> tuple[State, ...]:
    """The states after 0, 1, ... n of `tokens`, each with its `logits`, from one model call.

    `tokens` and `mask` are as for `append`. The states share one cache, and the record of that call.

    >>> states = fd.forward_each(counter, fd.init(counter, [[0]], max_new_tokens=3), [[1, 4]])
    >>> [int(state.logits.argmax()) for state in states]
    [1, 2, 5]
    """
    stamp = _check(model, state)
    columns = as_columns(state, tokens, mask)
    if not columns or not state.batch_size:
        return (forward(model, state),) * (len(columns) + 1)
    # A rehearsal, without the stop and the record, finds what each row may take.
    ahead = [evolve(state, stop=None, record=Record(state.record.kinds))]
    for column, offered in columns:
        ahead.append(append(ahead[-1], column, mask=offered))
    lengths = torch.stack([each.length for each in ahead], dim=1)
    logits, ran = _logits_at(model, state, ahead[-1], stamp, lengths)
    observed = {name: value for name, value in vars(ran.record).items() if value is not None}
    state = evolve(state, prompt=ran.prompt, record=evolve(state.record, **observed))
    states = []
    for index in range(len(ahead)):
        if index:
            state = append(states[-1], columns[index - 1][0], mask=columns[index - 1][1])
        cache = None if ran.cache is None else ran.cache.forget_after(state.length)
        states.append(_with_logits(evolve(state, cache=cache), logits[:, index]))
    return tuple(states)


def _logits_at(
    model: Model, first: State, last: State, stamp: Stamp, lengths: Int[Tensor, "batch wanted"]
) -> tuple[Float[Tensor, "batch wanted vocab"], State]:
    """The logits after each of `lengths` tokens of `last`. Those that `first` has are not computed again."""
    last = evolve(last, finish_reason=first.finish_reason)  # a row that ends on the way needs logits until then
    if first.logits is None:
        return _run(model, last, stamp, lengths - 1)
    logits, ran = _run(model, last, stamp, (lengths - 1).maximum(lengths[:, :1]))
    return logits.where((lengths > lengths[:, :1])[..., None], first.logits[:, None]), ran


def _check(model: Model, state: State) -> Stamp:
    check_model(model)
    check_state(state)
    stamp = model.weights.stamp()
    if state.cache is not None and not state.cache.stamp.matches(stamp):
        raise DecodeError(
            "The cache of this `state` was computed with other weights than `model` has now. Keep a state for each "
            "model, and after an update start again with `fd.init(model, state.ids, state.mask, ...)`."
        )
    if state.vocab_size != model.vocab_size:
        raise DecodeError(f"`state` was made for {state.vocab_size} tokens, but `model` has {model.vocab_size}.")
    return stamp


def _with_logits(state: State, logits: Float[Tensor, "batch vocab"]) -> State:
    if not on_host(logits) or any(state.finish_reason.tolist()):
        logits = logits.masked_fill(state.finished[:, None], 0)
    return evolve(state, logits=logits)


def _run(
    model: Model, state: State, stamp: Stamp, wanted: Int[Tensor, "batch wanted"] | None
) -> tuple[Float[Tensor, "batch wanted vocab"], State]:
    if is_traced():
        check_transformable(model, needs_graph=True)
    with gradients_for(model):
        return call_model(model, state, stamp, wanted)
