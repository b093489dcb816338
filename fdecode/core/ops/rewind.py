"""Take tokens back, without calling the model."""

import torch
from jaxtyping import Int
from torch import Tensor

from fdecode.core.base.convert import TensorLike, as_counts
from fdecode.core.base.errors import DecodeError
from fdecode.core.base.pytrees import evolve
from fdecode.core.base.shapes import first_columns
from fdecode.core.base.tracing import is_readable, with_grad
from fdecode.core.cache.cache import UNLIMITED
from fdecode.core.ops.later_media import check_no_media_are_cut, first_media
from fdecode.core.state.host import host_copy
from fdecode.core.state.per_token import INSERTED, masked
from fdecode.core.state.record import map_per_token
from fdecode.core.state.routing import forget_routing
from fdecode.core.state.state import Finish, State, check_state


def rewind(state: State, n: TensorLike) -> State:
    """Take back each row's last `n` new tokens (an int, or one for each row), and reopen the rows that it shortens.

    Inserted tokens take with them the budget that they added.

    >>> state = fd.append(fd.init(counter, [[0], [0]], max_new_tokens=3), [[1, 2, 3], [4, 5, 6]])
    >>> fd.completions(fd.rewind(state, [2, 0]))
    [[1], [4, 5, 6]]
    """
    check_state(state)
    n = as_counts(n, "n", state.batch_size, state.device)
    length = state.new_length - n
    if is_readable(length):
        if (length < 0).any():
            row = int(length.argmin())
            raise DecodeError(
                f"`n` asks to rewind {int(n[row])} tokens, but row {row} has only {int(state.new_length[row])} new "
                "ones. To change a prompt, use `fd.next_turn(..., whole=True)`."
            )
        if not n.any():
            return state
        check_no_media_are_cut(state.prompt, state.prompt.length + length)
    kept = first_columns(length, state.new_ids.shape[1])
    budget, inserted = state.max_new_tokens, state.record.per_token.get(INSERTED)
    budget = budget if inserted is None else budget - (inserted & ~kept).sum(1)
    reason = state.finish_reason.where(n == 0, (length >= budget) * int(Finish.LENGTH))
    record = map_per_token(state.record, lambda values: masked(values, kept))
    shortened = evolve(
        state,
        prompt=first_media(state.prompt, state.prompt.length + length),
        new_ids=state.new_ids.where(kept, state.pad),
        new_length=length.clamp(min=0),
        max_new_tokens=budget,
        finish_reason=reason.where(length >= 0, int(Finish.FAILED)),
        record=forget_routing(record, state.prompt.length + length),
        logits=None,
        cache=None if state.cache is None else state.cache.forget_after(state.prompt.length + length),
    )
    return trim(shortened)


def trim(state: State, *, cache: bool = False) -> State:
    """The state without the columns of `new_ids` that no row uses, as when its longest row has been dropped.

    A cache that is not [shared in full](models.md#what-is-shared) keeps dropped rows until the next `forward`. With
    `cache` its own rows are copied out now, as for a state that is to be kept.

    >>> state = fd.append(fd.init(counter, [[0], [0]], max_new_tokens=[1, 3]), [[1, 2, 3], [1, 2, 3]])
    >>> fd.extend.trim(fd.select_rows(state, [0])).new_ids.tolist()
    [[1]]
    """
    check_state(state)
    if not is_readable(state.new_length) or not state.batch_size:
        return state
    if cache and state.cache is not None and state.cache.rows is not None:
        kv = with_grad(state.cache.differentiable, state.cache.selected_kv)
        state = evolve(state, cache=kv and evolve(state.cache, kv=kv, rows=None))
    if (width := int(host_copy(state).new_length.max())) == state.new_ids.shape[1]:
        return state
    record = map_per_token(state.record, lambda values: values[:, :width])
    return evolve(state, new_ids=state.new_ids[:, :width], record=record)


def rewind_limit(state: State) -> int:
    """How many tokens can be rewound before the next `forward` has to recompute the cache. Often there is no limit.

    Some caches cannot be cropped at all. Recurrent layers have no limit, since they go on from a checkpoint.

    >>> fd.extend.rewind_limit(fd.forward(counter, fd.init(counter, [[0]], max_new_tokens=1))) > 10**9
    True
    """
    check_state(state)
    if (cache := state.cache) is None:
        return UNLIMITED
    # The tokens after a checkpoint could not run in one call.
    return 0 if cache.kv.max_query_length() == 1 else cache.kv.max_rewind(cache.mask.shape[1])


def cached_length(state: State) -> Int[Tensor, "batch"]:
    """How many of each row's first tokens are in its cache, where the next `forward` can go on from them.

    Without logits, a live row's last token is never among them, since it must run again.

    >>> state = fd.forward(counter, fd.init(counter, [[0, 1, 2]], max_new_tokens=2))
    >>> fd.extend.cached_length(fd.append(state, [3])).tolist()
    [3]
    """
    check_state(state)
    if (cache := state.cache) is None:
        return torch.zeros_like(state.new_length)
    length, needs_logits = cache.cached_length, state.logits is None
    if cache.pending or (cache.pending is not None and not needs_logits) or not state.batch_size:
        return cache.resumable(length) if state.batch_size else length
    length = cache.reusable(state.length - (needs_logits & ~state.finished).long())
    limit = cache.kv.max_rewind(cache.mask.shape[1])
    return length if limit == UNLIMITED else length * (cache.mask.sum(1) - length <= limit).all()
