"""Lay out each row's guesses as rows of a call. The planner runs once what they begin with in common."""

from typing import NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor

from fdecode.steps.assisted.protocol import Drafts


class Tree(NamedTuple):
    """All on the host. A guess that another begins with has no row of its own, but a row with no guess has one.

    drafts   1 2 3       tokens   1 2 3      owners   0      rows   0 0 1      sizes   4
             1 2 .                1 4 .               0
             1 4 .
    """

    drafts: Drafts
    tokens: Int[Tensor, "_rows _n"]
    owners: Int[Tensor, "_rows"]
    rows: Int[Tensor, "_batch _branches"]  # in which each guess runs
    sizes: Int[Tensor, "_batch"]  # its distinct tokens

    @property
    def forks(self) -> bool:
        return len(self.owners) > len(self.drafts)


def tree_of(drafts: Drafts) -> Tree:
    batch, branches, _ = drafts.shape
    if branches == 1:
        rows = torch.arange(batch, device="cpu")
        return Tree(drafts, drafts[:, 0], rows, rows[:, None], (drafts[:, 0] >= 0).sum(1))
    leaves, rows, sizes = list[int](), list[list[int]](), list[int]()
    for owner, guesses in enumerate(drafts.tolist()):
        guesses = [tuple(token for token in guess if token >= 0) for guess in guesses]
        row_of: dict[tuple[int, ...], int] = {}
        for branch, guess in sorted(enumerate(guesses), key=lambda each: -len(each[1])):
            if guess not in row_of:
                row_of = {guess[:end]: len(leaves) for end in range(len(guess) + 1)} | row_of
                leaves.append(owner * branches + branch)
        rows.append([row_of[guess] for guess in guesses])
        sizes.append(len(row_of) - 1)
    taken = drafts.new_tensor(leaves)
    return Tree(drafts, drafts.flatten(0, 1)[taken], taken // branches, *map(drafts.new_tensor, (rows, sizes)))
