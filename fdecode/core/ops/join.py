"""Join states into one batch."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from fdecode.core.base.errors import DecodeError
from fdecode.core.base.pytrees import evolve, tensors_in
from fdecode.core.base.shapes import stack_padded
from fdecode.core.base.torch_internals import PyTree, tree_map
from fdecode.core.cache.cache import join_or_blank
from fdecode.core.model.weights import WeightsVersion
from fdecode.core.state import per_token
from fdecode.core.state.embeds import embedding_size
from fdecode.core.state.media import Media
from fdecode.core.state.prompt import EncoderState, Prompt
from fdecode.core.state.record import Record
from fdecode.core.state.state import State, check_state


def concat_rows(states: Iterable[State]) -> State:
    """The rows of all the states, whatever their lengths, with their keys and caches.

    The states must come from one model, with the same eos ids, stop, record and kinds of input. Their tracks must
    agree in names and shapes, and the first state's functions go on. The result has logits only if they all have.
    A state with no cache costs the others theirs only if that holds more than the keys and values of self-attention;
    then run `forward` on it first.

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
    states = _ready_for_media(states)
    _check_alike(states)
    pad, version = int(first.pad), next((each.logits_version for each in states if each.logits_version), None)
    logits = _joined(states, "logits") if all(_agree(version, each.logits_version) for each in states) else None
    return evolve(
        first,
        **{name: _joined(states, name) for name in ("new_length", "max_new_tokens", "finish_reason", "key", "extras")},
        new_ids=_joined(states, "new_ids", filler=pad),
        logits=logits,
        logits_version=None if logits is None else version,
        prompt=_joined_prompt([state.prompt for state in states], pad),
        record=_joined_record(states),
        cache=join_or_blank([state.cache for state in states], [state.batch_size for state in states]),
    )


def _agree(first: WeightsVersion | None, second: WeightsVersion | None) -> bool:
    """Whether one version can stand for what was computed under both."""
    return first is None or second is None or second.gives_same_logits(first)


def _ready_for_media(states: list[State]) -> list[State]:
    """If some have types that mark media or positions with several axes, the others get those of plain text."""
    prompts = [state.prompt for state in states]
    marks = {name for prompt in prompts for name in prompt.types if name != "token_type_ids"}
    axes = max(1 if prompt.positions is None else prompt.positions.shape[2] for prompt in prompts)

    def ready(prompt: Prompt) -> Prompt:
        batch, width = prompt.ids.shape
        prompt = evolve(prompt, types={name: prompt.ids.new_zeros(batch, width + 1) for name in marks} | prompt.types)
        lacks_positions = prompt.positions is None and axes > 1
        return evolve(prompt, positions=prompt.ids.new_zeros(batch, 1, axes)) if lacks_positions else prompt

    return [evolve(state, prompt=ready(state.prompt)) for state in states] if marks or axes > 1 else states


def _check_alike(states: Sequence[State]) -> None:
    aspects: dict[str, Callable[[State], object]] = {
        "model": lambda state: (state.limits, state.vocab_size, state.prompt.encoder is None, state.pad.device),
        "eos or pad ids": lambda state: (state.endings.nonzero().tolist(), int(state.pad)),
        "`stop`": lambda state: state.stop,
        "`track`": lambda state: {
            entry: state.record.per_token[entry].shape[2:] for each in state.record.trackers for entry in each.entries
        },
        "`record`": lambda state: (state.record.kinds, state.record.mixture),
        "`extras`": lambda state: {name: tensor.shape[1:] for name, tensor in state.extras.items()},
        "use of `tokens_only`": lambda state: state.prompt.stripped,
        "token types": lambda state: state.prompt.types.keys(),
        "other inputs": lambda state: (state.prompt.options, state.prompt.inputs.keys()),
        "use of `position_ids`": lambda state: state.prompt.positions is None,
        "kind of encoder input": lambda state: state.prompt.encoder and state.prompt.encoder.inputs.keys(),
    }
    for name, aspect in aspects.items():
        expected = aspect(states[0])
        if any(aspect(state) != expected for state in states[1:]):
            raise DecodeError(f"`states` differ in their {name}, so they cannot share a batch.")
    if len({embedding_size(state) for state in states} - {None}) > 1:
        raise DecodeError("`states` hold embeddings of different sizes, so they cannot share a batch.")
    versions = [state.cache.version for state in states if state.cache is not None]
    if not all(version.matches(versions[0]) for version in versions):
        raise DecodeError("`states` hold caches of different weights, so they cannot share a batch.")


