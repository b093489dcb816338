"""Score the tokens that a state has, under any model, for gradients."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fdecode.core.base.convert import check_vocabulary
from fdecode.core.base.pytrees import evolve, take_rows, tensors_in
from fdecode.core.base.tracing import is_traced
from fdecode.core.forward.activated import scoring_passes
from fdecode.core.forward.blocks import blocks_of, run_blocks
from fdecode.core.forward.capability import capability_of, check_traceable, is_packed
from fdecode.core.forward.encoder import encode, ensure_encoded
from fdecode.core.forward.members import combined_logits, members_of
from fdecode.core.forward.model_inputs import as_logits
from fdecode.core.forward.packed import call as packed
from fdecode.core.forward.padded import call as padded
from fdecode.core.forward.padded.turns import Turns, turns_of
from fdecode.core.forward.rescaled import scales_at, tokens_by_scale
from fdecode.core.model.model import Batching, Model, amend, check_model
from fdecode.core.model.weights import WeightsVersion
from fdecode.core.ops.read import last_tokens
from fdecode.core.ops.rows import select_rows
from fdecode.core.ops.settings import Range, RowSetting, Setting
from fdecode.core.ops.turns import first_tokens
from fdecode.core.state.record import only_inputs
from fdecode.core.state.state import State, check_runnable, limits_of

_SLICE = 128  # positions whose logits are held at a time

_LogitsAt: TypeAlias = Callable[[Int[Tensor, "_"]], Float[Tensor, "_ _"]]
"""From places among the flattened `[batch, wanted]` to their logits."""


class _Targets(NamedTuple):
    """The tokens to score."""

    at: Int[Tensor, "batch n"]  # the index of each within its row
    tokens: Int[Tensor, "batch n"]
    mask: Bool[Tensor, "batch n"]
    divisor: Shaped[Tensor, "#batch #n"]  # the temperature
    length: Int[Tensor, "batch n"]  # of its row when it is scored, by which a RoPE may be rescaled


def token_logprobs(model: Model, state: State, *, temperature: Setting = 1.0) -> Float[Tensor, "batch new"]:
    """The log-probability of each new token, laid out as `new_ids` with 0 on padding, from one uncached pass.

    The model need not be the one that generated them, and inserted tokens are scored too: mask a loss with
    `generated_mask`. The result is differentiable in the model's parameters and in given embeddings, whether or not
    the model was wrapped as `differentiable`. A transformers model with no hooks holds the logits of only a few
    positions at a time, in the backward pass too.

    >>> state = fd.append(fd.init(counter, [[0]], max_new_tokens=2), [[1, 5]])
    >>> fd.token_logprobs(counter, state).exp().round(decimals=2)
    tensor([[0.9400, 0.0100]])
    """
    _check(model, state)
    divisor = RowSetting("temperature", temperature, Range(0, exclude_low=True)).per_row(state)
    index = state.prompt.length[:, None] + torch.arange(state.new_ids.shape[1], device=state.device)
    divisor = divisor if state.device.type == "cpu" else divisor.float().to(state.device)  # it may have no float64
    return _logprobs_at(model, state, _Targets(index, state.new_ids, state.new_mask, divisor, index))


def prompt_logprobs(model: Model, state: State) -> Float[Tensor, "batch width"]:
    """The log-probability of each token of the prompts, laid out as their columns of `ids`, from one uncached pass.

    It is 0 on padding, on a row's first token, and on embeddings or ids that the model cannot predict. In all else it
    is like `token_logprobs`.

    >>> state = fd.init(counter, [[0, 1, 5], [3, 4]], max_new_tokens=0)
    >>> fd.prompt_logprobs(counter, state).round(decimals=1)
    tensor([[ 0.0000, -0.1000, -5.1000],
            [ 0.0000,  0.0000, -0.1000]])
    """
    _check(model, state)
    prompt = state.prompt
    index = torch.arange(-prompt.ids.shape[1], 0, device=state.device) + prompt.length[:, None]
    first = 1 if prompt.embeds_length is None else prompt.embeds_length.clamp(min=1)[:, None]
    mask = (index >= first) & (prompt.ids < state.vocab_size)
    targets = _Targets(index, prompt.ids, mask, index.new_ones(1, 1), prompt.length[:, None].expand_as(index))
    return _logprobs_at(model, first_tokens(evolve(state, cache=None), prompt.length), targets)


def _check(model: Model, state: State) -> None:
    check_model(model)
    check_runnable(state)
    model.weights.version().check_lawful(may_drop_out=True)
    inputs = (state.prompt, only_inputs(state.record))
    if is_traced() or (torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in(inputs))):
        check_traceable(model)


def _logprobs_at(model: Model, state: State, targets: _Targets) -> Float[Tensor, "batch n"]:
    index, mask = targets.at, targets.mask
    if not mask.numel() or (not is_traced() and not mask.any()):
        return torch.zeros_like(index, dtype=torch.float32)
    tokens, limits = targets.tokens.where(mask, 0), limits_of(model)
    limits.check_length(state.prompt.length, state.new_length)
    if model.vocab_size < state.vocab_size:
        check_vocabulary(tokens, "state", model.vocab_size)
        check_vocabulary(last_tokens(state, state.ids.shape[1]).clamp(min=0), "state", limits.prompt_vocab_size)
    targets = targets._replace(tokens=tokens, divisor=targets.divisor.expand_as(mask))
    passes = scoring_passes(model, state, index, mask)
    scores = (_scores_by_scale(model, rows, targets._replace(mask=own)) for rows, own in passes)
    return functools.reduce(torch.add, scores)


def _scores_by_scale(model: Model, state: State, targets: _Targets) -> Float[Tensor, "batch n"]:
    """If a RoPE is rescaled, each scale has a pass over the rows as long as they then were."""
    if scales_at(model, state, state.length[:, None]) is None:
        return _scores(model, state, targets)
    total = torch.zeros_like(targets.at, dtype=torch.float32)
    for mask in tokens_by_scale(model, state, targets.length, targets.mask):
        rows = mask.any(1).nonzero()[:, 0]
        own = take_rows(targets._replace(mask=mask), rows)
        shorter = first_tokens(select_rows(state, rows), (own.length * own.mask).amax(1))
        scores = _scores(model, shorter, own, runs_whole=True)
        total = total.to(scores.dtype).index_add(0, rows, scores)
    return total


def _scores(model: Model, state: State, targets: _Targets, *, runs_whole: bool = False) -> Float[Tensor, "batch n"]:
    index, tokens, mask, divisor, _ = targets
    # Nothing follows a row's last token, so that one need not run.
    ends = state.length if runs_whole else (state.length - 1) * mask.any(1)
    logits_at = _uncached_logits(model, state, (index.minimum(state.length[:, None]) - 1).clamp(min=0), ends)
    places = torch.arange(mask.numel(), device=mask.device).view_as(mask)
    if is_traced():  # which hides the mask's values, and cannot recompute
        return _logprobs(logits_at, places.flatten(), tokens.flatten(), divisor.flatten()).view_as(mask).where(mask, 0)
    slices = zip(*(each[mask].split(_SLICE) for each in (places, tokens, divisor)), strict=True)
    # The backward pass computes each slice's logits again.
    scores = torch.cat([checkpoint(_logprobs, logits_at, *each, use_reentrant=False) for each in slices])  # pyright: ignore
    return scores.new_zeros(mask.shape).masked_scatter(mask, scores)


def _logprobs(
    logits_at: _LogitsAt, places: Int[Tensor, "n"], tokens: Int[Tensor, "n"], divisor: Shaped[Tensor, "n"]
) -> Float[Tensor, "n"]:
    logits = logits_at(places)
    return (logits / divisor.to(logits)[:, None]).log_softmax(-1).gather(1, tokens[:, None])[:, 0]


def _uncached_logits(
    model: Model, state: State, wanted: Int[Tensor, "batch wanted"], ends: Int[Tensor, "batch"]
) -> _LogitsAt:
    """Run everything but the output layer, the encoder included. Tokens past the rows' `ends` may be left out."""
    if model.parts.live is not None and model.parts.dtype is not None:
        model = model.parts.live.source  # a live model scores by its module, in that one's own type
    version, state = model.weights.version(), evolve(state, cache=None, record=only_inputs(state.record))
    if model.parts.combination is not None:
        members = [_uncached_logits(*member[:2], wanted, ends) for member in members_of(model, state, version)]
        return lambda places: combined_logits(model, [logits_at(places) for logits_at in members])
    encoder = state.prompt.encoder
    state = encode(model, state) if encoder and encoder.version else ensure_encoded(model, state, version)
    state = _with_shared_blocks(model, state, version, wanted)
    if is_packed(capability := capability_of(model, keeps_cache=False), state):
        head, rows = packed.run_to_head(model, capability, state, version, wanted, ends.tolist())
    elif turns := turns_of(model, state):
        return _logits_in_turns(turns, state, wanted, ends)
    else:
        head, rows = padded.run_to_head(model, state, version, wanted, defers_head=capability.batching > Batching.WHOLE)
    hidden, rows = head.hidden.flatten(0, 1), rows.flatten()
    return lambda places: as_logits(model, head.logits_of(hidden[rows[places].to(hidden.device)]))


