"""Encode media once for rows that have the same, though their tokens before those differ.

Such rows take turns, in calls whose encoder is given the same media each time and so runs only in the first.
"""

from collections import Counter
from typing import NamedTuple, Protocol, runtime_checkable

import torch

from fdecode.core.base.pytrees import tensors_in
from fdecode.core.base.tracing import is_traced
from fdecode.core.forward.capability import capability_of
from fdecode.core.model.model import Batching, Model, ModelFn, amend
from fdecode.core.state.media import same_media
from fdecode.core.state.state import State


@runtime_checkable
class Encodes(Protocol):
    def remembering(self) -> ModelFn:
        """The same function, which keeps what its encoders of media give."""
        ...


class Turns(NamedTuple):
    model: Model  # which remembers its encodings
    groups: list[list[int]]  # of rows, no two of which have the same media


def sharers(state: State) -> list[int]:
    """For each row, the first whose media can be encoded in place of its own."""
    prompt, own = state.prompt, [*range(state.batch_size)]
    if len(own) < 2 or prompt.inputs or prompt.options or prompt.encoder:
        return own
    needs_gradients = torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in(prompt.media))
    return own if needs_gradients else same_media(prompt.media)


def turns_of(model: Model, state: State) -> Turns | None:
    """If some rows have the same media. Those with equally many copies go together, in the same order each time."""
    media, fn = state.prompt.media, model.fn
    if not media or is_traced() or any(each.together for each in media) or not isinstance(fn, Encodes):
        return None
    capability = capability_of(model)
    if capability.batching < Batching.ROWS or capability.lockstep or len(set(firsts := sharers(state))) == len(firsts):
        return None
    copies, seen = Counter(firsts), Counter[int]()
    groups: dict[tuple[int, int], list[int]] = {}
    for row, first in enumerate(firsts):
        groups.setdefault((copies[first], seen[first]), []).append(row)
        seen[first] += 1
    return Turns(amend(model, fn=fn.remembering()), [sorted(rows, key=firsts.__getitem__) for rows in groups.values()])
