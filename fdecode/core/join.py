"""Join states into one batch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from fdecode.core.cache import Cache, Memory
from fdecode.core.errors import DecodeError
from fdecode.core.media import Media
from fdecode.core.prompt import Prompt, Source
from fdecode.core.record import Record
from fdecode.core.shapes import last_columns, stack_padded
from fdecode.core.state import State, check_state
from fdecode.core.tree import evolve, tensors_in


def concat_rows(states: Iterable[State]) -> State:
    """The rows of all the states, whatever their lengths, with their keys and caches.

    The states must come from one model, with the same eos ids, stop, record and kinds of input. The result has a cache
    only if they all have one, and logits likewise, so run `forward` on a new state before it joins a running one.

    >>> parts = [fd.init(counter, prompt, max_new_tokens=1) for prompt in ([1, 2], [3])]
    >>> fd.concat_rows(parts).mask.tolist()
    [[True, True], [False, True]]
    """
    states = [] if isinstance(states, State) else list(states)
    if not states:
        raise DecodeError("`states` must be a list of one or more states.")
    for state in states:
        check_state(state)
    states = [state for state in states if state.batch_size] or states[:1]
    first = states[0]
    if len(states) == 1:
        return first
    _check_alike(states)
    pad = int(first.pad)
    return evolve(
        first,
        **{name: _joined(states, name) for name in ("new_length", "max_new_tokens", "finish_reason", "key", "extras")},
        new_ids=_joined(states, "new_ids", filler=pad),
        logits=_joined(states, "logits"),
        prompt=_joined_prompt([state.prompt for state in states], pad),
        record=_joined_record([state.record for state in states]),
        cache=_joined_cache([state.cache for state in states]),
    )


def _check_alike(states: Sequence[State]) -> None:
    aspects: dict[str, Callable[[State], Any]] = {
        "model": lambda state: (state.limits, state.vocab_size, state.prompt.source is None, state.pad.device),
        "eos or pad ids": lambda state: (state.endings.nonzero().tolist(), int(state.pad)),
        "`stop`": lambda state: state.stop,
        "`record`": lambda state: state.record.kinds,
        "`extras`": lambda state: {name: tensor.shape[1:] for name, tensor in state.extras.items()},
        "token types": lambda state: state.prompt.types.keys(),
        "other inputs": lambda state: (
            state.prompt.options,
            state.prompt.inputs.keys(),
            state.prompt.positions is None,
        ),
        "kind of encoder input": lambda state: state.prompt.source and state.prompt.source.inputs.keys(),
    }
    for name, aspect in aspects.items():
        if any(aspect(state) != aspect(states[0]) for state in states[1:]):
            raise DecodeError(f"`states` differ in their {name}, so they cannot share a batch.")
    stamps = [state.cache.stamp for state in states if state.cache is not None]
    if not all(stamp.matches(stamps[0]) for stamp in stamps):
        raise DecodeError("`states` hold caches of different weights, so they cannot share a batch.")


def _joined(nodes: Sequence[Any], name: str, **padding: Any) -> Any:
    """One field of all the nodes, padded and joined tensor by tensor. None unless they all have it."""
    values = [getattr(node, name) for node in nodes]
    if any(value is None for value in values):
        return None

    def join(*leaves: Any) -> Any:
        return stack_padded(leaves, **padding) if isinstance(leaves[0], Tensor) else leaves[0]

    return _pytree.tree_map(join, *values)


def _joined_record(records: Sequence[Record]) -> Record:
    # A forward's columns end together; new tokens and an encoder's columns start together.
    last = ("hidden_states", "attentions", "cross_attentions")
    first = ("raw_logprobs", "processed_logprobs", "encoder_hidden_states", "encoder_attentions")
    fields = {name: _joined(records, name, left=name in last) for name in (*first, *last)}
    return Record(records[0].kinds, **fields, positions=_joined(records, "positions", left=True, filler=-1))


def _joined_prompt(prompts: Sequence[Prompt], pad: int) -> Prompt:
    length = _joined(prompts, "length")
    prompts = [_with_parts_of(prompts, prompt) for prompt in prompts]
    names = {name for prompt in prompts for name in prompt.media}
    return evolve(
        prompts[0],
        **{
            name: _joined(prompts, name) for name in ("new_types", "embeds", "embedded", "positions", "block", "inputs")
        },
        ids=_joined(prompts, "ids", left=True, filler=pad),
        types=_joined(prompts, "types", left=True),
        length=length,
        origin=torch.arange(len(length), device=length.device),
        media={name: _joined_media(prompts, name) for name in sorted(names)},
        source=prompts[0].source and _joined_source([prompt.source for prompt in prompts]),
    )


def _with_parts_of(others: Sequence[Prompt], prompt: Prompt) -> Prompt:
    """The prompt with an empty form of each optional part that another has."""
    nothing = torch.zeros_like(prompt.length)
    for other in others:
        if prompt.embeds is None and other.embeds is not None:
            embeds = other.embeds.new_zeros(len(nothing), 1, other.embeds.shape[2])
            prompt = evolve(prompt, embeds=embeds, embedded=nothing)
        if prompt.block is None and other.block is not None:
            prompt = evolve(prompt, block=nothing)
        if prompt.positions is not None and other.positions is not None:
            steps = torch.arange(1, max(other.positions.shape[1] - prompt.positions.shape[1], 0) + 1)
            later = prompt.positions[:, -1:] + steps.to(nothing.device)[:, None]
            prompt = evolve(prompt, positions=torch.cat([prompt.positions, later], dim=1))
    return prompt


def _joined_media(prompts: Sequence[Prompt], name: str) -> Media:
    present = [prompt.media[name] for prompt in prompts if name in prompt.media]
    if len({media.values.shape[1:] for media in present}) > 1:
        raise DecodeError(f"`states` hold `{name}` of different shapes, so they cannot share a batch.")
    empty = partial(Media, present[0].values[:0])
    parts = [prompt.media.get(name) or empty(torch.zeros_like(prompt.length)) for prompt in prompts]
    return Media(_joined(parts, "values"), _joined(parts, "counts"))


def _joined_source(sources: Sequence[Any]) -> Source:
    lengths = {tensors_in(source.outputs)[0].shape[1] for source in sources}
    if len(lengths) > 1 and "attention_mask" not in sources[0].inputs:
        raise DecodeError(
            "`states` have encoder outputs of different lengths. Give each an `attention_mask` in `init`."
        )
    if len({source.stamp for source in sources}) > 1:
        raise DecodeError("`states` were encoded by different weights, so they cannot share a batch.")
    return Source(_joined(sources, "inputs"), _joined(sources, "outputs"), sources[0].stamp)


def _joined_cache(caches: Sequence[Any]) -> Cache | None:
    if any(cache is None for cache in caches):
        return None
    seen = torch.cat([cache.seen for cache in caches])
    if not caches[0].left_padding:  # all rows must start at the first column, and so keep equally many
        seen = seen.clamp(max=seen.min())
    width, parts = int(seen.max()), seen.split([len(cache.seen) for cache in caches])
    with torch.set_grad_enabled(torch.is_grad_enabled() and any(cache.differentiable for cache in caches)):
        memories = [_fitted(cache, kept.tolist(), width) for cache, kept in zip(caches, parts, strict=True)]
        if not width or memories[0] is None or any(memory is None for memory in memories):
            return None
        memory = memories[0].join(memories[1:])
    return memory and evolve(
        caches[0], memory=memory, mask=last_columns(seen, width), seen=seen, pending=None, rows=None
    )


def _fitted(cache: Cache, kept: list[int], new_width: int) -> Memory | None:
    width = cache.mask.shape[1]
    back = [filled - count for filled, count in zip(cache.mask.sum(1).tolist(), kept, strict=True)]
    if max(back) > cache.memory.reach(width) or (memory := cache.selected_memory()) is None:
        return None
    return memory.crop(back, width, new_width) or (memory if width == new_width and not any(back) else None)
