"""Turn any states into batches: the tokens that their rows lack, one after another, and nothing twice.

cached   lacking            places
a b      c d e
a b      c d f       ->     c d e f y
w x      y
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

import numpy as np
import torch
from jaxtyping import Shaped
from torch import Tensor

from fdecode.core.base.prefixes import Prefixes
from fdecode.core.base.transfers import send
from fdecode.core.cache.cache import UNLIMITED
from fdecode.core.cache.checkpoints import Checkpoint
from fdecode.core.cache.pool import Lease
from fdecode.core.cache.slots import Index
from fdecode.core.cache.tape import Tape
from fdecode.core.forward.model_inputs import token_inputs
from fdecode.core.forward.packed.batch import Batch, Segment
from fdecode.core.forward.packed.jobs import Job, Row
from fdecode.core.forward.rows import Chunk, Wanted
from fdecode.core.model.model import Model
from fdecode.core.state.host import host_copies
from fdecode.core.state.state import State


class Plan:
    """Each token that must run has one of `size` places. Only the first states are complete if that has a `limit`.

    The states' caches must be in one store. Making a plan changes nothing; `batches` claims the slots.
    """

    def __init__(
        self,
        model: Model,
        states: Sequence[State],
        wanted: Sequence[Wanted] | None = None,
        *,
        ends: list[int] | None = None,
        limit: int = UNLIMITED,
        known: Sequence[State] | None = None,  # the states' copies on the host
    ) -> None:
        self.model, self.keeps_cache, wanted = model, ends is None, wanted or [None] * len(states)
        self.checkpoints: dict[int, Checkpoint] = {}  # by slot, those that the batches to come go on from
        self.parents = Counter[int]()  # by slot, how many rows of those go on from there
        known = known or host_copies(states, *(each for each in wanted if each is not None))
        self.jobs = [Job(*each, ends) for each in zip(states, known, wanted, strict=True)]
        named = [job.state.record.layers for job in self.jobs if job.records]
        self.records, self.layers = bool(named), tuple(sorted({*chain(*named)})) if all(named) else ()
        self.routes = any("experts" in state.record.kinds for state in states)
        self.only_ids = not any(map(has_more_than_ids, states))
        totals = self._place(UNLIMITED)
        self.complete = sum(total <= limit for total in totals)
        if self.complete < len(self.jobs):  # the others still take what they share with those that run
            for job in self.jobs[self.complete :]:
                job.postpone_logits()
            totals = self._place(limit)
        self.size = totals[-1]
        self.inputs = {} if self.only_ids or not self.size else self._other_inputs()

    def _place(self, limit: int) -> list[int]:
        """Give the rows their places, in order. Returns how many are taken after each job."""
        # Rows can share tokens only if they have the same one before those, which stands for all before it.
        parents = [_parent(row, 0) for job in self.jobs for row in job.rows]
        shared = [] if len(set(parents)) == len(parents) else [each for each, n in Counter(parents).items() if n > 1]
        siblings, parents = {parent: Prefixes[Row]() for parent in shared}, iter(parents)
        taken, totals = 0, []
        for job in self.jobs:
            identities = job.identities() if siblings and not self.only_ids else None
            for index, row in enumerate(job.rows):
                if (earlier := siblings.get(next(parents))) is None:
                    row.places = [*range(taken, min(limit, taken + len(row.ids)))]
                else:
                    tokens = (
                        np.array(row.ids, np.int64)[:, None]
                        if identities is None
                        else identities[index, : len(row.ids)]
                    )
                    row.shared, owner = max(earlier.matches(tokens), key=lambda match: match[0], default=(0, row))
                    row.places = [
                        *owner.places[: row.shared],
                        *range(taken, min(limit, taken + len(tokens) - row.shared)),
                    ]
                    earlier.add(tokens[: len(row.places)], row)
                taken += len(row.places) - row.shared
            totals.append(taken)
        return totals

    def _other_inputs(self) -> dict[str, Shaped[Tensor, "places ..."]]:
        """Embeddings, token types, the positions that a prompt came with, and experts to replay."""
        parts, embed = [], self.model.parts.embed
        for job in self.jobs:
            index = job.index()
            own = [
                at * index.shape[1] + i for at, row in enumerate(job.rows) for i in range(row.shared, len(row.places))
            ]
            if own:
                inputs, taken = token_inputs(self.model, job.state, send(index, job.state.device)), Index(own)
                parts.append({name: taken.select(each.flatten(0, 1)) for name, each in inputs.items()})
        if embed is not None and any("inputs_embeds" in part for part in parts):
            for part in (part for part in parts if "input_ids" in part):
                part["inputs_embeds"] = embed(part.pop("input_ids"))
        plain = {"input_ids"} if self.jobs[0].state.prompt.positions is not None else {"input_ids", "position_ids"}
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0].keys() - plain}

    def batches(self, lease: Lease | Tape, chunk: Chunk, *, recurs: bool = False) -> Iterator[tuple[list[int], Batch]]:
        """Give each job its new table, and yield the batches that fill it, each after the places of its tokens.

        The jobs then count their tokens as cached, so a plan does this only once.
        """
        rows = [row for job in self.jobs for row in job.rows]
        wanted = {place for row in rows for place in row.places_of(row.wanted)}
        slots, offset = self._claim(lease), self.model.signature.position_offset
        calls = _cut(rows, chunk)
        if recurs:
            self.checkpoints = {_parent(row, 0): row.checkpoint for row in rows if row.places and row.checkpoint}
            self.parents = Counter(_parent(row, first) for parts in calls for row, first, _ in parts)
            # A row that ends within another's tokens will go on from there.
            self.parents.update(_parent(row, row.shared) for row in rows if 0 < row.shared == len(row.places))
        for parts in calls:
            places, ids, positions, segments = [], [], [], []
            for row, first, end in parts:
                segments.append(Segment(row.slots[: row.start + end], end - first, len(places)))
                places += row.places[first:end]
                ids += row.ids[first:end]
                positions += range(offset + row.start + first, offset + row.start + end)
            written, kept = [slots[place] for place in places], [at for at, each in enumerate(places) if each in wanted]
            inputs = {name: Index(places).select(each) for name, each in self.inputs.items()}
            others = self.records, self.checkpoints, self.parents, self.keeps_cache, self.routes, self.layers
            yield places, Batch(ids, positions, written, segments, kept, lease.store, inputs, *others)

    def hand_on(self, batch: Batch, made: Mapping[int, Checkpoint]) -> None:
        """Hold the checkpoints that later batches need, so that the cap cannot drop them, and no others."""
        self.parents -= Counter(
            each.slots.item(-each.queries - 1) for each in batch.segments if len(each.slots) > each.queries
        )
        self.checkpoints = {
            slot: each for slot, each in (self.checkpoints | dict(made)).items() if slot in self.parents
        }

    def _claim(self, lease: Lease | Tape) -> list[int]:
        """The slot to write for each place. Cached tokens that run again keep theirs, and only autograd stores them."""
        stored: dict[int, int] = {}
        # A kept cache gets new slots for them, since the old ones also serve states of the model as it was.
        rows = [] if torch.is_grad_enabled() else [row for job in self.jobs for row in job.rows if not row.is_kept]
        for row in (row for row in rows if row.start < len(row.slots)):
            own = dict(zip(row.places, row.slots[row.start :].tolist(), strict=False))
            # A slot stands for all before it, so a row that shares another's slots for those cannot keep its own.
            if all(stored.get(place) == own.get(place) for place in row.places[: row.shared]):
                stored |= own
        new = iter(lease.claim(self.size - len(stored), lambda: sum(job.budget() for job in self.jobs)).tolist())
        slots = [stored.get(place) or next(new) for place in range(self.size)]
        for job in self.jobs:
            job.take_slots(lease.store, slots)
        return [0 if place in stored else slot for place, slot in enumerate(slots)] if stored else slots


def _parent(row: Row, count: int) -> int:
    """The slot before the rest of its tokens, once it has run so many. That is 0 at the start of a row."""
    return row.slots.item(row.start + count - 1) if row.start + count else 0


def has_more_than_ids(state: State) -> bool:
    prompt = state.prompt
    record = state.record
    return bool(prompt.types) or record.replays or not (prompt.positions is prompt.embeds is record.embeds is None)


def _cut(rows: list[Row], chunk: Chunk) -> list[list[tuple[Row, int, int]]]:
    """For each call, its rows, and from where to where among the tokens that they run."""
    calls: dict[int, list[tuple[Row, int, int]]] = {}
    for row in rows:
        end = row.shared
        while (first := end) < len(row.places):
            call, used = divmod(first if chunk.by_row else row.places[first], chunk.size)
            end = min(len(row.places), first + chunk.size - used)
            calls.setdefault(call, []).append((row, first, end))
    return [calls[call] for call in sorted(calls)]