def _joined(nodes: Sequence[object], name: str, left: bool = False, filler: int = 0) -> PyTree:
    """One field of all the nodes, padded and joined tensor by tensor. None unless they all have it."""
    values = [getattr(node, name) for node in nodes]
    if any(value is None for value in values):
        return None

    def join(*leaves: PyTree) -> PyTree:
        return stack_padded(leaves, left=left, filler=filler) if isinstance(leaves[0], Tensor) else leaves[0]

    return tree_map(join, *values)


def _joined_record(states: Sequence[State]) -> Record:
    records = [state.record for state in states]
    values = per_token.joined([record.per_token for record in records], [state.new_ids.shape for state in states])
    # The tokens of the last `forward` are right-aligned, and an encoder's are left-aligned.
    last, first = ("hidden_states", "attentions", "cross_attentions"), ("encoder_hidden_states", "encoder_attentions")
    fields = {name: _joined(records, name, left=name in last) for name in (*first, *last, "support", "routing")}
    if (some := next((each.embeds for each in records if each.embeds is not None), None)) is not None:
        own = (
            some.new_zeros(state.batch_size, 1, 1) if state.record.embeds is None else state.record.embeds
            for state in states
        )
        fields["embeds"] = stack_padded(list(own))
    return evolve(records[0], **fields, per_token=values, positions=_joined(records, "positions", left=True, filler=-1))


def _joined_prompt(prompts: Sequence[Prompt], pad: int) -> Prompt:
    length = _joined(prompts, "length")
    prompts = list(_with_optional_parts(prompts))
    return evolve(
        prompts[0],
        **{name: _joined(prompts, name) for name in ("embeds", "embeds_length", "positions", "block_length", "inputs")},
        embeds_index=_joined(prompts, "embeds_index", filler=-1),
        ids=_joined(prompts, "ids", left=True, filler=pad),
        types=_joined(prompts, "types", left=True),
        length=length,
        origin=torch.arange(len(length), device=length.device),
        media=_joined_media(prompts),
        encoder=prompts[0].encoder and _joined_encoder([prompt.encoder for prompt in prompts if prompt.encoder]),
    )


def _with_optional_parts(prompts: Sequence[Prompt]) -> Iterator[Prompt]:
    """The prompts, each given empty embeddings, a block length or longer positions if another has those."""
    embeds = next((prompt.embeds for prompt in prompts if prompt.embeds is not None), None)
    has_blocks = any(prompt.block_length is not None for prompt in prompts)
    located = max(0 if prompt.positions is None else prompt.positions.shape[1] for prompt in prompts)
    for prompt in prompts:
        nothing = torch.zeros_like(prompt.length)
        if prompt.embeds is None and embeds is not None:
            blank = embeds.new_zeros(len(nothing), 1, embeds.shape[2])
            prompt = evolve(prompt, embeds=blank, embeds_index=nothing[:, None] - 1, embeds_length=nothing)
        if prompt.block_length is None and has_blocks:
            prompt = evolve(prompt, block_length=nothing)
        if prompt.positions is not None:
            index = torch.arange(located, device=nothing.device).expand(len(nothing), -1)
            prompt = evolve(prompt, positions=prompt.positions_of(index))
        yield prompt


def _joined_media(prompts: Sequence[Prompt]) -> tuple[Media, ...]:
    if not any(prompt.media for prompt in prompts):
        return ()
    return tuple(media for prompt in prompts for media in prompt.media or (Media(),) * len(prompt.length))


def _joined_encoder(encoders: Sequence[EncoderState]) -> EncoderState:
    lengths = {tensors_in(encoder.outputs)[0].shape[1] for encoder in encoders}
    if len(lengths) > 1 and "attention_mask" not in encoders[0].inputs:
        raise DecodeError("`states` have encoder outputs of different lengths. Give `init` their `attention_mask`.")
    first, *others = (encoder.version for encoder in encoders)
    if not all(first.matches(other) if first and other else first is other for other in others):
        raise DecodeError("`states` were encoded by different weights, so they cannot share a batch.")
    must_rerun = any(each.must_rerun or not _agree(first, each.version) for each in encoders)
    return EncoderState(_joined(encoders, "inputs"), _joined(encoders, "outputs"), first, must_rerun)
