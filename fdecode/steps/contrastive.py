"""Contrastive search (Su et al. 2022): among the likeliest tokens, prefer one unlike the text so far."""

from dataclasses import replace

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from fdecode import extend
from fdecode.core import public as fd
from fdecode.processors.compose import Processor, apply_processor
from fdecode.processors.rule import PROBABILITY
from fdecode.steps.candidates import forward_in_turns, repeated


@extend.state_dataclass
class ContrastiveState:
    """A contrastive search under way: the `state` so far, and the direction of each token's last hidden state."""

    state: fd.State
    context: Float[Tensor, "batch length hidden"] | None  # None until the first step
    context_mask: Bool[Tensor, "batch length"] | None
    penalty_alpha: extend.RowSetting = extend.static()
    top_k: int = extend.static()

    @property
    def finished(self) -> Bool[Tensor, "batch"]:
        return self.state.finished

    def __repr__(self) -> str:
        return f"ContrastiveState(top_k={self.top_k}) of {self.state}"


def contrastive_init(state: fd.State, *, penalty_alpha: extend.Setting = 0.6, top_k: int = 4) -> ContrastiveState:
    """Begin a contrastive search. Its first step runs the whole of `state` again, for the hidden states.

    Of the `top_k` likeliest tokens it takes the one with the highest
    `(1 - penalty_alpha) * probability - penalty_alpha * (greatest cosine similarity to an earlier token)`.

    >>> from transformers import GPT2Config, GPT2LMHeadModel
    >>> model = fd.wrap(GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=12)).eval())
    >>> search = fd.contrastive_init(fd.init(model, [[1, 2]], max_new_tokens=3), top_k=2)
    >>> fd.run(partial(fd.contrastive_step, model), search).state.new_length.tolist()
    [3]
    """
    extend.check_state(state)
    extend.check_count("top_k", top_k)
    return ContrastiveState(state, None, None, extend.RowSetting("penalty_alpha", penalty_alpha, PROBABILITY), top_k)


def contrastive_step(
    model: fd.Model, search: ContrastiveState, *, process: Processor | None = None, low_memory: bool = False
) -> ContrastiveState:
    """Run each row's candidates through the model, and keep the best. With `low_memory`, they run one at a time.

    >>> from transformers import GPT2Config, GPT2LMHeadModel
    >>> model = fd.wrap(GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=12)).eval())
    >>> search = fd.contrastive_init(fd.init(model, [[1, 2]], max_new_tokens=3), top_k=2)
    >>> fd.contrastive_step(model, search).state.new_length.tolist()
    [1]
    """
    if not isinstance(search, ContrastiveState):
        raise fd.DecodeError(f"`search` must come from `fd.contrastive_init`, got a {type(search).__name__}.")
    state, context, mask = _with_context(model, search)
    kinds, rows = state.record.kinds, torch.arange(state.batch_size, device=state.device)[:, None]
    logits = apply_processor(process, state.logits, state)
    count = min(search.top_k, state.vocab_size)
    best, tokens = logits.topk(count)
    tokens = tokens.where(best > -torch.inf, -1)

    recorded = None if state.record.raw_logprobs is None else logits.repeat_interleave(count, dim=0)
    recording = extend.with_record(model, state, kinds | {"hidden_states"})
    # A random stop draws apart for each candidate, but the winner goes on with its row's key.
    tried = fd.append(repeated(fd.without_cache(recording), count), tokens.flatten(), logits=recorded)
    candidates = extend.with_completion(repeated(recording, count, keep_keys=True), extend.completion_of(tried))
    candidates = forward_in_turns(model, candidates, count) if low_memory else fd.forward(model, candidates)
    hidden = _last_direction(candidates).unflatten(0, (-1, count))

    similarity = (hidden @ context.mT).masked_fill(~mask[:, None], -1).amax(2)
    alpha = extend.to_device(search.penalty_alpha.per_row(state).to(logits.dtype), logits.device)
    scores = (1 - alpha) * (best - logits.logsumexp(-1, keepdim=True)).exp() - alpha * similarity
    # A row with nothing to choose has only failed candidates, and takes the first.
    choice = fd.greedy(scores.where(tokens >= 0, -torch.inf)).clamp(min=0)[:, None]
    chosen = extend.with_record(model, extend.select_among(candidates, choice), kinds)
    context, mask = torch.cat([context, hidden[rows, choice]], 1), torch.cat([mask, ~state.finished[:, None]], 1)
    return replace(search, state=chosen, context=context, context_mask=mask)


def _with_context(
    model: fd.Model, search: ContrastiveState
) -> tuple[fd.State, Float[Tensor, "batch length hidden"], Bool[Tensor, "batch length"]]:
    if search.context is not None and search.context_mask is not None:
        return fd.forward(model, search.state), search.context, search.context_mask
    extend.check_model(model)
    if "output_hidden_states" not in model.signature:
        raise fd.DecodeError("Contrastive search compares hidden states, and this model gives none.")
    if search.state.logits is not None:
        fd.forward(model, search.state)  # calls nothing, but refuses another model's state
    state, kinds = fd.with_logits(search.state, None), search.state.record.kinds
    if not extend.on_host(cached := extend.cached_length(search.state)) or cached.any():  # or an encoder runs twice
        state = fd.without_cache(state)
    state = fd.forward(model, extend.with_record(model, state, kinds | {"hidden_states"}))
    logits = state.logits if search.state.logits is None else search.state.logits
    return fd.with_logits(extend.with_record(model, state, kinds), logits), *_directions(state)


def _directions(state: fd.State) -> tuple[Float[Tensor, "batch query hidden"], Bool[Tensor, "batch query"]]:
    """The last layer's unit vectors for the positions that just ran, and which of those are not padding."""
    layers, positions = state.record.hidden_states, state.record.positions
    assert layers is not None and positions is not None
    hidden = layers[-1][:, -positions.shape[1] :]
    hidden = hidden.to(positions.device, torch.promote_types(hidden.dtype, torch.float32))
    return torch.nn.functional.normalize(hidden, dim=-1).where((positions >= 0)[..., None], 0), positions >= 0


def _last_direction(state: fd.State) -> Float[Tensor, "batch hidden"]:
    assert state.record.positions is not None
    return _directions(state)[0][torch.arange(state.batch_size, device=state.device), state.record.positions.argmax(1)]
