"""Give a packed plan's tokens their room in the store, and build the arguments of its calls."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Int, Shaped
from torch import Tensor

from fdecode.core.base.counts import note_call
from fdecode.core.base.torch_internals import PyTree
from fdecode.core.base.transfers import send
from fdecode.core.cache.attention import PackedAttention
from fdecode.core.cache.cache import UNLIMITED
from fdecode.core.cache.keyvalues import KeyValues, Store, right_aligned
from fdecode.core.cache.layout import Numbers, Table
from fdecode.core.cache.pool import Pool, index_unless_all
from fdecode.core.cache.reads import Segment, blocks_of, plan_reads
from fdecode.core.forward.fast_step import Attended, FastStep, StepTokens, fast_step_for, room_for
from fdecode.core.forward.model_inputs import sequence_arguments, token_inputs
from fdecode.core.forward.packing import Job, PackedRow
from fdecode.core.model.model import Model, ModelInputs


class Chunk(NamedTuple):
    """The most tokens that one call takes: in all, or of each row."""

    size: int = UNLIMITED
    by_row: bool = True


class PackedCall(NamedTuple):
    places: Numbers
    attention: PackedAttention
    inputs: ModelInputs

    def run(self, model: Model, **flags: object) -> tuple[PyTree, ...]:
        inputs = self.inputs | flags
        with model.weights.watching():
            outputs = model.fn(*sequence_arguments(inputs), None, self.attention, **inputs)
        self.attention.finish()
        return outputs

    def for_step(self) -> tuple[StepTokens, Pool] | None:
        """Its tokens and their pool as a fast step takes them, unless some are given as embeddings."""
        ids, pool = self.inputs.get("input_ids"), self.attention.store
        if ids is None or not isinstance(pool, Pool):
            return None
        return step_tokens(ids, self.inputs["position_ids"], self.attention), pool


def step_tokens(ids: Int[Tensor, "1 n"], positions: Int[Tensor, "1 n"], attention: PackedAttention) -> StepTokens:
    starts, lengths, start = [], [], 0
    for tokens, count, *_ in attention.segments:
        starts += [start] * count
        lengths += range(len(tokens) - count + 1, len(tokens) + 1)
        start += len(tokens)
    table = np.concatenate([segment.tokens for segment in attention.segments])
    return StepTokens(
        ids.numpy()[0], positions.numpy()[0], attention.written.table[0], Attended(table, starts, lengths)
    )


class PackedCalls:
    """It holds each job's new table, which names tokens that are only written when the calls run."""

    def __init__(self, model: Model, store: Store, rows: Sequence[PackedRow]) -> None:
        self.model, self.store, self.owners = model, store, [row for row in rows if row.own]
        self.rows: dict[Job, list[PackedRow]] = {}
        for row in rows:
            self.rows.setdefault(row.job, []).append(row)
        states, self.decode_reads = [job.state for job in self.rows], None
        self.fast_step: FastStep | None = fast_step_for(model, states)
        # A cached token runs again if its logits are wanted. Only autograd needs it stored again.
        numbers = np.zeros(sum(row.own for row in self.owners), np.int64)
        for row in self.owners:
            if len(row.cached) > row.start + row.shared and not torch.is_grad_enabled():
                numbers[row.places[0]] = row.cached[row.start]
        is_new, self.written = numbers == 0, np.zeros_like(numbers)
        with store.lock:
            numbers[is_new] = self.written[is_new] = new = store.new_numbers(int(np.count_nonzero(is_new)))
            self.tokens = {row: row.tokens_after(numbers) for row in rows}
            self.tables = {job: self._table([self.tokens[row] for row in own]) for job, own in self.rows.items()}
            if self.fast_step is not None and isinstance(store, Pool):
                store.place_anywhere(new, lambda: room_for(states))
                return
            # Tokens are placed for the decode steps that follow.
            last = [self._segment(row, len(row.places), 1, offset) for offset, row in enumerate(self.owners)]
            self.decode_reads = plan_reads(last, None, share=True)
            store.place(new, blocks_of(self.decode_reads), max(job.budget for job in self.rows))

    def _table(self, rows: Sequence[Numbers]) -> KeyValues:
        return KeyValues(self.store, right_aligned(rows, max(1, *map(len, rows))))

    def _segment(self, row: PackedRow, ran: int, count: int, offset: int) -> Segment:
        return Segment(self.tokens[row][: row.start + ran], count, offset, row.job.prompt_length[row.row])

    def calls(self, chunk: Chunk) -> Iterator[PackedCall]:
        inputs = self._inputs() if self.owners else {}
        for parts in self._parts(chunk):
            segments, offset = [], 0
            for row, first, end in parts:
                segments.append(self._segment(row, end, end - first, offset))
                offset += end - first
            places = np.concatenate([row.places[first:end] for row, first, end in parts])
            attention = PackedAttention(self.store, segments, self.written[places])
            if self.decode_reads and attention.share and offset == len(self.written) == len(self.owners):
                attention.plans[None] = self.decode_reads
            index = index_unless_all(places, len(self.written), self.model.device)
            own = {name: (each if index is None else each[index]).unsqueeze(0) for name, each in inputs.items()}
            note_call(len(places))
            yield PackedCall(places, attention, own)

    def _parts(self, chunk: Chunk) -> list[list[tuple[PackedRow, int, int]]]:
        """For each call, its rows, and from where to where among the tokens that they run."""
        calls: dict[int, list[tuple[PackedRow, int, int]]] = {}
        for row in self.owners:
            end = row.shared
            while (first := end) < len(row.places):
                call, used = divmod(first if chunk.by_row else row.places.item(first), chunk.size)
                end = min(len(row.places), first + chunk.size - used)
                calls.setdefault(call, []).append((row, first, end))
        return [calls[call] for call in sorted(calls)]

    def _inputs(self) -> dict[str, Shaped[Tensor, "tokens ..."]]:
        parts = []
        for job, rows in self.rows.items():
            own = [row.row * job.query + column for row in rows for column in range(row.shared, len(row.places))]
            if not own:
                continue
            inputs = token_inputs(self.model, job.state, send(job.index, job.state.device), job.pending())
            index = index_unless_all(np.array(own, np.int64), job.index.size, job.state.device)
            parts.append(
                {
                    name: each.flatten(0, 1) if index is None else each.flatten(0, 1)[index]
                    for name, each in inputs.items()
                }
            )
        if len(parts) == 1:
            return parts[0]
        if (embed := self.model.parts.embed) is not None and any("inputs_embeds" in part for part in parts):
            for part in (part for part in parts if "input_ids" in part):
                part["inputs_embeds"] = embed(part.pop("input_ids"))
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def places_of(self, job: Job, index: Table) -> Table:
        """Where each row's tokens at these indices ran, or -1."""
        ran = [(row.start, row.places.tolist()) for row in self.rows[job]]
        places = [
            [own[at - start] if 0 <= at - start < len(own) else -1 for at in wanted]
            for (start, own), wanted in zip(ran, index.tolist(), strict=True)
        ]
        return np.array(places, np.int64).reshape(index.shape)
