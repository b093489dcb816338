"""Plan a packed call: the tokens that rows lack, one after another, with no padding and nothing twice.

cached   lacking            packed
a b      c d e
a b      c d f       ->     c d e f y
w x      y
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from fdecode.core.base.prefixes import Prefixes
from fdecode.core.base.transfers import fetch
from fdecode.core.cache.cache import UNLIMITED
from fdecode.core.cache.keyvalues import KeyValues
from fdecode.core.cache.layout import Numbers, Table
from fdecode.core.state.identity import token_identities
from fdecode.core.state.state import State

_NOTHING = np.zeros(0, np.int64)


@dataclass(eq=False)
class Job:
    """What one state needs. Each row runs its tokens from `start` to `end`, and `wanted` are those that give logits."""

    state: State
    known: State  # its copy on the host
    kv: KeyValues | None  # held, so that no other thread sweeps the tokens in `cached`
    cached: list[Numbers]
    length: list[int]
    start: list[int]
    end: list[int]
    wanted: Table

    def __post_init__(self) -> None:
        state = self.known
        self.query = max(1, *map(operator.sub, self.end, self.start))
        self.prompt_length: list[int] = state.prompt.length.tolist()
        self.budget = max(0, *map(operator.sub, state.max_new_tokens.tolist(), state.new_length.tolist()))

    def pending(self) -> Int[Tensor, "batch query"] | None:
        """The ids at `index`, if they are at hand, as in a plain decode step."""
        pending = self.state.cache and self.state.cache.pending
        fits = pending and len(pending) == 1 and pending[0].shape[1] == self.query
        return pending[0] if pending and fits and self.start == list(map(len, self.cached)) else None

    @cached_property
    def index(self) -> Table:
        """The tokens that each row runs, and then others, as padding."""
        return np.add.outer(self.start, np.arange(self.query))

    @cached_property
    def identities(self) -> Int[np.ndarray, "batch query features"]:
        return token_identities(self.known, torch.from_numpy(self.index))


def job_for(state: State, known: State, kv: KeyValues | None, wanted: Int[Tensor, "batch wanted"] | None = None) -> Job:
    """`kv` has the tokens of the state's cache. Finished rows run nothing, unless their hidden states are recorded."""
    lengths, cached = known.length.tolist(), [_NOTHING] * state.batch_size
    if known.cache is not None and kv is not None:
        firsts = np.count_nonzero(~known.cache.mask.numpy(), axis=1).tolist()
        counts = known.cache.cached_length.tolist()
        cached = [row[first : first + count] for row, first, count in zip(kv.table, firsts, counts, strict=True)]
    needed = np.array(lengths)[:, None] - 1 if wanted is None else fetch(wanted).numpy()
    start = [min(len(tokens), first) for tokens, first in zip(cached, needed[:, 0].tolist(), strict=True)]
    idle = [False] * len(start) if "hidden_states" in state.record.kinds else known.finish_reason.tolist()
    end = [first if is_idle else length for first, length, is_idle in zip(start, lengths, idle, strict=True)]
    return Job(state, known, kv, cached, lengths, start, end, needed)


class PackedRow:
    def __init__(self, job: Job, row: int) -> None:
        self.job, self.row, self.start, self.cached = job, row, job.start[row], job.cached[row]
        self.places = _NOTHING  # in the call, of each token that the row runs
        self.shared = 0  # how many of those an earlier row runs for it
        self.own = 0  # and how many are left

    def parent(self) -> int:
        """The number of the token before those that it runs, which stands for all before it."""
        return self.cached.item(self.start - 1) if self.start else 0

    def tokens_after(self, numbers: Numbers) -> Numbers:
        """All that it has cached after the call, given the number of the token in each place."""
        return np.concatenate([self.cached[: self.start], numbers[self.places]]) if len(self.places) else self.cached


def pack(jobs: Sequence[Job], limit: int = UNLIMITED) -> list[PackedRow]:
    """Give every row's tokens their places in the call, in order, until `limit` places are taken."""
    rows = [PackedRow(job, row) for job in jobs for row in range(len(job.start))]
    busy = [(row, row.parent()) for row in rows if row.job.end[row.row] > row.start]
    siblings = {
        parent: Prefixes[PackedRow]() for parent, count in Counter(each[1] for each in busy).items() if count > 1
    }
    taken = 0
    for row, parent in busy:
        count, inherited = row.job.end[row.row] - row.start, _NOTHING
        if (earlier := siblings.get(parent)) is not None:
            matches = earlier.matches(row.job.identities[row.row, :count])
            row.shared, owner = max(matches, key=lambda match: match[0], default=(0, row))
            inherited = owner.places[: row.shared]
        row.own = own = min(count - row.shared, limit - taken)
        row.places, taken = np.concatenate([inherited, np.arange(taken, taken + own)]), taken + own
        if earlier is not None and own:
            earlier.add(row.job.identities[row.row, : len(row.places)], row)
    return rows