def _with_shared_blocks(
    model: Model, state: State, version: WeightsVersion, wanted: Int[Tensor, "batch wanted"]
) -> State:
    """The state with its media in its cache, if rows share them and the rest of the pass can then be packed."""
    if not state.prompt.media or (capability := capability_of(model)).batching is not Batching.PACKED:
        return state
    recurrence, blocks = capability.packing.recurrence, blocks_of(model, capability, state, wanted)
    if blocks is None or not blocks.are_shared or (recurrence is not None and not recurrence.resumes):
        return state
    cached = run_blocks(amend(model, differentiable=torch.is_grad_enabled()), state, version, blocks).state
    return cached if is_packed(capability, cached) else state


def _logits_in_turns(
    turns: Turns, state: State, wanted: Int[Tensor, "batch wanted"], ends: Int[Tensor, "batch"]
) -> _LogitsAt:
    parts = [_uncached_logits(turns.model, select_rows(state, rows), wanted[rows], ends[rows]) for rows in turns.groups]
    found = {row: (group, place) for group, rows in enumerate(turns.groups) for place, row in enumerate(rows)}
    table, width = wanted.new_tensor([found[row] for row in range(len(found))]), wanted.shape[1]

    def logits_at(places: Int[Tensor, "n"]) -> Float[Tensor, "n vocab"]:
        groups, rows = table[places // width].unbind(1)
        own = rows * width + places % width
        logits = torch.cat([parts[group](own[groups == group]) for group in groups.unique().tolist()])
        return logits[groups.argsort(stable=True).argsort()]

    return logits_at
