"""Add tokens that the model did not choose."""

import torch
from jaxtyping import Int
from torch import Tensor

from fdecode.core.base.convert import TensorLike, check_vocabulary
from fdecode.core.base.errors import DecodeError
from fdecode.core.base.pytrees import evolve
from fdecode.core.base.tracing import is_readable
from fdecode.core.ops.given_media import Given, given_by_row
from fdecode.core.ops.later_media import with_later
from fdecode.core.ops.rewind import trim
from fdecode.core.ops.turns import as_rows
from fdecode.core.state.per_token import INSERTED, extended, write
from fdecode.core.state.state import ENDLESS, Finish, State, check_state, mark_sizes


def insert(state: State, tokens: TensorLike, *, mask: TensorLike | None = None, **media: TensorLike | None) -> State:
    """Add tokens that the model did not choose, such as a tool's reply. `state.generated_mask` is False on them.

    `tokens` has a row for each row of the state: lists of any lengths, or a padded tensor with its `mask`. They spend
    none of the budget: `max_new_tokens` grows with `new_length`, and `rewind` undoes both. They meet no eos or stop,
    and reopen a row that one had ended, if it has any budget left. A row that is given none or has failed is unchanged.

    `media` are all else that a processor returns for these tokens, such as the `pixel_values` of a screenshot.

    >>> state = fd.append(fd.init(counter, [[0], [0]], max_new_tokens=2, eos_token_id=1), [1, 1])
    >>> state = fd.greedy_step(counter, fd.insert(state, [[5, 6], []]))
    >>> fd.completions(state), state.generated_mask[0].tolist()
    ([[1, 5, 6, 7], [1]], [True, False, False, True])
    """
    check_state(state)
    if not state.batch_size:
        return state
    tokens, mask = as_rows(state, tokens, media.pop("attention_mask", mask))
    check_vocabulary(tokens.where(mask, 0), "tokens", state.vocab_size)
    takes = mask & (state.finish_reason != int(Finish.FAILED))[:, None]
    rows = given_by_row(state, tokens, mask, media, state.device) if media else []
    count, is_spent = takes.sum(1), state.new_length >= state.max_new_tokens
    if is_readable(count) and not count.any():
        return state
    budget = (state.max_new_tokens.clamp(max=ENDLESS) + count).where(count > 0, state.max_new_tokens)
    _check_room(state, count, budget)
    per_token = extended(state.record.per_token, state.new_ids.shape[1], state.new_length, {INSERTED: takes}, takes)
    state = evolve(
        state,
        prompt=with_later(state, state.prompt, _taken(rows, count), state.length.tolist()) if rows else state.prompt,
        new_ids=write(state.new_ids, state.new_length, tokens, takes, state.pad),
        new_length=state.new_length + count,
        max_new_tokens=budget,
        finish_reason=state.finish_reason.where(count == 0, is_spent * int(Finish.LENGTH)),
        record=evolve(state.record, per_token=per_token),
        logits=None,
        cache=state.cache and state.cache.forget_after(state.length),
    )
    if torch.compiler.is_compiling():
        mark_sizes(state)
    return trim(state)


def _taken(rows: list[Given], count: Int[Tensor, "batch"]) -> list[Given]:
    """A row that has failed takes nothing."""
    pairs = zip(rows, count.tolist(), strict=True)
    return [
        row if taken or not len(row.is_placeholder) else Given(row.is_placeholder[:0], {}, {}) for row, taken in pairs
    ]


def _check_room(state: State, count: Int[Tensor, "batch"], budget: Int[Tensor, "batch"]) -> None:
    limit = state.limits.max_positions
    if limit is not None and is_readable(budget) and (over := state.prompt.length + budget - limit).max() > 0:
        row = int(over.argmax())
        raise DecodeError(
            f"Row {row} has room for {int((count - over)[row])} inserted tokens, but `tokens` has {int(count[row])}: "
            f"the model's {limit} positions must also hold the {int(state.length[row])} tokens so far and the rest of "
            "the budget. Cut `tokens`, or start with a smaller `max_new_tokens`."
        )


def last_insertion_end(state: State) -> Int[Tensor, "batch"]:
    """How many of each row's new tokens there are up to the end of its last insertion: 0 if it has none.

    >>> state = fd.insert(fd.append(fd.init(counter, [[0]], max_new_tokens=3), [1]), [[5, 6]])
    >>> fd.extend.last_insertion_end(fd.append(state, [7])).tolist()
    [3]
    """
    check_state(state)
    if (inserted := state.record.per_token.get(INSERTED)) is None or not inserted.shape[1]:
        return torch.zeros_like(state.new_length)
    return (inserted * torch.arange(1, inserted.shape[1] + 1, device=state.device)).amax(1)
