"""What each row of a state lacks, read on the host."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from fdecode.core.base.transfers import fetch
from fdecode.core.cache.keyvalues import KeyValues, Store
from fdecode.core.cache.slots import Numbers, Table, right_aligned
from fdecode.core.state.identity import token_identities
from fdecode.core.state.state import State

_NOTHING = np.zeros(0, np.int64)


@dataclass(slots=True, eq=False)
class Row:
    """It runs `ids`, which are its tokens from index `start` on."""

    slots: Numbers  # of its cached tokens, and once they are claimed, of those that it runs too
    start: int
    ids: Numbers
    wanted: list[int]  # the indices of the tokens whose logits count
    places: list[int]  # in the plan, of each token that runs
    shared: int = 0  # how many of the first of those an earlier row runs for it

    def places_of(self, indices: list[int]) -> list[int]:
        """Where its tokens at these indices run, or -1."""
        return [self.places[at - self.start] if 0 <= at - self.start < len(self.places) else -1 for at in indices]


class Job:
    """One state's rows. Each runs from its first `wanted` token, or the first that is not cached, up to its `ends`.

    By default those are the last token and the row's length. A finished row runs nothing, unless hidden states are
    recorded. `known` is the state's copy on the host.
    """

    def __init__(
        self, state: State, known: State, wanted: Int[Tensor, "batch wanted"] | None, ends: list[int] | None
    ) -> None:
        self.state, self.known, self.rows = state, known, list[Row]()
        self.lengths: list[int] = known.length.tolist()
        self.records = "hidden_states" in state.record.kinds
        cache, count = known.cache, len(self.lengths)
        self.kv = kv if cache is not None and isinstance(kv := cache.selected_kv(), KeyValues) else None
        self.paddings: list[int] = [0] * count if cache is None else cache.mask.numpy().argmax(1).tolist()
        cached = [0] * count if cache is None else cache.cached_length.tolist()
        needed = [[length - 1] for length in self.lengths] if wanted is None else fetch(wanted).tolist()
        prompts, new_ids, prompt_lengths = known.prompt.ids.numpy(), known.new_ids.numpy(), known.prompt.length.tolist()
        for row, is_finished in enumerate(known.finish_reason.tolist()):
            start, given, padding = min(cached[row], needed[row][0]), prompt_lengths[row], self.paddings[row]
            end = ends[row] if ends else start if is_finished and not self.records else self.lengths[row]
            ids = new_ids[row, max(0, start - given) : max(0, end - given)]
            if start < given:
                ids = np.concatenate([prompts[row, start - given :][: end - start], ids])
            slots = _NOTHING if self.kv is None else self.kv.table[row, padding : padding + cached[row]]
            self.rows.append(Row(slots, start, ids, needed[row], []))

    def postpone_logits(self) -> None:
        """Leave out each row's last token, since its logits could not be kept."""
        for row in self.rows:
            row.ids, row.wanted = row.ids[:-1], []

    def index(self) -> Table:
        """The indices of the tokens that each row runs, and then of others, as padding."""
        width = max(1, *(len(row.ids) for row in self.rows))
        return np.add.outer([row.start for row in self.rows], np.arange(width))

    def identities(self) -> Int[np.ndarray, "batch query features"]:
        return token_identities(self.known, torch.from_numpy(self.index()))

    def budget(self) -> int:
        """How many more tokens its rows may choose."""
        left = (self.known.max_new_tokens - self.known.new_length) * ~self.known.finished
        return sum(left.tolist())

    def take_slots(self, store: Store, slots: Numbers) -> None:
        """Give it its new table, from the slot of each place. If it can, it only adds columns, as in a decode step."""
        rows, kv, count = self.rows, self.kv, max(len(row.places) for row in self.rows)
        lengths = [row.start + len(row.places) if row.places else len(row.slots) for row in rows]
        ends = {(at + row.start, len(row.places)) for row, at in zip(rows, self.paddings, strict=True) if row.places}
        if kv is not None and ends == {(kv.table.shape[1], count)}:
            columns = slots[[row.places or [0] * count for row in rows]]
            columns[[not row.places for row in rows]] = 0  # a finished row gets right padding
            self.kv = kv.extended(columns)
        else:
            own = [np.append(row.slots[: row.start], slots[row.places]) if row.places else row.slots for row in rows]
            width = max(1, *lengths)
            self.kv, self.paddings = KeyValues(store, right_aligned(own, width)), [width - each for each in lengths]
        for row, table, padding, length in zip(rows, self.kv.table, self.paddings, lengths, strict=True):
            row.slots = table[padding : padding + length]
