"""How many tokens to draft for each row. It counts and never times, so a run makes the same calls on every machine."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from jaxtyping import Bool, Float, Int

_Counts: TypeAlias = Int[np.ndarray, "batch"]

_DECAY = 0.8  # the share of a row's hits and misses that outlasts a round
_FIRST_HITS = 0.5  # so that one miss does not end a row's drafts, if those are cheap
_DOUBT = 0.2  # misses that are always counted, so that a few hits are no certainty
_LONGEST_PAUSE = 32  # steps, if probes are cheap
_ROUND = 0.08  # what any round with drafts adds to a step
_COSTLY = 0.15  # of a step for a probe. The pauses between such probes grow faster, and further


class Costs(NamedTuple):
    draft: float  # of one more token for all rows, as a share of a step
    breadth: float  # how many tokens a draft has at each depth
    device: torch.device

    def of_call(self, tokens: Float[np.ndarray, "_"]) -> Float[np.ndarray, "_"]:
        """A call of few tokens takes as long as reading the weights does, and one of many as long as their matmuls."""
        return np.hypot(1, tokens / _balance(self.device))


def _balance(device: torch.device) -> int:
    """The tokens whose matmuls take as long as reading the weights: as measured on a CPU, and a GPU's usual figure."""
    return 10 if device.type == "cpu" else 200


def has_room(rows: int, device: torch.device) -> bool:
    """Whether a call of so many tokens is still mostly the time to read the weights."""
    return rows <= _balance(device)


@dataclass(frozen=True, eq=False)
class Schedule:
    """The draft lengths that are fastest at each row's recent acceptance rate.

    A row whose drafts do not pay has none, but for a probe of one token after pauses that grow. Pauses end at multiples
    of their length, so that the probes of all rows share their rounds.
    """

    lengths: _Counts
    longest: int
    adaptive: bool
    hits: Float[np.ndarray, "batch"]
    misses: Float[np.ndarray, "batch"]
    pauses: _Counts
    probes: _Counts  # the step of each row's next one
    step: int = 0
    resumes: int = 0  # the step before which nothing is drafted, since the cache had to be recomputed

    @staticmethod
    def first(rows: int, length: int, longest: int, *, adaptive: bool) -> Schedule:
        zeros = np.zeros(rows, np.int64)
        return Schedule(
            zeros + min(length, longest), longest, adaptive, zeros + _FIRST_HITS, zeros * 0.0, zeros + 1, zeros
        )

    def counts(self) -> _Counts:
        return np.maximum(self.lengths, self.probes <= self.step) * (self.resumes <= self.step)

    def after_plain_step(self) -> Schedule:
        return replace(self, step=self.step + 1)

    def after_round(
        self, drafted: _Counts, accepted: _Counts, live: Bool[np.ndarray, "batch"], costs: Costs, *, recomputes: bool
    ) -> Schedule:
        if not self.adaptive or not (tried := drafted > 0).any():
            return self.after_plain_step()
        step, decay, missed = self.step + 1, np.where(tried, _DECAY, 1), accepted < drafted
        hits, misses = decay * self.hits + accepted, decay * self.misses + missed
        rates, is_new = hits / (hits + misses + _DOUBT), (hits == _FIRST_HITS) & (misses == 0)
        best = _best_lengths(rates * live, np.minimum(2 * self.lengths + 1, self.longest), int(live.sum()), costs)
        pauses = np.where(tried, np.where(best > 0, 1, self._next_pauses(accepted, live, best, costs)), self.pauses)
        probes = np.where(tried, -(-step // pauses) * pauses, self.probes)
        resumes = 3 * step if recomputes else self.resumes  # with pauses that keep tripling, the total stays linear
        lengths = np.where(is_new, self.lengths, best)  # a row that has had no draft yet keeps its first length
        return Schedule(lengths, self.longest, True, hits, misses, pauses, probes, step, resumes)

    def _next_pauses(self, accepted: _Counts, live: Bool[np.ndarray, "batch"], best: _Counts, costs: Costs) -> _Counts:
        """For rows whose drafts do not pay. A hit ends the pause, unless the batch leaves no room for drafts."""
        rows = int(live.sum())
        plain, probing = costs.of_call(np.array([rows, rows + (live & (best == 0)).sum()], float))
        growth = 8 if costs.draft + probing / plain - 1 > _COSTLY else 2
        longer = np.minimum(growth * self.pauses, _LONGEST_PAUSE * growth // 2)
        if not has_room(rows, costs.device):
            return longer
        # The first tokens of an answer are seldom like the rest, so a cheap drafter soon has another chance.
        longer = longer if costs.draft > _COSTLY else np.where(self.pauses == 1, 2, longer)
        return np.where(accepted > 0, 1, longer)


def _best_lengths(rates: Float[np.ndarray, "batch"], most: _Counts, rows: int, costs: Costs) -> _Counts:
    """Add the likeliest tokens of all rows, for as long as that raises the tokens that a unit of time gives."""
    depths = np.broadcast_to(np.arange(1, most.max() + 1), (len(rates), most.max()))
    chances = rates[:, None] ** depths * (depths <= most[:, None])
    order = np.lexsort((depths.ravel(), -chances.ravel()))
    sorted_chances, calls = chances.ravel()[order], costs.of_call(rows + costs.breadth * np.arange(len(order) + 1.0))
    plain = calls[0]
    others = _ROUND + costs.draft * np.maximum.accumulate(depths.ravel()[order])
    speeds = (rows + sorted_chances.cumsum()) / (calls[1:] + others * plain)
    if speeds[best := speeds.argmax()] <= rows / plain:
        return np.zeros_like(most)
    return (chances >= sorted_chances[best]).sum(1)
