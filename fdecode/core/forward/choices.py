"""Score several continuations of each row, from its cache."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from fdecode.core.base.convert import TensorLike, as_token_rows, check_vocabulary
from fdecode.core.base.errors import DecodeError
from fdecode.core.base.pytrees import evolve
from fdecode.core.base.tracing import is_readable
from fdecode.core.cache.cache import UNLIMITED
from fdecode.core.forward.capability import capability_of
from fdecode.core.forward.each import forward_each
from fdecode.core.forward.forward import check_pair, forward, without_stale_logits
from fdecode.core.model.model import Batching, Model, leaves_of
from fdecode.core.ops.append import append
from fdecode.core.ops.rows import select_rows
from fdecode.core.state.record import only_inputs
from fdecode.core.state.state import Finish, State, logits_of

_HELD = 512  # about so many tokens' logits are held at a time


class _Choices(NamedTuple):
    """Every choice of every row."""

    rows: Int[Tensor, "choices"]
    places: Int[Tensor, "choices"]  # among the choices of its row
    tokens: Int[Tensor, "choices longest"]
    mask: Bool[Tensor, "choices longest"]


def score(model: Model, state: State, choices: TensorLike) -> Float[Tensor, "batch choices"]:
    """The summed log-probability of each choice as the continuation of each row, using the state's cache.

    `choices` is a list of lists of ids for all rows, or one such list for each row; a choice that a row lacks is
    -inf. Budgets, eos ids, stops and `finished` are ignored. Like `forward`, it builds a graph only if the model is
    `differentiable`.

    >>> state = fd.init(counter, [[0], [4]], max_new_tokens=0)
    >>> fd.score(counter, state, [[1, 2], [5]]).exp().round(decimals=2)
    tensor([[0.8900, 0.0100],
            [0.0100, 0.9400]])
    """
    state = without_stale_logits(state, check_pair(model, state))
    sets = _sets(choices, state.batch_size)
    table = torch.full((state.batch_size, max(map(len, sets), default=0)), -torch.inf, device=state.device)
    if not table.numel():
        return table
    given = _flattened(sets, state)
    _check_room(model, state, given)
    sums = _sums(model, _reopened(model, state), given) if given.tokens.numel() else table.new_zeros(len(given.rows))
    return table.to(sums.dtype).index_put((given.rows, given.places), sums)


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


def _sets(choices: TensorLike, batch: int) -> list[Sequence[object]]:
    """Each row's choices."""
    outer = list(choices) if _is_list(choices) else [choices]  # pyright: ignore[reportArgumentType]
    if not all(map(_is_list, outer)):
        raise DecodeError(f"`choices` must be lists of token ids, such as [[5, 6], [7]]; got {choices!r:.60}.")
    sets: list[Sequence[object]] = outer  # pyright: ignore[reportAssignmentType]
    if not any(len(each) and _is_list(each[0]) for each in sets):
        return [outer] * batch
    if len(sets) != batch or not all(_is_list(choice) for each in sets for choice in each):
        raise DecodeError(f"`choices` must be one list of choices for all rows, or one for each of the {batch}.")
    return [list(each) for each in sets]


def _flattened(sets: list[Sequence[object]], state: State) -> _Choices:
    tokens, mask = as_token_rows([choice for each in sets for choice in each], "choices", state.device)
    check_vocabulary(tokens, "choices", state.vocab_size)
    pairs = [(row, place) for row, each in enumerate(sets) for place in range(len(each))]
    rows, places = torch.tensor(pairs, device=state.device).unbind(1)
    return _Choices(rows, places, tokens, torch.ones_like(tokens, dtype=torch.bool) if mask is None else mask)


def _check_room(model: Model, state: State, choices: _Choices) -> None:
    """A choice's last token never runs, so it needs no position."""
    length, own = state.length[choices.rows], choices.mask.sum(1)
    if model.max_positions is not None and is_readable(length) and (length + own - 1 > model.max_positions).any():
        worst = int((length + own).argmax())
        raise DecodeError(
            f"Row {int(choices.rows[worst])} has {int(length[worst])} tokens and one of its `choices` "
            f"{int(own[worst])}, but the model has {model.max_positions} positions. Shorten one of them."
        )


def _reopened(model: Model, state: State) -> State:
    """The same rows with their logits, all live, and with nothing that could end them."""
    finished, live = state.finished, torch.zeros_like(state.finish_reason)
    opened = evolve(
        state,
        finish_reason=live,
        max_new_tokens=torch.full_like(live, 2**31),
        endings=state.endings.where(state.endings != int(Finish.EOS), 0),
        stop=None,
        record=only_inputs(state.record),
        extras={},
    )
    if state.logits is not None and is_readable(finished) and not finished.any():
        return opened
    # A row that has finished did not take the tokens that are pending.
    opened = evolve(opened, logits=None, cache=state.cache and state.cache.forget_after(state.length))
    if state.logits is None:
        return forward(model, opened)
    ran = forward(model, evolve(opened, finish_reason=(~finished).long()))  # only finished rows lack their logits
    cache = ran.cache and ran.cache.forget_after(state.length)
    return evolve(ran, finish_reason=live, cache=cache, logits=logits_of(ran).where(finished[:, None], state.logits))


def _sums(model: Model, state: State, choices: _Choices) -> Float[Tensor, "choices"]:
    """Many or long choices run in parts, where that costs nothing. Sorted, those that begin alike stay together."""
    rows, _, tokens, mask = choices
    sums = logits_of(state).log_softmax(-1)[rows, tokens[:, 0]].where(mask[:, 0], 0)
    held = _HELD if all(capability_of(each).batching >= Batching.CHUNKS for each in leaves_of(model)) else UNLIMITED
    keys = torch.cat([rows[:, None], tokens], dim=1).tolist()
    longer = sorted((mask.sum(1) > 1).nonzero()[:, 0].tolist(), key=keys.__getitem__)
    for first in range(0, len(longer), held):
        group = rows.new_tensor(longer[first : first + held])
        forks = select_rows(evolve(state, logits=None), rows[group], keep_keys=True)
        sums = sums.index_add(0, group, _later_sums(model, forks, tokens[group], mask[group], held).to(sums.dtype))
    return sums


def _later_sums(
    model: Model, state: State, tokens: Int[Tensor, "batch n"], mask: Bool[Tensor, "batch n"], held: int
) -> Float[Tensor, "batch"]:
    """Over all but each row's first token. A row leaves the batch after its last part."""
    sums, left, done = torch.zeros(len(tokens), device=state.device), torch.arange(len(tokens), device=state.device), 1
    longest = int(mask.sum(1).max())
    while done < longest:
        going_on = mask[left, done].nonzero()[:, 0]
        state, left = select_rows(evolve(state, logits=None), going_on, keep_keys=True), left[going_on]
        end = min(longest, done + held // len(left))
        state = append(state, tokens[left, done - 1])
        states = forward_each(model, state, tokens[left, done : end - 1], mask=mask[left, done + 1 : end])
        for at, each in enumerate(states, done):
            logprobs = logits_of(each).log_softmax(-1).gather(1, tokens[left, at, None])[:, 0].where(mask[left, at], 0)
            sums = sums.to(logprobs.dtype).index_add(0, left, logprobs)
        state, done = states[-1], end
    return sums
