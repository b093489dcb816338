"""What each row of a state lacks, read on the host."""

import operator
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from fdecode.core.base.transfers import fetch
from fdecode.core.cache.checkpoints import Checkpoint, Checkpoints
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
    ids: list[int]
    wanted: list[int]  # the indices of the tokens whose logits count
    places: list[int]  # in the plan, of each token that runs
    first: int  # the first token that it lacks or wants. Recurrent layers may have to start before it
    checkpoint: Checkpoint | None  # from which those go on
    is_kept: bool  # whether its cache comes from `keep_cache`
    shared: int = 0  # how many of the first of its places an earlier row runs for it

    def places_of(self, indices: list[int]) -> list[int]:
        """Where its tokens at these indices run, or -1."""
        return [self.places[at - self.start] if 0 <= at - self.start < len(self.places) else -1 for at in indices]


class Job:
    """One state's rows. Each runs from its first `wanted` token, or the first that is not cached, up to its `ends`.

    By default those are the last token and the row's length. A finished row runs nothing, unless all hidden
    states are recorded. `known` is the state's copy on the host.
    """

    def __init__(
        self, state: State, known: State, wanted: Int[Tensor, "batch wanted"] | None, ends: list[int] | None
    ) -> None:
        self.state, self.known, self.records = state, known, "hidden_states" in state.record.kinds
        self.wanted, runs_finished = wanted, self.records and not state.record.layers
        cache, prompt_lengths = known.cache, known.prompt.length.tolist()
        self.lengths: list[int] = list(map(operator.add, prompt_lengths, known.new_length.tolist()))
        self.kv = kv if cache is not None and isinstance(kv := cache.selected_kv(), KeyValues) else None
        cached = self.paddings = [0] * len(self.lengths)
        if cache is not None:
            cached, self.paddings = cache.cached_length.tolist(), cache.mask.numpy().argmax(1).tolist()
        needed = [[length - 1] for length in self.lengths] if wanted is None else fetch(wanted).tolist()
        self.rows: list[Row] = []
        self.reruns_block = False  # whether a row would go back into tokens that only run together, such as an image's
        new_ids, store = known.new_ids.numpy(), None if self.kv is None else self.kv.store
        table = None if self.kv is None else self.kv.slots()
        held = store.checkpoints if store is not None and store.checkpoints.recurrence else None
        blocks = [0] * len(cached) if (bound := known.prompt.media_ends()) is None else bound.tolist()
        kept = [False] * len(cached) if cache is None or cache.is_kept is None else cache.is_kept.tolist()
        for row, is_finished in enumerate(known.finish_reason.tolist()):
            first, given, padding = min(cached[row], needed[row][0]), prompt_lengths[row], self.paddings[row]
            end = ends[row] if ends else first if is_finished and not runs_finished else self.lengths[row]
            slots = _NOTHING if table is None else table[row, padding : padding + cached[row]]
            start, checkpoint = (first, None) if held is None or end <= first else held.latest(slots, first)
            self.reruns_block |= start < min(end, blocks[row])
            ids = known.prompt.ids[row, start - given :][: end - start].tolist() if start < given else []
            ids += new_ids[row, max(0, start - given) : max(0, end - given)].tolist()
            self.rows.append(Row(slots, start, ids, needed[row], [], first, checkpoint, kept[row]))

    def postpone_logits(self) -> None:
        """Leave out each row's last token, since its logits could not be kept."""
        for row in self.rows:
            row.ids, row.wanted = row.ids[:-1], []

    def reserve_checkpoints(self, held: Checkpoints) -> None:
        """For a job that was cut short. If the cap could drop what its first rows have run, it might never finish."""
        for row in self.rows:
            checkpoint = held.latest(row.slots, len(row.slots))[1] if row.places else row.checkpoint
            if checkpoint is not None:
                checkpoint.is_reserved = True

    def index(self, *, with_reruns: bool = True) -> Table:
        """The indices of the tokens that each row runs, and then of others, as padding."""
        starts = [row.start if with_reruns else row.first for row in self.rows]
        width = max(1, *(row.start + len(row.ids) - start for row, start in zip(self.rows, starts, strict=True)))
        return np.add.outer(starts, np.arange(width))

    def identities(self) -> Int[np.ndarray, "batch query features"]:
        return token_identities(self.known, torch.from_numpy(self.index()))

    def budget(self) -> int:
        """How many more tokens its rows may choose."""
        left = (self.known.max_new_tokens - self.known.new_length) * ~self.known.finished
        return sum(left.tolist())

    def take_slots(self, store: Store, slots: list[int]) -> None:
        """Give it its new table, from the slot of each place. If it can, it only adds columns, as in a decode step."""
        kv, new = self.kv, [[slots[place] for place in row.places] for row in self.rows]
        lengths = [row.start + len(row.places) if row.places else len(row.slots) for row in self.rows]
        pairs = zip(self.rows, self.paddings, strict=True)
        spans = {(padding + row.start, len(row.places)) for row, padding in pairs if row.places}
        column, count = spans.pop() if len(spans) == 1 else (None, 0)
        if kv is not None and column == kv.table.shape[1]:
            self.kv = kv.extended([own or [0] * count for own in new])  # a finished row gets right padding
        else:
            whole = [
                np.append(row.slots[: row.start], own) if own else row.slots
                for row, own in zip(self.rows, new, strict=True)
            ]
            width = max(1, *lengths)
            self.kv, self.paddings = KeyValues(store, right_aligned(whole, width)), [width - each for each in lengths]
        for index, (row, padding) in enumerate(zip(self.rows, self.paddings, strict=True)):
            row.slots = self.kv.table[index, padding : padding + lengths[index]]
