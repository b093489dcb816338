"""Run a state's rows without their cache, and up to the output layer, so that logits can be had a slice at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from fdecode.core.base.pytrees import evolve, map_tensors
from fdecode.core.base.transfers import send
from fdecode.core.forward.activated import scoring_passes
from fdecode.core.forward.blocks import blocks_of, run_blocks
from fdecode.core.forward.capability import capability_of, is_packed
from fdecode.core.forward.encoder import encode, ensure_encoded
from fdecode.core.forward.located import located
from fdecode.core.forward.members import combined_logits, members_of
from fdecode.core.forward.model_inputs import as_logits
from fdecode.core.forward.packed import call as packed
from fdecode.core.forward.padded import call as padded
from fdecode.core.forward.padded.turns import turns_of
from fdecode.core.forward.rescaled import scales_at, tokens_by_scale
from fdecode.core.model.model import Batching, Head, Model, Prediction, amend
from fdecode.core.model.weights import WeightsVersion
from fdecode.core.ops.rows import select_rows
from fdecode.core.ops.turns import first_tokens
from fdecode.core.state.prompt import Prompt
from fdecode.core.state.record import Record, only_inputs
from fdecode.core.state.state import State

Places: TypeAlias = Int[Tensor, "_"]
"""Among the flattened `[batch, n]` tokens that are scored."""

Predictor: TypeAlias = Callable[[], Prediction]

Pass: TypeAlias = Callable[[Sequence[Places]], list[Predictor]]
"""A finished pass. It takes all the slices at once, so that the backward pass gathers their gradients once."""


class Targets(NamedTuple):
    """The tokens to score."""

    at: Int[Tensor, "batch n"]  # the index of each within its row
    mask: Bool[Tensor, "batch n"]
    length: Int[Tensor, "batch n"]  # of its row when it is scored, by which a RoPE may be rescaled


class _Part(NamedTuple):
    """A pass over some of the rows, for some of their tokens."""

    run: Pass
    rows: Int[Tensor, "rows"]
    mask: Bool[Tensor, "rows n"]


def run_pass(model: Model, state: State, targets: Targets) -> Pass:
    """That is one model call, unless an activated adapter or a rescaled RoPE makes later tokens change earlier ones."""
    passes = scoring_passes(model, state, targets.at, targets.mask)
    parts = [part for rows, mask in passes for part in _by_scale(model, rows, targets._replace(mask=mask))]
    is_whole = len(parts) == 1 and len(parts[0].rows) == state.batch_size
    return parts[0].run if is_whole else _joined(parts, targets.at)


def pass_for_nothing(model: Model, state: State) -> Prediction:
    """A prediction for no tokens. A prompt runs anyway, for the shapes, and since other ranks may wait for this one."""
    zero = torch.zeros(1, dtype=torch.long, device=state.device)
    if state.batch_size:
        own = select_rows(evolve(state, cache=None, record=Record()), zero)
        own = first_tokens(own, own.prompt.length)
    elif state.prompt.encoder is None and not state.prompt.inputs:
        rows = dict.fromkeys(("new_length", "max_new_tokens", "finish_reason"), zero) | {"new_ids": zero[None, :0]}
        own = evolve(
            state,
            **rows,
            key=zero.expand(1, 2),
            prompt=Prompt(zero[None], zero + 1, zero),
            record=Record(),
            extras={},
            logits=None,
            cache=None,
        )
    else:
        return Prediction(torch.zeros(0, model.vocab_size, device=model.device))
    (predictor,) = _uncached(model, own, own.length[:, None] - 1, own.length)([zero])
    return map_tensors(lambda each: each[:0], predictor())


def _by_scale(model: Model, state: State, targets: Targets) -> Iterator[_Part]:
    """If a RoPE is rescaled, each scale has a pass over the rows as long as they then were."""

    def wanted(state: State, at: Int[Tensor, "rows n"]) -> Int[Tensor, "rows n"]:
        return (at.minimum(state.length[:, None]) - 1).clamp(min=0)

    if scales_at(model, state, state.length[:, None]) is None:
        ends = (state.length - 1) * targets.mask.any(1)  # nothing follows a row's last token, so that need not run
        rows = torch.arange(state.batch_size, device=state.device)
        yield _Part(_uncached(model, state, wanted(state, targets.at), ends), rows, targets.mask)
        return
    for mask in tokens_by_scale(model, state, targets.length, targets.mask):
        rows = mask.any(1).nonzero()[:, 0]
        own = first_tokens(select_rows(state, rows), (targets.length * mask)[rows].amax(1))
        yield _Part(_uncached(model, own, wanted(own, targets.at[rows]), own.length), rows, mask[rows])


def _uncached(model: Model, state: State, wanted: Int[Tensor, "batch n"], ends: Int[Tensor, "batch"]) -> Pass:
    """Run everything but the output layer, the encoder included. Tokens past the rows' `ends` may be left out."""
    if model.parts.live is not None and model.parts.dtype is not None:
        model = model.parts.live.source  # a live model scores by its module, in that one's own type
    version, state = model.weights.version(), evolve(state, cache=None, record=only_inputs(state.record))
    if model.parts.combination is not None:
        return _combined(model, [_uncached(*each[:2], wanted, ends) for each in members_of(model, state, version)])
    state, encoder = located(model, state), state.prompt.encoder
    state = encode(model, state) if encoder and encoder.version else ensure_encoded(model, state, version)
    state = _with_shared_blocks(model, state, version, wanted)
    if is_packed(capability := capability_of(model, keeps_cache=False), state):
        return _from_head(model, *packed.run_to_head(model, capability, state, version, wanted, ends.tolist()))
    if turns := turns_of(model, state):
        groups, every = [wanted.new_tensor(rows) for rows in turns.groups], torch.ones_like(wanted, dtype=torch.bool)
        runs = (_uncached(turns.model, select_rows(state, rows), wanted[rows], ends[rows]) for rows in groups)
        return _joined([_Part(run, rows, every[rows]) for run, rows in zip(runs, groups, strict=True)], wanted)
    defers_head = capability.batching > Batching.WHOLE
    return _from_head(model, *padded.run_to_head(model, state, version, wanted, defers_head=defers_head))


