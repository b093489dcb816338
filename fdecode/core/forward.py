"""Run the model."""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from fdecode.core.cache import Cache, as_memory
from fdecode.core.convert import TensorLike
from fdecode.core.edit import append, as_columns
from fdecode.core.errors import DecodeError
from fdecode.core.feed import build_inputs
from fdecode.core.frame import Frame, plan
from fdecode.core.model import Model, check_model
from fdecode.core.record import Record
from fdecode.core.shapes import take_columns
from fdecode.core.source import encode_again
from fdecode.core.state import State, check_state
from fdecode.core.tracing import is_traced, on_host
from fdecode.core.tree import evolve
from fdecode.core.turns import opening_of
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
    return _with_logits(state, logits[:, 0])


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
    if not on_host(logits) or state.finish_reason.any():
        logits = logits.masked_fill(state.finished[:, None], 0)
    return evolve(state, logits=logits)


def _run(
    model: Model, state: State, stamp: Stamp, wanted: Int[Tensor, "batch wanted"] | None
) -> tuple[Float[Tensor, "batch wanted vocab"], State]:
    """One model call: the logits at each row's `wanted` indices (its last, if None), and the state with its cache."""
    with torch.no_grad():
        if state.cache is None:
            state = encode_again(model, state, stamp)
        first_wanted = None if wanted is None else wanted[:, 0]
        frame = plan(model, state, first_wanted)
        if frame.memory is None and _has_stray_placeholder(model, state):
            _, opened = _run(model, opening_of(state), stamp, None)
            frame = plan(model, evolve(state, cache=opened.cache and evolve(opened.cache, pending=None)), first_wanted)
        length = state.length
        if wanted is None and not frame.in_step:
            wanted = length[:, None] - 1
        logits, cache, observed = _call(model, state, frame, wanted)
    if (memory := as_memory(cache, frame.mask, model.cache_length_axis)) is not None:
        # A model may finish setting up its weights in its first call, as RWKV does.
        stamp = model.weights.stamp() if frame.memory is None else stamp
        cache = Cache(memory, frame.mask, length, () if frame.in_step else None, stamp, model.signature.left_padding)
    if observed:
        real = (frame.index >= 0) & (frame.index < length[:, None])
        state = evolve(state, record=evolve(state.record, **observed, positions=frame.index.where(real, -1)))
    return logits, evolve(state, cache=cache)


def _has_stray_placeholder(model: Model, state: State) -> bool:
    """A later token that happens to be a placeholder must not run beside the media, which would be put in its place."""
    block = state.prompt.block
    if block is None or not state.prompt.media or is_traced():
        return False
    later = state.ids[state.mask & (state.mask.cumsum(1) > block[:, None])]
    return bool(torch.isin(later, later.new_tensor(model.signature.placeholder_ids)).any())


def _call(
    model: Model, state: State, frame: Frame, wanted: Int[Tensor, "batch wanted"] | None
) -> tuple[Float[Tensor, "batch wanted vocab"], Any, dict[str, Any]]:
    arguments, inputs = build_inputs(model, state, frame)
    fed = frame.index.shape[1]
    # Columns are counted back from the last, since a model may return only the last few.
    back = None if wanted is None else (frame.index[:, -1:] - wanted).clamp(0, fed - 1)
    deepest = 0 if back is None else fed - 1 if is_traced() else int(back.max())
    needed = deepest + 1
    if "rewindable" in model.signature:
        inputs["rewindable"] = 0 if back is None else needed
    if "logits_to_keep" in model.signature:
        inputs["logits_to_keep"] = needed
        if back is not None and not is_traced() and deepest > back.numel():  # a few columns, far apart
            columns, order = (fed - 1 - back).unique(return_inverse=True)
            inputs["logits_to_keep"], needed, back = columns, len(columns), len(columns) - 1 - order
    logits, cache, observed = _unpack(model.fn(*arguments, **inputs), state.batch_size, needed, model.vocab_size)
    if back is not None:
        logits = take_columns(logits, logits.shape[1] - 1 - back.to(logits.device))
    elif logits.shape[1] > 1:
        logits = logits[:, -1:].clone()  # a view would keep every column alive
    if logits.dtype is not torch.float32 or logits.device != model.device:
        logits = logits.to(model.device, torch.promote_types(logits.dtype, torch.float32))
    return logits, cache, observed


def _unpack(
    outputs: Any, batch: int, needed: int, vocab_size: int
) -> tuple[Shaped[Tensor, "batch columns vocab"], Any, dict[str, Any]]:
    if not isinstance(outputs, tuple) or len(outputs) not in (2, 3) or not isinstance(outputs[0], Tensor):
        raise DecodeError(f"The model's `fn` must return (logits, cache), got {type(outputs).__name__}.")
    shape = outputs[0].shape
    if len(shape) != 3 or shape[0] != batch or shape[1] < needed or shape[2] != vocab_size:
        raise DecodeError(
            f"The model must return logits of shape [batch={batch}, length, vocab_size={vocab_size}], with a column "
            f"for each token that it is given; got {list(shape)}."
        )
    return outputs[0], outputs[1], outputs[2] if len(outputs) == 3 else {}
