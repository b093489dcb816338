"""What a state records of the logits that a token was chosen from: log-probabilities, and the user's tracks."""

from collections.abc import Mapping

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from fdecode.core.base.pytrees import evolve
from fdecode.core.base.tracing import is_traced
from fdecode.core.state.per_token import PROCESSED, RAW, PerToken
from fdecode.core.state.state import State
from fdecode.core.state.tracks import Tracker, TrackFn, fields_of


def with_tracks(state: State, track: Mapping[str, TrackFn]) -> State:
    """The state with these tracks, at zero for the tokens that it has. Each function is called once, for its shapes."""
    trackers, per_token = [], dict(state.record.per_token)
    for name, fn in sorted(track.items()):
        result = fn(torch.zeros(state.batch_size, state.vocab_size, device=state.device), state)
        trackers.append(Tracker(name, fn, type(result) if fields_of(type(result)) else None))
        for entry, values in trackers[-1].as_column(result, state.new_length).items():
            per_token[entry] = values.new_zeros(*state.new_ids.shape, *values.shape[2:])
    return evolve(state, record=evolve(state.record, trackers=tuple(trackers), per_token=per_token))


def observed(
    state: State,
    tokens: Int[Tensor, "batch n"],
    takes: Bool[Tensor, "batch n"],
    processed: Shaped[Tensor, "batch n vocab"] | None,
) -> PerToken:
    """The values that are recorded for the next tokens. The state's own logits bear only on the first."""
    record, logits, values = state.record, state.logits, {}
    if RAW in record.per_token:
        raw = None if logits is None else logits[:, None]
        values[RAW] = _logprobs(raw, tokens, takes, record.per_token[RAW].dtype)
        is_same = processed is None
        values[PROCESSED] = values[RAW] if is_same else _logprobs(processed, tokens, takes, values[RAW].dtype)
    if logits is not None and record.trackers:
        if record.positions is not None:  # a call that checked a draft has recorded later tokens too
            positions = record.positions.where(record.positions < state.length[:, None], -1)
            state = evolve(state, record=evolve(record, positions=positions))
        for tracker in record.trackers:  # a user's function may write into its argument
            values |= tracker.as_column(tracker.fn(logits.clone(), state), state.new_length, record.per_token)
    return values


def _logprobs(
    logits: Shaped[Tensor, "batch _ vocab"] | None,
    tokens: Int[Tensor, "batch n"],
    takes: Bool[Tensor, "batch n"],
    least: torch.dtype,
) -> Float[Tensor, "batch n"]:
    """Tokens past those that there are logits for get NaN."""
    if logits is None:
        return torch.full_like(tokens, torch.nan, dtype=least)
    count, logits = logits.shape[1], logits.to(torch.promote_types(logits.dtype, least))
    if logits.requires_grad or is_traced():
        # A row that takes nothing may have no distribution, and its NaN would spoil a gradient.
        logits = logits.where(takes[:, :count, None], 0)
    values = logits.log_softmax(-1).gather(2, tokens[:, :count, None])[..., 0]
    return torch.constant_pad_nd(values, (0, tokens.shape[1] - count), torch.nan)
