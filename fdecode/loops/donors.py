"""Keep the caches of recent requests, for new ones that begin the same."""

import contextlib
from bisect import bisect_left, insort
from collections.abc import Hashable
from dataclasses import dataclass
from operator import attrgetter

from fdecode.core.public import DecodeError, Model, State, select_rows, with_cache, with_logits, with_stop
from fdecode.extend import cached_length, to_host, trim, weights_checksum

_MOST_KEPT = 64  # however short they are, since a state holds more than its tokens
_NEIGHBOURS = 2  # on each side. The nearest has the longest prefix, but perhaps another image or adapter
_by_ids = attrgetter("ids")


@dataclass(frozen=True, eq=False)
class _Donor:
    ids: list[int]  # those that it has cached
    state: State


class Donors:
    """An owner's rows are held until it lets go of them. Then they are kept among the latest `keep_tokens` tokens."""

    def __init__(self, model: Model, keep_tokens: int) -> None:
        self.model, self.keep_tokens = model, keep_tokens
        self.index: list[_Donor] = []  # in the order of their ids
        self.held: dict[Hashable, list[_Donor]] = {}
        self.kept: list[_Donor] = []  # the oldest first
        self.checksum: Hashable | None = None  # of the weights that made them all

    def lend(self, state: State) -> State:
        """The state, with the longest prefixes that the donors have of its rows."""
        found: dict[_Donor, None] = {}
        for ids, cached in zip(_ids(state), cached_length(state).tolist(), strict=True):
            place = bisect_left(self.index, ids, key=_by_ids)
            near = self.index[max(0, place - _NEIGHBOURS) : place + _NEIGHBOURS]
            if cached < len(ids) - 1:  # the last token runs anyway, for its logits
                found |= {donor: None for donor in near if donor.ids[: cached + 1] == ids[: cached + 1]}
        with contextlib.suppress(DecodeError):  # a state of other weights is for `forward` to refuse
            return with_cache(state, *(donor.state for donor in found)) if found else state
        return state

    def hold(self, owner: Hashable, state: State) -> None:
        """Offer the state's rows, in place of those that the owner had."""
        self.drop(owner)
        if self.model.is_encoder_decoder:  # its cache is mostly the encoder's, which no count of tokens bounds
            return
        rows = zip(_ids(state), cached_length(state).tolist(), strict=True)
        self.held[owner], state = [], with_stop(with_logits(state, None), None)
        for row, (ids, cached) in enumerate(rows):
            if cached:
                own = state if state.batch_size == 1 else select_rows(state, [row], keep_keys=True)
                self.held[owner].append(donor := _Donor(ids[:cached], trim(own, cache=True)))
                insort(self.index, donor, key=_by_ids)

    def let_go(self, owner: Hashable) -> None:
        for donor in self.held.pop(owner, ()):
            if len(donor.ids) > self.keep_tokens:
                self.index.remove(donor)
            else:
                self.kept.append(donor)
        tokens = sum(len(donor.ids) for donor in self.kept)
        while tokens > self.keep_tokens or len(self.kept) > _MOST_KEPT:
            self.index.remove(oldest := self.kept.pop(0))
            tokens -= len(oldest.ids)

    def drop(self, owner: Hashable) -> None:
        for donor in self.held.pop(owner, ()):
            self.index.remove(donor)

    def drop_stale(self) -> None:
        """Read all the weights, and drop the donors if they have changed. Call it before a new request runs."""
        if (checksum := weights_checksum(self.model)) is None or checksum != self.checksum:
            self.clear()
        self.checksum = checksum

    def clear(self) -> None:
        self.index, self.held, self.kept = [], {}, []


def _ids(state: State) -> list[list[int]]:
    (state,) = to_host(state)
    return [ids[mask].tolist() for ids, mask in zip(state.ids, state.mask, strict=True)]
