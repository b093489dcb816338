"""Contrastive search (Su et al. 2022): among the likeliest tokens, prefer one unlike the text so far."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from fdecode.core.choose import greedy
from fdecode.core.edit import append
from fdecode.core.errors import DecodeError
from fdecode.core.forward import forward
from fdecode.core.model import Model
from fdecode.core.record import record_kinds
from fdecode.core.rows import select_rows
from fdecode.core.shapes import take_columns
from fdecode.core.state import State, check_state
from fdecode.core.tree import evolve, pytree, static
from fdecode.processors.compose import Processor, processed
from fdecode.processors.settings import PROBABILITY, Parameter, Setting, parameter
from fdecode.steps.candidates import check_count, forward_in_turns, repeated, rows_of


@pytree
@dataclass(frozen=True, eq=False)
class ContrastiveState:
    """A contrastive search under way: the `state` so far, and the direction of each token's last hidden state."""

    state: State
    context: Float[Tensor, "batch length hidden"] | None  # None until the first step
    context_mask: Bool[Tensor, "batch length"] | None
    penalty_alpha: Parameter = static()
    top_k: int = static()

    @property
    def finished(self) -> Bool[Tensor, "batch"]:
        return self.state.finished


def contrastive_init(state: State, *, penalty_alpha: Setting = 0.6, top_k: int = 4) -> ContrastiveState:
    """Begin a contrastive search. Its first step runs the whole of `state` again, for the hidden states.

    Of the `top_k` likeliest tokens it takes the one with the highest
    `(1 - penalty_alpha) * probability - penalty_alpha * (greatest cosine similarity to an earlier token)`.
    """
    check_state(state)
    check_count("top_k", top_k)
    return ContrastiveState(state, None, None, parameter("penalty_alpha", penalty_alpha, PROBABILITY), top_k)


def contrastive_step(
    model: Model, search: ContrastiveState, *, process: Processor | None = None, low_memory: bool = False
) -> ContrastiveState:
    """Run each row's candidates through the model, and keep the best. With `low_memory`, they run one at a time."""
    if not isinstance(search, ContrastiveState):
        raise DecodeError(f"`search` must come from `fd.contrastive_init`, got a {type(search).__name__}.")
    state, context, mask = _with_context(model, search)
    logits = processed(process, state.logits, state)
    count = min(search.top_k, state.vocab_size)
    best, tokens = logits.topk(count)
    tokens = tokens.where(best > -torch.inf, -1)

    recorded = None if state.record.raw_logprobs is None else logits.repeat_interleave(count, dim=0)
    tried = append(repeated(_recording(state, True), count), tokens.flatten(), logits=recorded)
    tried = forward_in_turns(model, tried, count) if low_memory else forward(model, tried)
    hidden = _last_direction(tried).unflatten(0, (-1, count))

    similarity = (hidden @ context.mT).masked_fill(~mask[:, None], -1).amax(2)
    alpha = search.penalty_alpha.per_row(state).to(logits)
    scores = (1 - alpha) * (best - logits.logsumexp(-1, keepdim=True)).exp() - alpha * similarity
    # A row with nothing to choose has only failed candidates, and takes the first.
    choice = greedy(scores.where(tokens >= 0, -torch.inf)).clamp(min=0)[:, None]
    chosen = _recording(select_rows(tried, rows_of(choice, count)), "hidden_states" in state.record.kinds)
    context, mask = (
        torch.cat([context, take_columns(hidden, choice)], 1),
        torch.cat([mask, ~state.finished[:, None]], 1),
    )
    return evolve(search, state=evolve(chosen, key=state.key), context=context, context_mask=mask)


def _with_context(
    model: Model, search: ContrastiveState
) -> tuple[State, Float[Tensor, "batch length hidden"], Bool[Tensor, "batch length"]]:
    if search.context is not None and search.context_mask is not None:
        return forward(model, search.state), search.context, search.context_mask
    try:
        record_kinds(model, "hidden_states")
    except DecodeError:
        raise DecodeError("Contrastive search compares hidden states, and this model gives none.") from None
    if search.state.logits is not None:
        forward(model, search.state)  # calls nothing, but refuses another model's state
    state = forward(model, evolve(_recording(search.state, True), cache=None, logits=None))
    directions, real = _directions(state)
    return _recording(state, "hidden_states" in search.state.record.kinds), directions, real


def _recording(state: State, hidden_states: bool) -> State:
    """The state with hidden states recorded from now on, or no longer."""
    record = state.record
    if hidden_states:
        return evolve(state, record=evolve(record, kinds=record.kinds | {"hidden_states"}))
    positions = record.positions if "attentions" in record.kinds else None
    return evolve(
        state, record=evolve(record, kinds=record.kinds - {"hidden_states"}, hidden_states=None, positions=positions)
    )


def _directions(state: State) -> tuple[Float[Tensor, "batch fed hidden"], Bool[Tensor, "batch fed"]]:
    """The last layer's unit vectors for the columns that just ran, and which of those hold tokens."""
    layers, positions = state.record.hidden_states, state.record.positions
    assert layers is not None and positions is not None
    hidden = layers[-1][:, -positions.shape[1] :].to(
        positions.device, torch.promote_types(layers[-1].dtype, torch.float32)
    )
    return torch.nn.functional.normalize(hidden, dim=-1).where((positions >= 0)[..., None], 0), positions >= 0


def _last_direction(state: State) -> Float[Tensor, "batch hidden"]:
    assert state.record.positions is not None
    return take_columns(_directions(state)[0], state.record.positions.argmax(1, keepdim=True))[:, 0]