def _with_shared_blocks(model: Model, state: State, version: WeightsVersion, wanted: Int[Tensor, "batch n"]) -> State:
    """The state with its media in its cache, if rows share them and the rest of the pass can then be packed."""
    if not state.prompt.media or (capability := capability_of(model)).batching is not Batching.PACKED:
        return state
    recurrence, blocks = capability.packing.recurrence, blocks_of(model, capability, state, wanted)
    if blocks is None or not blocks.are_shared or (recurrence is not None and not recurrence.resumes):
        return state
    cached = run_blocks(amend(model, differentiable=torch.is_grad_enabled()), state, version, blocks).state
    return cached if is_packed(capability, cached) else state


def _from_head(model: Model, head: Head, tokens: Int[Tensor, "batch n"]) -> Pass:
    """`tokens` has, for each place, the token of the call whose values predict it."""

    def predict(*values: Shaped[Tensor, "_ _"]) -> Prediction:
        logits, hidden = head.finish(*values)
        return Prediction(as_logits(model, logits), hidden)

    def predictors(slices: Sequence[Places]) -> list[Predictor]:
        own, sizes = tokens.flatten()[torch.cat(tuple(slices))], [len(each) for each in slices]
        values = [each.flatten(0, 1)[send(own, each.device)].split(sizes) for each in head.values]
        return [partial(predict, *each) for each in zip(*values, strict=True)]

    return predictors


def _combined(model: Model, members: Sequence[Pass]) -> Pass:
    def predict(*predictors: Predictor) -> Prediction:
        found = [predictor() for predictor in predictors]
        return Prediction(combined_logits(model, [each.logits for each in found]), found[0].hidden)

    return lambda slices: [partial(predict, *each) for each in zip(*(run(slices) for run in members), strict=True)]


def _joined(parts: Sequence[_Part], like: Int[Tensor, "batch n"]) -> Pass:
    owners, own_places = torch.zeros_like(like), torch.zeros_like(like)
    for number, (_, rows, mask) in enumerate(parts):
        owners[rows] = owners[rows].masked_fill(mask, number)
        own_places[rows] = torch.arange(mask.numel(), device=mask.device).view_as(mask).where(mask, own_places[rows])

    def predict(owner: Int[Tensor, "m"], *predictors: Predictor) -> Prediction:
        found, order = [predictors[each]() for each in owner.unique().tolist()], owner.argsort(stable=True).argsort()
        hidden = [each.hidden for each in found if each.hidden is not None]
        logits = torch.cat([each.logits for each in found])[order]
        return Prediction(
            logits, torch.cat(hidden)[send(order, hidden[0].device)] if len(hidden) == len(found) else None
        )

    def predictors(slices: Sequence[Places]) -> list[Predictor]:
        pairs = [(owners.flatten()[each], own_places.flatten()[each]) for each in slices]
        own = [part.run([places[owner == number] for owner, places in pairs]) for number, part in enumerate(parts)]
        return [partial(predict, owner, *each) for (owner, _), *each in zip(pairs, *own, strict=True)]

    return predictors
