"""What a drafter is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, runtime_checkable

from jaxtyping import Int
from torch import Tensor

from fdecode.core import public as fd

Memo: TypeAlias = Any
"""Whatever a drafter keeps from one call to the next."""

Choose: TypeAlias = Callable[..., fd.State]
"""`choose(logits, state)`, as in `DraftRequest`."""


@dataclass(frozen=True, eq=False)
class DraftRequest:
    """What a drafter is asked for.

    Attributes:
        target: The model that will check the draft.
        state: Its rows so far.
        count: How many tokens to draft at most.
        choose: `choose(logits, state)` is the state after the token that the target would take, given those logits. It
            has the same processors and the same noise, so a draft with the right logits is always accepted. It leaves
            out processors that are not `fd.rowwise`, and all of them while the state records activations.
    """

    target: fd.Model
    state: fd.State
    count: int
    choose: Choose


@runtime_checkable
class Drafter(Protocol):
    """Any function from a request and a memo to guesses of each row's next tokens, and a new memo.

    A row's guesses end at its first -1. The memo is the drafter's own: None at first, and then what it last returned.
    An attribute `cost`, if it has one, is the time to draft a token as a share of the target's step; or a function from
    the target to that.
    """

    def __call__(self, request: DraftRequest, memo: Memo, /) -> tuple[Int[Tensor, "batch n"], Memo]: ...
