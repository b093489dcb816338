"""How many tokens to draft. It counts and never times, so a run makes the same calls on every machine."""

from __future__ import annotations

from dataclasses import dataclass, replace

_DECAY = 0.8  # the share of the counts that outlasts a round
_LONGEST_PAUSE = 32


@dataclass(frozen=True)
class Schedule:
    """The draft length that is fastest at the recent acceptance rate. While drafts do not pay, it backs off."""

    length: int
    longest: int
    adaptive: bool
    hits: float = 0.0
    misses: float = 0.0
    wait: int = 0  # plain steps before the next draft
    pause: int = 1  # the last such wait

    @property
    def count(self) -> int:
        return 0 if self.wait else self.length

    def after_plain_step(self) -> Schedule:
        return replace(self, wait=max(0, self.wait - 1))

    def after_round(self, hits: float, misses: float, cost: float, *, recomputes: bool) -> Schedule:
        """`hits` and `misses` are a row's mean accepted tokens and rejections; `cost` is a token's, in steps."""
        if not self.adaptive:
            return self
        counted = replace(self, hits=_DECAY * self.hits + hits, misses=_DECAY * self.misses + misses)
        if recomputes:  # a cache that cannot rewind: with pauses that keep doubling, the total stays linear
            return replace(counted, wait=2 * self.pause, pause=2 * self.pause)
        rate = counted.hits / (counted.hits + counted.misses)
        best = max(range(self.longest + 1), key=lambda n: sum(rate**k for k in range(n + 1)) / _time(n, cost))
        if best == 0:
            pause = max(self.pause, min(2 * self.pause, _LONGEST_PAUSE))
            return replace(counted, length=1, wait=0 if hits > misses else pause, pause=pause)
        return replace(
            counted, length=min(best, 2 * self.length + 1), pause=1 if self.pause <= _LONGEST_PAUSE else self.pause
        )


def _time(count: int, cost: float) -> float:
    """A round's time in plain steps. Running several tokens has a fixed price too: the model must build a mask."""
    return 1 + (0.1 + cost * count if count else 0)
