"""One call of the model: lay it out, make it, and check what comes back."""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from fdecode.core.cache import Cache, as_memory
from fdecode.core.errors import DecodeError
from fdecode.core.feed import build_inputs
from fdecode.core.frame import Frame, from_scratch, plan
from fdecode.core.model import Model
from fdecode.core.record import Record
from fdecode.core.shapes import take_columns
from fdecode.core.source import encode, encode_again
from fdecode.core.state import State
from fdecode.core.tracing import is_traced
from fdecode.core.tree import evolve, mark_varying
from fdecode.core.turns import opening_of
from fdecode.core.weights import Stamp


def call_model(
    model: Model, state: State, stamp: Stamp, wanted: Int[Tensor, "batch wanted"] | None
) -> tuple[Float[Tensor, "batch wanted vocab"], State]:
    """The logits at each row's `wanted` indices (its last, if None), and the state with its new cache and record."""
    if state.cache is None:
        state = encode_again(model, state, stamp)
        if torch.compiler.is_compiling():
            state = _for_few_graphs(state)
    first_wanted = None if wanted is None else wanted[:, 0]
    frame = plan(model, state, first_wanted)
    if frame.memory is None and _has_stray_placeholder(model, state):
        _, opened = call_model(model, opening_of(state), stamp, None)
        frame = plan(model, evolve(state, cache=opened.cache and evolve(opened.cache, pending=None)), first_wanted)
    length = state.length
    if wanted is None and not frame.in_step:
        wanted = length[:, None] - 1
    logits, cache, observed = _call(model, state, frame, wanted)
    if (memory := as_memory(cache, frame.mask, model.cache_length_axis)) is not None:
        # A model may finish setting up its weights in its first call, as RWKV does.
        stamp = model.weights.stamp() if frame.memory is None else stamp
        cache = Cache(
            memory,
            frame.mask,
            length,
            () if frame.in_step else None,
            stamp,
            model.signature.left_padding,
            model.differentiable,
        )
    if observed:
        real = (frame.index >= 0) & (frame.index < length[:, None])
        state = evolve(state, record=evolve(state.record, **observed, positions=frame.index.where(real, -1)))
    return logits, evolve(state, cache=cache)


def call_uncached(
    model: Model, state: State, wanted: Int[Tensor, "batch wanted"]
) -> Float[Tensor, "batch wanted vocab"]:
    """The same logits from a pass over everything, the encoder included, that reads no cache and keeps none."""
    stamp, state = model.weights.stamp(), evolve(state, cache=None, record=Record())
    source = state.prompt.source
    state = encode(model, state, stamp) if source and source.stamp else encode_again(model, state, stamp)
    if _has_stray_placeholder(model, state):
        return call_model(model, state, stamp, wanted)[0]
    # With padding on the right no query is fully masked, which could put NaN into a gradient.
    frame = from_scratch(model, state, left_padding=False)
    return _call(model, state, frame, wanted, **{"use_cache": False} if "use_cache" in model.signature else {})[0]


def _for_few_graphs(state: State) -> State:
    """A size of 1 is compiled apart from all others, so a one-token prompt gets a column of padding."""
    prompt = state.prompt
    if prompt.source is None and prompt.ids.shape[1] == 1:
        ids = torch.cat([state.pad.expand_as(prompt.ids), prompt.ids], dim=1)
        prompt = evolve(prompt, ids=ids, types={name: types.repeat(1, 2) for name, types in prompt.types.items()})
        mark_varying((prompt.ids, prompt.types))
    return evolve(state, prompt=prompt)


def _has_stray_placeholder(model: Model, state: State) -> bool:
    """A later token that happens to be a placeholder must not run beside the media, which would be put in its place."""
    block = state.prompt.block
    if block is None or not state.prompt.media or is_traced():
        return False
    later = state.ids[state.mask & (state.mask.cumsum(1) > block[:, None])]
    return bool(torch.isin(later, later.new_tensor(model.signature.placeholder_ids)).any())


def _call(
    model: Model, state: State, frame: Frame, wanted: Int[Tensor, "batch wanted"] | None, **flags: bool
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
    logits, cache, observed = _unpack(
        model.fn(*arguments, **inputs, **flags), state.batch_size, needed, model.vocab_size
    )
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
