"""The training pass: a function of what any models predict for the tokens that a state has, with its gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from fdecode.core.base.errors import DecodeError, check_arguments, check_flag
from fdecode.core.base.pytrees import evolve, tensors_in
from fdecode.core.base.tracing import is_traced
from fdecode.core.forward.capability import check_traceable
from fdecode.core.forward.passes import Targets
from fdecode.core.forward.slices import TokenSlice, mapped
from fdecode.core.model.model import Model, check_model
from fdecode.core.ops.settings import Range, RowSetting, Setting
from fdecode.core.ops.turns import first_tokens
from fdecode.core.state.record import only_inputs, replaying
from fdecode.core.state.state import State, check_runnable

T = TypeVar("T")


def map_tokens(fn: Callable[..., T], state: State, *models: Model, replay: bool = True) -> T:
    """What `fn` makes of each new token, as `[batch, new, ...]` with 0 on padding. Each model makes one uncached pass.

    `fn` is given the tokens a slice at a time, as a `TokenSlice` for each model, and returns `[n, ...]` tensors in any
    pytree. The result is differentiable in whatever requires it, whether or not a model is `differentiable`. The
    backward pass calls `fn` again, so it must give the same then. Inserted tokens count too: mask a loss with
    `generated_mask`.

    With `replay`, what the state has recorded is used again. Ids outside its "support" get logits of -inf. Its
    "experts" are used by the model that chose them, or if that is not given, by the first one that is built like it.

    >>> state = fd.append(fd.init(counter, [[0], [4]], max_new_tokens=[2, 1]), [[1, 5], [5, 6]])
    >>> fd.map_tokens(lambda tokens: tokens.logits.argmax(-1), state, counter).tolist()
    [[1, 2], [5, 0]]
    """
    if not callable(fn) or not models:
        raise DecodeError("Give `fd.map_tokens` a function, a state and one or more models, in that order.")
    _check(models, state)
    if not torch.compiler.is_compiling():
        check_arguments("`fn`", fn, "one argument for each model", len(models))
    check_flag("replay", replay)
    index = state.prompt.length[:, None] + torch.arange(state.new_ids.shape[1], device=state.device)
    state = evolve(state, record=replaying(state.record) if replay else only_inputs(state.record))
    return mapped(fn, state, models, state.new_ids, Targets(index, state.new_mask, index))


def token_logprobs(
    model: Model, state: State, *, temperature: Setting = 1.0, replay: bool = True
) -> Float[Tensor, "batch new"]:
    """The log-probability of each new token, laid out as `new_ids` with 0 on padding. It is a case of `map_tokens`.

    The model need not be the one that generated them. If the state has recorded its "support", and `temperature` is
    the sampler's, these are the log-probabilities that were sampled from, under top-p or a grammar too.

    >>> state = fd.append(fd.init(counter, [[0]], max_new_tokens=2), [[1, 5]])
    >>> fd.token_logprobs(counter, state).exp().round(decimals=2)
    tensor([[0.9400, 0.0100]])
    """
    check_runnable(state)
    divisor = RowSetting("temperature", temperature, Range(0, exclude_low=True)).per_row(state)
    divisor = divisor if state.device.type == "cpu" else divisor.float().to(state.device)  # it may have no float64
    return map_tokens(partial(_logprobs, divisor=divisor.expand(state.batch_size, 1)), state, model, replay=replay)


def prompt_logprobs(model: Model, state: State) -> Float[Tensor, "batch width"]:
    """The log-probability of each token of the prompts, laid out as their columns of `ids`, from one uncached pass.

    It is 0 on padding, on a row's first token, and on embeddings or ids that the model cannot predict. It replays
    nothing. In all else it is like `token_logprobs`.

    >>> state = fd.init(counter, [[0, 1, 5], [3, 4]], max_new_tokens=0)
    >>> fd.prompt_logprobs(counter, state).round(decimals=1)
    tensor([[ 0.0000, -0.1000, -5.1000],
            [ 0.0000,  0.0000, -0.1000]])
    """
    _check([model], state)
    prompt = state.prompt
    index = torch.arange(-prompt.ids.shape[1], 0, device=state.device) + prompt.length[:, None]
    first = 1 if prompt.embeds_length is None else prompt.embeds_length.clamp(min=1)[:, None]
    targets = Targets(
        index, (index >= first) & (prompt.ids < state.vocab_size), prompt.length[:, None].expand_as(index)
    )
    state = first_tokens(evolve(state, cache=None, record=only_inputs(state.record)), prompt.length)
    return mapped(_logprobs, state, [model], prompt.ids, targets)


def _logprobs(tokens: TokenSlice, divisor: Shaped[Tensor, "batch 1"] | None = None) -> Float[Tensor, "n"]:
    logits = tokens.logits
    if divisor is not None and divisor.requires_grad:  # a banned id's -inf would make that gradient NaN
        is_banned = logits.isneginf()
        logits = (logits.masked_fill(is_banned, 0) / divisor[tokens.row].to(logits)).masked_fill(is_banned, -torch.inf)
    elif divisor is not None:
        logits = logits / divisor[tokens.row].to(logits)
    return logits.log_softmax(-1).gather(1, tokens.ids[:, None])[:, 0]


def _check(models: Sequence[Model], state: State) -> None:
    for model in models:
        check_model(model)
    check_runnable(state)
    inputs = (state.prompt, only_inputs(state.record))
    for model in models:
        model.weights.version().check_lawful(may_drop_out=True)
        if is_traced() or (torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in(inputs))):
            check_traceable(model)
