"""A seeded random program of the state's functions, beside plain lists that say what each row should hold."""

from __future__ import annotations

import copy
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import torch
from jaxtyping import Float
from torch import Tensor

from fdecode import extend
from fdecode.core import public as fd
from fdecode.core.base.torch_internals import tree_map
from fdecode.core.forward.padded.chunks import CannotSplit
from fdecode.core.state.state import logits_of
from fdecode.steps.simple import sample_step
from fdecode.testing.case import Case

MOVES = ("step", "append", "insert", "embed", "each", "rewind", "select", "reorder", "turn", "join", "borrow")
MOVES += ("together", "chunked", "copy")


class Token(NamedTuple):
    id: int
    fed: int  # the id whose embedding the model is given
    inserted: bool = False


@dataclass(frozen=True)
class Row:
    first: int  # the row of `start` that it goes on from
    budget: int  # for generated tokens
    turns: tuple[Token, ...] = ()  # between that row and the completion
    new: tuple[Token, ...] = ()
    ended: bool = False  # by an eos

    @property
    def left(self) -> int:
        return self.budget - sum(not token.inserted for token in self.new)

    @property
    def finished(self) -> bool:
        return self.ended or not self.left


Node: TypeAlias = tuple[fd.State, list[Row]]
Mask: TypeAlias = list[list[bool]] | None


