"""Replace one part of a state, and keep its tokens."""

from collections.abc import Iterable

import torch

from fdecode.core.base.convert import TensorLike, as_counts, as_tensor
from fdecode.core.base.errors import DecodeError, describe
from fdecode.core.base.pytrees import evolve
from fdecode.core.base.shapes import take_columns
from fdecode.core.base.tracing import is_readable
from fdecode.core.model.model import Model, check_model
from fdecode.core.state.per_token import BANNED, LOGPROBS
from fdecode.core.state.prompt import EncoderState
from fdecode.core.state.record import Support, for_experts_of, mixture_of, record_kinds, without_activations
from fdecode.core.state.state import ENDLESS, Finish, State, Stop, check_state, check_stop, zero_finished


def with_stop(state: State, stop: Stop | None) -> State:
    """The state with another stop, or none. Finished rows stay finished, and the stop is first asked at the next token.

    >>> state = fd.with_stop(fd.init(counter, [[0]], max_new_tokens=9), fd.stop_sequences([[2]]))
    >>> fd.completions(fd.run(partial(fd.greedy_step, counter), state))
    [[1, 2]]
    """
    check_state(state)
    check_stop(stop)
    return evolve(state, stop=stop)


def with_budget(state: State, n: TensorLike) -> State:
    """The state in which each row may choose `n` more tokens: an int, or one for each row.

    It reopens a row that its budget had ended, which goes on as if it had had this budget from the start. A row that
    ended for another reason stays finished.

    >>> step = partial(fd.greedy_step, counter)
    >>> state = fd.run(step, fd.init(counter, [[0], [5]], max_new_tokens=1))
    >>> fd.completions(fd.run(step, fd.with_budget(state, [2, 0])))
    [[1, 2, 3], [6]]
    """
    check_state(state)
    n = as_counts(n, "n", state.batch_size, state.device)
    budget, old = state.new_length + n.clamp(max=ENDLESS), state.finish_reason
    if state.batch_size:
        state.limits.check_length(state.prompt.length, budget)
    state = evolve(state, max_new_tokens=budget, finish_reason=old.where(old > int(Finish.LENGTH), (n == 0).long()))
    if is_readable(old) and torch.equal(state.finish_reason, old):
        return state
    # A finished row has no logits, and its cache may end in padding.
    return evolve(state, logits=None, logits_version=None, cache=state.cache and state.cache.forget_after(state.length))


def with_logits(state: State, logits: TensorLike | None) -> State:
    """The state with a copy of these `[batch, vocab]` as its next token's raw logits, so `forward` calls nothing.

    As always they are at least float32, and 0 in finished rows. None drops them, and `forward` computes them again.
    So do `save_state`, and `concat_rows` with a state that has none: choose a token from them first.

    >>> state = fd.with_logits(fd.init(counter, [[0]], max_new_tokens=1), torch.eye(10)[[7]])
    >>> fd.completions(fd.greedy_step(counter, state))
    [[7]]
    """
    check_state(state)
    if logits is None:
        return evolve(state, logits=None, logits_version=None)
    logits = as_tensor(logits, "logits", state.device)
    if logits.shape != (shape := (state.batch_size, state.vocab_size)) or logits.is_complex():
        raise DecodeError(f"`logits` must be scores of shape [batch, vocab], {list(shape)}; got {describe(logits)}.")
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32), copy=True)
    return evolve(state, logits=zero_finished(logits, state), logits_version=None)


def without_cache(state: State) -> State:
    """The same rows, holding no cache, so that any weights can go on from them.

    The next model call recomputes the cache, and an encoder's output. The state keeps its logits, which `forward`
    computes again if it notices that the weights have changed. `with_logits(state, None)` drops them for certain.

    >>> fd.without_cache(fd.forward(counter, fd.init(counter, [[0]], max_new_tokens=1))).cache is None
    True
    """
    check_state(state)
    if (encoder := state.prompt.encoder) is not None and encoder.version is not None:
        state = evolve(state, prompt=evolve(state.prompt, encoder=evolve(encoder, must_rerun=True)))
    return evolve(state, cache=None)


def with_extras(state: State, /, **tensors: TensorLike | None) -> State:
    """Set entries of `extras`: batch-first tensors that follow their rows. None removes an entry.

    >>> state = fd.with_extras(fd.init(counter, [[1], [2]], max_new_tokens=1), reward=[0.5, 1.0])
    >>> fd.select_rows(state, [1]).extras["reward"].tolist()
    [1.0]
    """
    check_state(state)
    extras = dict(state.extras)
    for name, value in tensors.items():
        if value is None:
            extras.pop(name, None)
            continue
        extras[name] = tensor = as_tensor(value, name, state.device).clone()
        if tensor.ndim == 0 or tensor.shape[0] != state.batch_size:
            raise DecodeError(f"`{name}` needs an entry for each of {state.batch_size} rows, got {list(tensor.shape)}.")
    return evolve(state, extras=extras)


