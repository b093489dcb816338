"""Token ids that processors are given, and finding them in rows. -1 is no token, and matches nothing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from fdecode.core.public import DecodeError, State, last_tokens
from fdecode.extend import TensorLike, as_integers, host_array, last_insertion_end, on_host, to_device
from fdecode.processors.rule import Logits

IdsLike: TypeAlias = TensorLike | set[int] | frozenset[int]


@dataclass(frozen=True, eq=False)
class TokenIds:
    """Ids that a processor was built with. Only the logits can tell whether they are in the vocabulary."""

    name: str
    ids: Int[Tensor, "..."]
    highest: int

    def within(self, logits: Logits) -> Int[Tensor, "..."]:
        if self.highest >= logits.shape[1]:
            raise DecodeError(f"`{self.name}` holds id {self.highest}, outside the vocabulary of {logits.shape[1]}.")
        return to_device(self.ids, logits.device)


def token_ids(name: str, ids: object) -> TokenIds:
    ids = as_integers(sorted(ids) if isinstance(ids, set | frozenset) else ids, name).flatten().clone()
    if (ids < 0).any():
        raise DecodeError(f"`{name}` must hold token ids, got {int(ids.min())}.")
    return TokenIds(name, ids, max(ids.tolist(), default=-1))


def history(state: State) -> Int[Tensor, "batch length"]:
    """All of each row's real tokens, right-aligned after -1."""
    return last_tokens(state, state.ids.shape[1])


def suffix_matches(text: Int[Tensor, "batch length"], tail: Int[Tensor, "batch n"]) -> Int[Tensor, "batch length"]:
    """For each token of `text`, how many of those just before it are the same as the end of `tail`.

    text  5 6 7 5 6 8    tail  5 6
          0 0 2 0 0 2
    """
    n, length = tail.shape[1], text.shape[1]
    if n == 0:
        return torch.zeros_like(text)
    padded, tail = torch.constant_pad_nd(text, (n, 0), -1), tail.where(tail >= 0, -2)
    if (tokens := host_array(padded)) is not None:  # one step back at a time, for as long as anything matches
        matching, counts, wanted = np.ones(text.shape, bool), np.zeros(text.shape, np.int32), tail.numpy()
        for back in range(1, n + 1):
            matching &= tokens[:, n - back : n - back + length] == wanted[:, n - back, None]
            if not matching.any():
                break
            counts += matching
        return torch.from_numpy(counts).long()
    # With the short axis in the middle, each operation runs along whole rows.
    same = padded.unfold(1, n, 1)[:, :length].mT.flip(1) == tail.flip(1)[..., None]
    return same.cumprod(1).sum(1)


def by_token(
    tokens: Int[Tensor, "batch length"], values: Float[Tensor, "batch length"], vocab: int, reduce: str
) -> Logits:
    """Reduce each row's values (by "sum" or "amax") for each token id, starting from 0."""
    slots = _slots(tokens, vocab)
    return values.new_zeros(tokens.shape[0], vocab + 1).scatter_reduce(1, slots, values, reduce)[:, :vocab]


def occurs(tokens: Int[Tensor, "batch length"], vocab: int) -> Bool[Tensor, "batch vocab"]:
    seen = tokens.new_zeros(tokens.shape[0], vocab + 1, dtype=torch.bool)
    return seen.scatter(1, _slots(tokens, vocab), True)[:, :vocab]


def _slots(tokens: Int[Tensor, "batch length"], vocab: int) -> Int[Tensor, "batch length"]:
    """The tokens, with -1 and other invalid ids sent to a spare slot after the vocabulary."""
    return tokens.where((tokens >= 0) & (tokens < vocab), vocab)


def change_tokens(
    logits: Logits, tokens: Int[Tensor, "batch length"], change: Callable[[Float[Tensor, "_ _"]], Float[Tensor, "_ _"]]
) -> Logits:
    """Apply `change`, which works entry by entry, once to the score of each token that a row lists."""
    if not on_host(logits) or (torch.is_grad_enabled() and logits.requires_grad):
        return change(logits).where(occurs(tokens, logits.shape[1]), logits)
    # Rows are far shorter than the vocabulary. A token listed twice is just written twice.
    listed = (tokens >= 0) & (tokens < logits.shape[1])
    changed = change(logits.gather(1, tokens * listed))
    rows, columns = listed.nonzero(as_tuple=True)
    return logits.index_put((rows, tokens[rows, columns]), changed[rows, columns])


@dataclass(frozen=True, eq=False)
class Sequences:
    """Sequences of ids, `[count, longest]`, right-aligned after -1."""

    tokens: TokenIds

    def begun(self, state: State) -> Bool[Tensor, "batch count"]:
        """Whether each row ends with all of each sequence but its last token."""
        prefixes = to_device(self.tokens.ids[:, :-1], state.device)
        return _ends_with(last_tokens(state, prefixes.shape[1]), prefixes)

    def completed(self, state: State) -> Bool[Tensor, "batch count"]:
        """Whether each row's completion ends with each sequence, all of it after the last insertion."""
        ids, since = to_device(self.tokens.ids, state.device), state.new_length - last_insertion_end(state)
        return _ends_with(last_tokens(state, ids.shape[1]), ids) & (since[:, None] >= (ids >= 0).sum(1))

    def found(self, state: State) -> Bool[Tensor, "batch count"]:
        """Whether each row's completion contains each sequence."""
        return self.ends_in(state.new_ids.where(state.new_mask, -1)).any(1)

    def ends_in(self, text: Int[Tensor, "batch n"]) -> Bool[Tensor, "batch n+1 count"]:
        """Whether the first 0, 1, ... n tokens of each row end with each sequence."""
        ids = to_device(self.tokens.ids, text.device)
        windows = torch.constant_pad_nd(text, (ids.shape[1], 0), -1).unfold(1, ids.shape[1], 1)
        return _ends_with(windows.flatten(0, 1), ids).unflatten(0, windows.shape[:2])


def _ends_with(tails: Int[Tensor, "batch n"], endings: Int[Tensor, "count n"]) -> Bool[Tensor, "batch count"]:
    return ((tails[:, None] == endings) | (endings < 0)).all(-1)


def sequences(name: str, lists: object) -> Sequences:
    rows = getattr(lists, "tolist", lambda: lists)()
    if not isinstance(rows, list | tuple) or not all(hasattr(row, "__len__") and len(row) for row in rows):
        raise DecodeError(f"`{name}` must be a list of sequences of token ids, none of them empty; got {lists!r:.60}.")
    rows = [token_ids(name, row).ids.tolist() for row in rows]
    longest = max(map(len, rows), default=1)
    ids = torch.tensor([[-1] * (longest - len(row)) + row for row in rows], dtype=torch.long).reshape(-1, longest)
    return Sequences(TokenIds(name, ids, max(map(max, rows), default=-1)))