class Walk:
    """Every state that it makes stays in `visited`, and any of them may be continued."""

    def __init__(self, case: Case, seed: int) -> None:
        self.case, self.model, self.random = case, case.model, random.Random(seed)
        self.eos = extend.eos_mask(case.start).nonzero().flatten().tolist()
        self.prompts = [ids[mask].tolist() for ids, mask in zip(case.start.ids, case.start.mask, strict=True)]
        rows = [Row(first, 0) for first in range(case.start.batch_size)]
        state = case.start if case.start.stop is None else case(fd.with_stop, case.start, None)
        self.visited: list[Node] = [self.new_turn(state, rows, [[] for _ in rows])]

    def go(self, moves: int, *, keep: bool = True) -> None:
        """Without `keep`, old states die, and so the cache's room is reused."""
        for _ in range(moves):
            state, rows = self.random.choice(self.visited) if self.random.random() < 0.2 else self.visited[-1]
            state, rows = self.move(self.random.choice(["step", "step", *MOVES]), state, rows)
            if self.random.random() < 0.6:
                state = self.check(state, rows)
            self.visited = [*self.visited[0 if keep else -1 :], (state, rows)]

    def move(self, name: str, state: fd.State, rows: list[Row]) -> Node:
        state, rows = getattr(self, name)(state, rows)
        unrecorded = extend.with_record(self.model, state, ())  # whose mask leaves out only insertions
        marks = [own[:length] for own, length in zip(unrecorded.generated_mask.tolist(), state.new_length, strict=True)]
        found = fd.completions(state), marks, state.finished.tolist()
        ids, generated = ([[pick(token) for token in row.new] for row in rows] for pick in (_id, _is_generated))
        expected = ids, generated, [row.finished for row in rows]
        self.case.expect(found == expected, f"{self.case.show(state)} holds {found}, and should hold {expected}.")
        return state, rows

    def reference(self, first: int, tokens: list[int]) -> Float[Tensor, "vocab"]:
        """The logits after a row of `start` and these tokens, from a pass over that row alone with no cache."""
        state = fd.next_turn(fd.select_rows(self.case.start, [first]), [tokens], max_new_tokens=1)
        return logits_of(fd.forward(self.model, state))[0]

    def check(self, state: fd.State, rows: list[Row]) -> fd.State:
        state = self.case(fd.forward, self.model, state)
        for index, (logits, row) in enumerate(zip(logits_of(state), rows, strict=True)):
            fed = [token.fed for token in row.turns + row.new]
            expected = torch.zeros_like(logits) if row.finished else self.reference(row.first, fed)
            problem = f"`{self.case.show(state)}.logits[{index}]` differ from those of an uncached pass over that row"
            self.case.expect_close(logits, expected, problem)
        return state

    def room(self, row: Row, later: Sequence[Token] = ()) -> int:
        """The positions that are left after its earlier turns and the `later` tokens."""
        return (self.model.max_positions or 2**20) - len(self.prompts[row.first]) - len(row.turns) - len(later)

    def ids(self, count: int) -> list[int]:
        words = range(self.model.vocab_size)
        return [
            self.random.choice(self.eos if self.random.random() < 0.03 and self.eos else words) for _ in range(count)
        ]

    def block(self, batch: int) -> tuple[list[list[int]], Mask]:
        count = self.random.randint(1, 4)
        mask = [[self.random.random() < 0.7 for _ in range(count)] for _ in range(batch)]
        return [self.ids(count) for _ in range(batch)], mask if self.random.random() < 0.6 else None

    def plus(self, rows: list[Row], ids: list[list[int]], mask: Mask = None, fed: list[int] | None = None) -> list[Row]:
        """The rows after `append`."""
        rows = list(rows)
        for index, own in enumerate(ids):
            for column, token in enumerate(own):
                if not (row := rows[index]).finished and (mask is None or mask[index][column]):
                    new = Token(token, token if fed is None else fed[index])
                    rows[index] = replace(row, new=(*row.new, new), ended=token in self.eos)
        return rows

    def step(self, state: fd.State, rows: list[Row]) -> Node:
        state = self.case(sample_step, self.model, state)
        return state, self.plus(
            rows, [new[len(row.new) :] for row, new in zip(rows, fd.completions(state), strict=True)]
        )

    def append(self, state: fd.State, rows: list[Row]) -> Node:
        ids, mask = self.block(len(rows))
        return self.case(fd.append, state, ids, mask=mask), self.plus(rows, ids, mask)

    def insert(self, state: fd.State, rows: list[Row]) -> Node:
        ids = [self.ids(min(self.random.randint(0, 3), self.room(row, row.new) - row.left)) for row in rows]
        added = [tuple(Token(token, token, inserted=True) for token in own) for own in ids]
        return self.case(fd.insert, state, ids), [
            replace(row, new=row.new + new, ended=False) if new else row for row, new in zip(rows, added, strict=True)
        ]

    def embed(self, state: fd.State, rows: list[Row]) -> Node:
        """Append tokens with the embeddings of others."""
        embed = self.model.parts.embed
        if embed is None or "inputs_embeds" not in self.model.signature or self.model.parts.combination:
            return state, rows
        ids = [self.ids(1) for _ in rows]
        fed = [0 if token in self.model.signature.placeholder_ids else token for token in self.ids(len(rows))]
        embeds = embed(torch.tensor(fed, device=state.device)[:, None])
        return self.case(fd.append, state, ids, embeds=embeds), self.plus(rows, ids, fed=fed)

    def each(self, state: fd.State, rows: list[Row]) -> Node:
        ids, mask = self.block(len(rows))
        states = self.case(fd.forward_each, self.model, state, ids, mask=mask)
        states = [fd.with_logits(each, each.logits) for each in states]  # as in `forward`, 0 in finished rows
        nodes = [(each, self.plus(rows, [own[:count] for own in ids], mask)) for count, each in enumerate(states)]
        for node in nodes:
            self.check(*node)
        return self.random.choice(nodes)

    def rewind(self, state: fd.State, rows: list[Row]) -> Node:
        counts = [self.random.randint(0, len(row.new)) for row in rows]
        counts = [min(counts)] * len(rows) if self.random.random() < 0.5 else counts
        shorter = [
            replace(row, new=row.new[:-n], ended=False) if n else row for row, n in zip(rows, counts, strict=True)
        ]
        return self.case(fd.rewind, state, counts), shorter

    def select(self, state: fd.State, rows: list[Row], count: int | None = None) -> Node:
        picks = self.random.choices(range(len(rows)), k=count or self.random.randint(1, 4))
        return self.case(fd.select_rows, state, picks), [rows[pick] for pick in picks]

    def reorder(self, state: fd.State, rows: list[Row]) -> Node:
        """As beam search does: copies of one row go their own ways, and then swap."""
        state, rows = self.case(fd.select_rows, self.case(fd.forward, self.model, state), [0] * 3), rows[:1] * 3
        for _ in range(3):
            state, rows = self.select(*self.step(state, rows), count=3)
        return state, rows

    def turn(self, state: fd.State, rows: list[Row]) -> Node:
        whole, tokens, kept = self.random.random() < 0.5, [], []
        for row in rows:
            old = row.turns + row.new
            cut = min(self.random.randint(0, len(old)) if whole else len(old), self.room(replace(row, turns=())))
            added = self.ids(min(self.random.randint(0, 5), self.room(replace(row, turns=old[:cut]))))
            while added and cut < len(old) and added[0] == old[cut].id:  # an old token that still matches stays
                added, cut = added[1:], cut + 1
            kept.append(Row(row.first, 0, old[:cut]))
            tokens.append(added)
        return self.new_turn(state, kept, tokens, whole=whole)

    def new_turn(self, state: fd.State, rows: list[Row], added: list[list[int]], *, whole: bool = False) -> Node:
        rows = [replace(row, turns=(*row.turns, *map(Token, ids, ids))) for row, ids in zip(rows, added, strict=True)]
        rows = [replace(row, budget=min(self.random.randint(2, 12), self.room(row))) for row in rows]
        tokens = [[*self.prompts[row.first], *map(_id, row.turns)] for row in rows] if whole else added
        return self.case(fd.next_turn, state, tokens, max_new_tokens=[row.budget for row in rows], whole=whole), rows

    def join(self, state: fd.State, rows: list[Row]) -> Node:
        other, more = self.random.choice(self.visited)
        other = self.case(fd.forward, self.model, other) if self.random.random() < 0.5 else self.bare(other)
        state, rows = self.case(fd.concat_rows, [state, other]), rows + more
        return (state, rows) if len(rows) <= 4 else self.select(state, rows)

    def bare(self, state: fd.State) -> fd.State:
        """The state without its logits, and perhaps without its cache."""
        state = self.case(fd.without_cache, state) if self.random.random() < 0.5 else state
        return state if state.logits is None else self.case(fd.with_logits, state, None)

    def borrow(self, state: fd.State, rows: list[Row]) -> Node:
        donors = [donor for donor, _ in self.random.choices(self.visited, k=2)]
        return self.case(fd.with_cache, self.bare(state), *donors), rows

    def together(self, state: fd.State, rows: list[Row]) -> Node:
        other, more = self.random.choice(self.visited)
        states = [self.bare(state), self.bare(other)]
        limit = max(9, len(rows), len(more)) if self.random.random() < 0.5 else None
        for _ in range(sum(int(each.length.sum()) for each in states) + 2):  # each call runs a token or more
            if all(each.logits is not None for each in states):
                break
            try:
                states = self.case(fd.forward_all, self.model, states, max_tokens=limit)
            except CannotSplit:
                limit = None
        self.case.expect(all(each.logits is not None for each in states), "`forward_all` never completes its states.")
        self.check(states[1], more)
        return states[0], rows

    def chunked(self, state: fd.State, rows: list[Row]) -> Node:
        try:
            return self.case(fd.forward, self.model, self.bare(state), chunk=self.random.choice([2, 9])), rows
        except CannotSplit:
            return state, rows

    def copy(self, state: fd.State, rows: list[Row]) -> Node:
        return self.case(copy.deepcopy, state) if self.random.random() < 0.5 else self.case(_mapped, state), rows


def _mapped(state: fd.State) -> fd.State:
    return tree_map(lambda leaf: leaf, state)


def _id(token: Token) -> int:
    return token.id


def _is_generated(token: Token) -> bool:
    return not token.inserted
