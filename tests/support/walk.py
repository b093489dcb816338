"""The random programs of `fd.testing`, held against a family's own oracle, which knows nothing of fdecode."""

import random

import fdecode as fd
from fdecode.testing import case, walk
from tests.support.families import EOS


class Walk(walk.Walk):
    def __init__(self, family, seed, model=None):
        choose, model = random.Random(seed), model or family.model
        self.family, self.firsts = (
            family,
            family.rows([choose.randint(1, 7) for _ in range(choose.randint(1, 3))], seed),
        )
        inputs = family.batch(self.firsts, choose.choice(["left", "right"]))
        start = fd.init(model, **inputs, max_new_tokens=1, seed=seed, eos_token_id=EOS)
        super().__init__(case.Case(model, start, tolerance=1e-4), seed)

    def reference(self, first, tokens):
        return self.family.oracle(self.firsts[first], tokens)

    def go(self, moves, *, keep=True):
        with self.case.trying(2):
            super().go(moves, keep=keep)
