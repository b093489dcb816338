"""The state of assisted decoding, and how it begins."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from fdecode import extend
from fdecode.core import public as fd
from fdecode.steps.assisted.protocol import Drafter, Memo, check_drafter
from fdecode.steps.assisted.schedule import Schedule, has_room
from fdecode.steps.assisted.unseen import Unseen


@dataclass(frozen=True, eq=False)
class AssistedState:
    """Assisted decoding under way.

    Attributes:
        state: The rows so far, exactly as plain decoding would have them.
        drafted: How many tokens have been drafted for each row. What the branches of a tree share counts once.
        accepted: How many of those were kept.
    """

    state: fd.State
    drafted: Int[Tensor, "batch"]
    accepted: Int[Tensor, "batch"]
    drafter: Drafter
    memo: Memo
    schedule: Schedule
    unseen: Unseen

    @property
    def finished(self) -> Bool[Tensor, "batch"]:
        return self.state.finished

    def __repr__(self) -> str:
        return f"AssistedState(drafted={int(self.drafted.sum())}, accepted={int(self.accepted.sum())}) of {self.state}"


def assisted_init(
    state: fd.State, drafter: Drafter, *, draft_tokens: int = 3, max_draft_tokens: int = 24, adaptive: bool = True
) -> AssistedState:
    """Begin assisted decoding with one of the [drafters](assisted.md#drafters), or a `Drafter` of your own.

    Drafts have `draft_tokens`. If `adaptive`, only the first does, unless the batch keeps the device busy without. Each
    row's later ones have as many as pay, up to `max_draft_tokens`.

    >>> start = fd.assisted_init(fd.init(counter, [[0]], max_new_tokens=4), fd.draft_model(counter))
    >>> done = fd.assisted_step(counter, start)
    >>> fd.completions(done.state), done.accepted.tolist()
    ([[1, 2, 3, 4]], [3])
    """
    check_drafter(drafter)
    extend.check_state(state)
    extend.check_count("draft_tokens", draft_tokens)
    extend.check_count("max_draft_tokens", max_draft_tokens)
    longest, none = max_draft_tokens if adaptive else draft_tokens, torch.zeros_like(state.new_length)
    first = draft_tokens if not adaptive or has_room(state.batch_size, state.device) else 1
    schedule = Schedule.first(state.batch_size, first, longest, adaptive=adaptive)
    return AssistedState(state, none, none, drafter, None, schedule, Unseen.none(state.batch_size))
