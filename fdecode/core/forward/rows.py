"""Run a state's rows in several calls, and put the results together again."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias, cast

import torch
from jaxtyping import Int
from torch import Tensor

from fdecode.core.base.pytrees import evolve
from fdecode.core.cache.cache import UNLIMITED
from fdecode.core.ops.join import concat_rows
from fdecode.core.ops.rows import select_rows
from fdecode.core.state.state import Result, State

Wanted: TypeAlias = Int[Tensor, "_batch _wanted"] | None
"""The indices of each row's tokens whose logits count. None stands for the last."""

Run: TypeAlias = Callable[[State, Wanted], Result]


class Chunk(NamedTuple):
    """The most tokens that one call takes: of each row, or in all."""

    size: int
    by_row: bool


WHOLE = Chunk(UNLIMITED, by_row=True)


def run_apart(
    run: Run, state: State, groups: Sequence[list[int]], wanted: Int[Tensor, "batch wanted"] | None = None
) -> Result:
    results = [run(select_rows(state, rows), None if wanted is None else wanted[rows]) for rows in groups]
    order = torch.tensor([row for rows in groups for row in rows], device=state.device).argsort()
    joined = select_rows(concat_rows(each.state for each in results), order)
    logits = torch.cat([cast(Tensor, each.logits) for each in results])[order]
    return Result(logits, evolve(state, cache=joined.cache, record=joined.record))
