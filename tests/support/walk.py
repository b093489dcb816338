"""A seeded random walk over the state's functions, beside a list of plain rows that says what each should hold."""

import copy
import pickle
import random
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch.utils._pytree import tree_map

import fdecode as fd
from tests.support.families import EOS, PACKED, VOCAB, WORDS, Row, assert_close

MOVES = (
    "step",
    "append",
    "rewind",
    "select",
    "reorder",
    "turn",
    "each",
    "join",
    "borrow",
    "together",
    "chunked",
    "copy",
)


@dataclass(frozen=True)
class Expected:
    first: Row
    budget: int
    turns: tuple = ()  # the tokens between the first prompt and the completion
    new: tuple = ()

    @property
    def finished(self):
        return len(self.new) >= self.budget or self.new[-1:] == (EOS,)

    def plus(self, tokens):
        row = self
        for token in tokens:
            row = row if row.finished else replace(row, new=(*row.new, token))
        return row


class Walk:
    """Every state that it makes stays in `visited`, and any of them may be continued."""

    def __init__(self, family, seed, model=None):
        self.family, self.model, self.random = family, model or family.model, random.Random(seed)
        rows = family.rows([self.random.randint(1, 7) for _ in range(self.random.randint(1, 3))], seed)
        budgets = [self.random.randint(2, 14) for _ in rows]
        inputs = family.batch(rows, self.random.choice(["left", "right"]))
        state = fd.init(self.model, **inputs, max_new_tokens=budgets, seed=seed, eos_token_id=EOS)
        self.visited = [(state, [Expected(row, budget) for row, budget in zip(rows, budgets, strict=True)])]

    def go(self, moves, *, keep=True):
        """Without `keep`, old states die, and so the cache's buffers are reused."""
        for _ in range(moves):
            state, rows = self.random.choice(self.visited) if self.random.random() < 0.2 else self.visited[-1]
            state, rows = self.move(self.random.choice(["step", "step", *MOVES]), state, rows)
            if self.random.random() < 0.6:
                state = self.check(state, rows)
            self.visited = [*self.visited[0 if keep else -1 :], (state, rows)]

    def move(self, name, state, rows):
        state, rows = getattr(self, name)(state, rows)
        assert fd.completions(state) == [list(row.new) for row in rows]
        assert state.finished.tolist() == [row.finished for row in rows]
        return state, rows

    def check(self, state, rows):
        state = fd.forward(self.model, state)
        assert state.logits.isfinite().all()
        for logits, row in zip(state.logits, rows, strict=True):
            if not row.finished:
                assert_close(logits, self.family.oracle(row.first, row.turns + row.new))
        return state

    def tokens(self, batch, count):
        return [[self.random.randrange(VOCAB) for _ in range(count)] for _ in range(batch)]

    def masked_tokens(self, batch):
        count = self.random.randint(1, 4)
        mask = [[self.random.random() < 0.7 for _ in range(count)] for _ in range(batch)]
        return self.tokens(batch, count), mask if self.random.random() < 0.6 else None

    def step(self, state, rows):
        state = fd.sample_step(self.model, state, process=fd.temperature(3.0))
        return state, [row.plus(new[len(row.new) :]) for row, new in zip(rows, fd.completions(state), strict=True)]

    def append(self, state, rows):
        tokens, mask = self.masked_tokens(len(rows))
        return fd.append(state, tokens, mask=mask), _plus(rows, tokens, mask, len(tokens[0]))

    def each(self, state, rows):
        tokens, mask = self.masked_tokens(len(rows))
        states = fd.forward_each(self.model, state, tokens, mask=mask)
        assert len(states) == len(tokens[0]) + 1
        after = [(each, _plus(rows, tokens, mask, count)) for count, each in enumerate(states)]
        for each, expected in after:
            assert each.logits is not None
            self.check(each, expected)
        return self.random.choice(after)

    def rewind(self, state, rows):
        counts = [self.random.randint(0, len(row.new)) for row in rows]
        counts = [min(counts)] * len(rows) if self.random.random() < 0.5 else counts
        shorter = [replace(row, new=row.new[: len(row.new) - n]) for row, n in zip(rows, counts, strict=True)]
        return fd.rewind(state, counts), shorter

    def select(self, state, rows, count=None):
        picks = self.random.choices(range(len(rows)), k=count or self.random.randint(1, 4))
        return fd.select_rows(state, picks), [rows[pick] for pick in picks]

    def join(self, state, rows):
        other, more = self.random.choice(self.visited)
        state, rows = (
            fd.concat_rows([state, self.random.choice([fd.without_cache(other), fd.forward(self.model, other)])]),
            rows + more,
        )
        return (state, rows) if len(rows) <= 4 else self.select(state, rows)

    def borrow(self, state, rows):
        donors = [donor for donor, _ in self.random.choices(self.visited, k=2)]
        state = fd.without_cache(state) if self.random.random() < 0.5 else state
        return fd.with_cache(fd.with_logits(state, None), *donors), rows

    def together(self, state, rows):
        other, more = self.random.choice(self.visited)
        states, limit = [fd.with_logits(state, None), fd.without_cache(other)], self.limit(4)
        if self.family.name not in (*PACKED, "bloom", "own_cache") and max(len(rows), len(more)) > 1:
            limit = None  # such a cache may not hold rows that have come unequally far
        for _ in range(500):
            if any(each.logits is None for each in states):
                states = fd.forward_all(self.model, states, max_tokens=limit)
        assert all(each.logits is not None for each in states)
        self.check(states[1], more)
        return states[0], rows

    def chunked(self, state, rows):
        state = fd.without_cache(state) if self.random.random() < 0.5 else state
        return fd.forward(self.model, fd.with_logits(state, None), chunk=self.limit(2)), rows

    def limit(self, least):
        return self.random.choice([None, least, 9]) if self.model.signature.cache_keyword else None

    def copy(self, state, rows):
        ways = [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each)), partial(tree_map, lambda leaf: leaf)]
        return self.random.choice(ways)(state), rows

    def reorder(self, state, rows):
        """As beam search does: copies of one row go their own ways, and then swap."""
        state, rows = fd.select_rows(fd.forward(self.model, state), [0] * 3), rows[:1] * 3
        for _ in range(3):
            state, rows = self.select(*self.step(state, rows), count=3)
        return state, rows

    def turn(self, state, rows):
        whole, budget = self.random.random() < 0.5, self.random.randint(1, 12)
        added = [self.random.choices(WORDS, k=self.random.randint(0, 5)) for _ in rows]
        kept = [row.turns + row.new for row in rows]
        kept = [old[: self.random.randint(0, len(old))] for old in kept] if whole else kept
        rows = [Expected(row.first, budget, (*old, *new)) for row, old, new in zip(rows, kept, added, strict=True)]
        tokens = [[*row.first.prompt, *row.turns] for row in rows] if whole else added
        return fd.next_turn(state, tokens, max_new_tokens=budget, whole=whole), rows


def _plus(rows, tokens, mask, count):
    tokens = torch.tensor(tokens)[:, :count]
    mask = torch.ones_like(tokens).bool() if mask is None else torch.tensor(mask)[:, :count]
    return [row.plus(new[taken].tolist()) for row, new, taken in zip(rows, tokens, mask, strict=True)]
