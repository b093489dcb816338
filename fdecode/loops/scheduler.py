"""Which requests begin, and which run in the next model call. These are pure functions of a few numbers."""

from collections.abc import Sequence
from typing import NamedTuple

PATIENCE = 512  # steps


class Need(NamedTuple):
    """What some rows need before they have logits."""

    rows: int
    tokens: int
    alone: bool = False  # they can share no call


def has_room(rows: int, fewest_steps: int, max_rows: int) -> bool:
    """Whether the next request may begin, when `rows` are under way and the newest of them has had so many steps.

    Requests begin in their order, as others end, which bounds the KV cache. If none ends for long, one more begins
    anyway. Each such request makes the next wait longer, so that few ever do.
    """
    return rows < max_rows or fewest_steps >= PATIENCE * (1 + rows - max_rows)


def schedule(queue: Sequence[Need], max_rows: int, max_tokens: int) -> list[int]:
    """The places in `queue` of those that run next. The first always does, so none starves if they then go to the back.

    All that are picked fit in the call, but for one long prompt at most, which is cut to the tokens that are left.
    """
    if not queue or queue[0].alone:
        return [0] * bool(queue)
    picked: list[int] = []
    row_budget, token_budget, largest, is_cut = max_rows, max_tokens, 0, False
    for place, (rows, tokens, alone) in enumerate(queue):
        if alone or rows > row_budget or rows > token_budget:
            continue
        if tokens > token_budget:
            # `forward_all` cuts the largest. It is sure of half the call, and those behind it may use the rest.
            if is_cut or tokens <= largest:
                continue
            tokens, is_cut = min(token_budget, max(rows, max_tokens // 2)), True
        picked.append(place)
        row_budget, token_budget, largest = row_budget - rows, token_budget - tokens, max(largest, tokens)
    return picked