def with_record(model: Model, state: State, record: str | Iterable[str]) -> State:
    """The state, recording just these kinds from now on, as in `init`. `state.record.kinds` has the present ones.

    What it no longer records is dropped, and its tracks stay. Tokens from before "logprobs" was switched on have
    none, and so leave `generated_mask`. Tokens that are cached before "experts" is switched on have none of those.

    >>> state = fd.append(fd.init(counter, [[0]], max_new_tokens=2), [1])
    >>> fd.extend.with_record(counter, state, "logprobs").generated_mask
    tensor([[False]])
    """
    check_model(model)
    check_state(state)
    return recording(model, state, record_kinds(model, record))


def recording(model: Model, state: State, kinds: frozenset[str]) -> State:
    """`with_record`, for kinds that have been checked."""
    old, (batch, width), mixture = state.record, state.new_ids.shape, mixture_of(model) if "experts" in kinds else ()
    per_token = {name: values for name, values in old.per_token.items() if name not in (*LOGPROBS, BANNED)}
    support = routing = None
    if "logprobs" in kinds:
        unknown = torch.where(state.generated_mask, torch.nan, 0)
        per_token |= {name: old.per_token.get(name, unknown) for name in LOGPROBS}
    if "support" in kinds:
        none = state.new_ids.new_zeros(batch, width, dtype=torch.int32)
        per_token[BANNED], support = (
            old.per_token.get(BANNED, none),
            old.support or Support.of(none[:, :0]),
        )
    if "experts" in kinds:
        none = state.new_ids.new_zeros(batch, 0, len(mixture), 0, dtype=torch.int16)
        routing = old.routing if old.routing is not None and old.mixture == mixture else none
    record = evolve(without_activations(old, kinds), kinds=kinds, per_token=per_token, support=support, routing=routing)
    return evolve(state, record=for_experts_of(model, record))


def with_last_hidden_states(state: State, source: State) -> State:
    """The state with the hidden states of just each row's last token, as a decode step would have recorded them.

    `source` has the same rows, and has recorded those tokens among others, as a result of `fd.forward_each` has.

    >>> from transformers import GPT2Config, GPT2LMHeadModel
    >>> model = fd.wrap(GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=12)).eval())
    >>> ahead = fd.forward_each(model, fd.init(model, [[1]], max_new_tokens=3, record="hidden_states"), [[2, 3]])
    >>> fd.extend.with_last_hidden_states(ahead[1], ahead[2]).record.positions.tolist()
    [[1]]
    """
    check_state(state)
    check_state(source)
    layers, positions = source.record.hidden_states, source.record.positions
    if layers is None or positions is None or source.batch_size != state.batch_size:
        raise DecodeError("`source` must have the rows of `state`, and their recorded hidden states.")
    found, column = (positions == state.length[:, None] - 1).max(1, keepdim=True)
    own = tuple(take_columns(each[:, -positions.shape[1] :], column.to(each.device)) for each in layers)
    positions = positions.gather(1, column).where(found, -1)
    return evolve(state, record=evolve(state.record, hidden_states=own, positions=positions))


def tokens_only(state: State) -> State:
    """The state without its cache and all else that only the model reads, so that it is cheap to copy many times.

    Processors, stops and `append` work on it as before. No model will run it if it lost anything but the cache.

    >>> fd.extend.tokens_only(fd.init(counter, [[1, 2]], max_new_tokens=1)).ids.tolist()
    [[1, 2]]
    """
    check_state(state)
    prompt, encoder, record = state.prompt, state.prompt.encoder, state.record
    stripped = (
        prompt.stripped or prompt.embeds is not None or encoder is not None or bool(prompt.media or prompt.inputs)
    )
    if encoder is not None:
        text = {name: value for name, value in encoder.inputs.items() if name in ("input_ids", "attention_mask")}
        encoder = EncoderState(text, None, None)
    prompt = evolve(prompt, embeds=None, embeds_index=None, media=(), inputs={}, encoder=encoder, stripped=stripped)
    # A track may read activations.
    record = record if record.trackers else without_activations(record)
    return evolve(state, prompt=prompt, record=record, cache=None)
