"""Run the drafts of many states in one model call."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fdecode.core.base.convert import TensorLike
from fdecode.core.base.errors import DecodeError
from fdecode.core.base.pytrees import evolve
from fdecode.core.base.shapes import common_prefix
from fdecode.core.base.tracing import require_values
from fdecode.core.base.transfers import mirrored, send
from fdecode.core.forward.dispatch import run_model
from fdecode.core.forward.each import change_earlier_tokens, wanted_after
from fdecode.core.forward.forward import check_pair, stamp, without_stale_logits
from fdecode.core.model.model import Model, check_model
from fdecode.core.model.weights import WeightsVersion
from fdecode.core.ops.append import append_untrimmed, as_block
from fdecode.core.ops.rows import select_rows
from fdecode.core.state.host import host_copies, host_copy
from fdecode.core.state.record import of_layers, only_inputs, with_recorded
from fdecode.core.state.routing import forget_routing
from fdecode.core.state.state import Result, State, zero_finished


@dataclass(frozen=True, eq=False)
class Checked:
    """What `forward_drafts` has found of one state's drafts.

    >>> (checked,) = fd.extend.forward_drafts(counter, [fd.init(counter, [[0]], max_new_tokens=4)], [[[1, 7]]])
    >>> checked.logits[checked.places[0]].argmax(-1).tolist()
    [1, 2, 8]

    Attributes:
        start: The state, as from `forward`.
        end: Its rows after their drafts, with no stop and no tracks, and with the record of the call.
        counts: On the host, how many tokens of each draft ran. A row takes none after an eos or past its budget.
        logits: `[places, vocab]`. Short drafts take no room in it.
        places: On the host, `[batch, n + 1]`: the row of `logits` after 0, 1, ... n tokens. Ignore the first column,
            since `start` has those logits, and any that are past a row's count.
        hidden_states: For each of the `layers`, those of the tokens that ran, as in a `Record`.
        positions: The index of each of those tokens within its row, or -1. None if there are none.
    """

    start: State
    end: State
    counts: Int[Tensor, "batch"]
    logits: Float[Tensor, "_places _vocab"]
    places: Int[Tensor, "batch _n"]
    hidden_states: tuple[Float[Tensor, "..."], ...] = ()
    positions: Int[Tensor, "batch _query"] | None = None

    def kept_by(self, state: State, rows: TensorLike | None = None) -> State:
        """`state`, which has gone on from these `rows` of `start`, with the cache of what it took of their drafts."""
        end = self.end if rows is None else select_rows(self.end, rows, keep_keys=True)
        same = common_prefix(end.new_ids, state.new_ids, end.new_length.minimum(state.new_length))
        # A drafted token that has ended its row has run, which in plain decoding it never does.
        state = _with_cache_of(state, end, (state.prompt.length + same).minimum(state.length - 1))
        if (routing := state.record.routing) is None:
            return state
        width = int(host_copy(state).length.max()) - 1
        return evolve(state, record=evolve(state.record, routing=routing[:, :width]))


def forward_drafts(
    model: Model, states: Sequence[State], drafts: Sequence[TensorLike], layers: Sequence[tuple[int, ...]] | None = None
) -> list[Checked]:
    """The logits after each token of each state's `[batch, n]` drafts, from one call if the model is packed.

    A row's draft ends at its first -1. For each state, `layers` may name hidden states to keep. Drafts that would
    rescale a RoPE or switch an adapter on are left out, since each of their tokens would need a call of its own.

    >>> states = [fd.init(counter, [[start]], max_new_tokens=4) for start in (0, 5)]
    >>> [each.counts.tolist() for each in fd.extend.forward_drafts(counter, states, [[[1, 2]], [[6, -1]]])]
    [[2], [1]]
    """
    check_model(model)
    layers, version = layers or [()] * len(states), model.weights.version()
    if not len(states) == len(drafts) == len(layers):
        raise DecodeError(f"Give `drafts`, and any `layers`, for each of the {len(states)} states.")
    states = [without_stale_logits(state, check_pair(model, state, version)) for state in states]
    ends = [_after_drafts(model, *each) for each in zip(states, drafts, layers, strict=True)]
    known = host_copies([*states, *ends])
    lengths = [_lengths(start, end) for start, end in zip(known, known[len(states) :], strict=False)]
    wanted: dict[int, Int[Tensor, "_ _"] | None] = {}
    for index, (state, own) in enumerate(zip(states, lengths, strict=True)):
        if own.shape[1] > 1 and change_earlier_tokens(model, state, ends[index], send(own, state.device)):
            ends[index], lengths[index] = _after_drafts(model, state, own[:, :0], layers[index]), own[:, :1]
        if lengths[index].shape[1] > 1:
            wanted[index] = mirrored(wanted_after(own, has_first=state.logits is not None), state.device)
        elif state.logits is None and state.batch_size:
            wanted[index] = None
    ran = run_model(model, [ends[index] for index in wanted], version, [*wanted.values()]) if wanted else []
    results = dict(zip(wanted, ran, strict=True))
    return [
        _checked(state, results.get(index), lengths[index], layers[index], version)
        for index, state in enumerate(states)
    ]


def _after_drafts(model: Model, state: State, drafts: TensorLike, layers: tuple[int, ...]) -> State:
    """The state that runs. A row that ends on the way needs logits until then, so it counts as live."""
    require_values(state.new_length, "Checking drafts")
    record, (tokens, _) = only_inputs(state.record, state.record.kinds), as_block(state, drafts, None)
    if layers and "output_hidden_states" not in model.signature:
        raise DecodeError("The drafter reads hidden states, but this model takes no `output_hidden_states`.")
    if layers and "hidden_states" not in record.kinds:
        record = evolve(record, kinds=record.kinds | {"hidden_states"}, layers=layers)
    end = evolve(state, stop=None, record=record)
    if not tokens.numel():
        return end
    return evolve(append_untrimmed(end, tokens, (tokens >= 0).cumprod(1).bool()), finish_reason=state.finish_reason)


def _lengths(start: State, end: State) -> Int[Tensor, "batch _n"]:
    """Of each row, after 0, 1, ... tokens of the longest draft."""
    first, last = start.length[:, None], end.length[:, None]
    longest = max((last - first).flatten().tolist(), default=0)
    return (first + torch.arange(longest + 1, device="cpu")).minimum(last)


def _checked(
    state: State,
    result: Result | None,
    lengths: Int[Tensor, "batch _n"],
    layers: tuple[int, ...],
    version: WeightsVersion,
) -> Checked:
    counts, in_order = lengths[:, -1] - lengths[:, 0], torch.arange(lengths.numel(), device="cpu").view_as(lengths)
    if result is None:
        logits = torch.zeros(0, state.vocab_size, device=state.device) if state.logits is None else state.logits
        return Checked(evolve(state, logits=logits), state, counts, logits, in_order)
    assert result.logits is not None
    end, logits, places = result.state, result.logits.flatten(0, -2), result.places
    places, has_drafts = in_order if places is None else places, lengths.shape[1] > 1
    start = evolve(state, prompt=end.prompt, cache=end.cache, record=with_recorded(state.record, end.record))
    start = _with_cache_of(start, end, state.length) if has_drafts else start
    if state.logits is None:
        first = logits.index_select(0, send(places[:, 0], logits.device)) if has_drafts else logits
        start = evolve(start, logits=zero_finished(first, state), logits_version=stamp(start, version))
    if not layers or (hidden := end.record.hidden_states) is None:
        return Checked(start, end, counts, logits, places)
    hidden = hidden if end.record.layers else of_layers(hidden, layers)
    return Checked(start, end, counts, logits, places, hidden, end.record.positions)


def _with_cache_of(state: State, end: State, length: Int[Tensor, "batch"]) -> State:
    """The state with what the call has computed for each row's first `length` tokens."""
    record = forget_routing(evolve(state.record, routing=end.record.routing), length)
    return evolve(state, record=record, cache=end.cache and end.cache.forget_after(length))
