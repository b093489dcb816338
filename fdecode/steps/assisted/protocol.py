"""What a drafter is."""

from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any, Protocol, SupportsFloat, TypeAlias, cast, runtime_checkable

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fdecode import extend
from fdecode.core import public as fd
from fdecode.processors.compose import Chain, Processor
from fdecode.processors.rule import Rule

Memo: TypeAlias = Any
"""Whatever a drafter keeps from one call to the next."""

Choose: TypeAlias = Callable[..., fd.State]
"""`choose(logits, state)`, as in `DraftRequest`."""

Drafts: TypeAlias = Int[Tensor, "_batch _branches _n"]
"""On the host. Each branch is padded with -1."""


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
        hidden_states: For each of the drafter's `layers`, the target's `[batch, n, width]` for the tokens that it has
            run since the drafter was last asked. Rows are padded on the left, and end just before their last token.
        positions: `[batch, n]`, the index of each of those tokens within its row, or -1 for padding.
        counts: On the host, how many tokens will be checked for each row. None stands for `count`.
        process: The processors that `choose` applies.
    """

    target: fd.Model
    state: fd.State
    count: int
    choose: Choose
    hidden_states: tuple[Float[Tensor, "batch n _"], ...] = ()
    positions: Int[Tensor, "batch n"] | None = None
    counts: Int[Tensor, "batch"] | None = None
    process: Processor | None = None

    def wanted(self) -> list[bool]:
        """Which rows are to have a draft."""
        return [True] * self.state.batch_size if self.counts is None else (self.counts > 0).tolist()


@runtime_checkable
class Drafter(Protocol):
    """Any function from a request and a memo to guesses of each row's next tokens, and a new memo.

    The guesses are `[batch, n]`, or `[batch, branches, n]` for several in each row. Each ends at its first -1. The memo
    is the drafter's own: None at first, and then what it last returned.

    It may have two attributes, each of which may also be a function of the target. `cost` is the time to draft a token,
    as a share of the target's step. `layers` are the indices of the target's hidden states that it reads.
    """

    def __call__(self, request: DraftRequest, memo: Memo, /) -> tuple[Int[Tensor, "batch ..."], Memo]: ...


def check_drafter(drafter: object) -> None:
    if isinstance(drafter, torch.nn.Module) or not callable(drafter):
        raise fd.DecodeError(
            f"`drafter` cannot be a {type(drafter).__name__}. Use `fd.draft_model(fd.wrap(module))` for a model, or "
            "`fd.draft_head(module)` for a head."
        )
    if isinstance(drafter, Rule | Chain) or hasattr(drafter, "forces"):
        raise fd.DecodeError("`drafter` cannot be a processor. Give that to `fd.assisted_step`, as `process`.")
    if isinstance(drafter, FunctionType) and drafter.__module__.startswith(("fdecode.steps.", "fdecode.api.")):
        raise fd.DecodeError(
            f"`drafter` cannot be `fd.{drafter.__name__}` itself. Call that, and pass what it returns."
        )


def cost_of(drafter: Drafter | None, target: fd.Model) -> float:
    cost = _attribute(drafter, "cost", target) or 0.0
    if not isinstance(cost, SupportsFloat) or not 0 <= float(cost) < torch.inf:
        raise fd.DecodeError(f"A drafter's `cost` must be a number, at least 0; got {cost!r:.60}.")
    return float(cost)


def layers_of(drafter: Drafter | None, target: fd.Model) -> tuple[int, ...]:
    layers = _attribute(drafter, "layers", target)
    if layers is None:
        return ()
    if not isinstance(layers, tuple | list | range) or not all(type(layer) is int for layer in layers):
        raise fd.DecodeError(f"A drafter's `layers` must be a list of indices of hidden states, got {layers!r:.60}.")
    return tuple(cast(list[int], layers))


def _attribute(drafter: Drafter | None, name: str, target: fd.Model) -> object:
    value = getattr(drafter, name, None)
    return value(target) if callable(value) else value


def ask(drafter: Drafter, request: DraftRequest, memo: Memo) -> tuple[Drafts, Memo]:
    """Its guesses, each up to its first id outside the vocabulary, and its row's count."""
    state, result = request.state, drafter(request, memo)
    is_pair = isinstance(result, tuple) and len(result) == 2
    drafts = extend.as_integers(result[0], "drafter", torch.device("cpu")) if is_pair else None
    if drafts is None or drafts.ndim not in (2, 3) or len(drafts) != state.batch_size:
        shapes = f"[{state.batch_size}, n] or [{state.batch_size}, branches, n]"
        raise fd.DecodeError(f"`drafter` must return (tokens, memo), with tokens of shape {shapes}.")
    drafts = (drafts if drafts.ndim == 3 else drafts[:, None])[..., : request.count]
    drafts = drafts if drafts.shape[1] else drafts.new_zeros(len(drafts), 1, 0)
    drafts = drafts.where(((drafts >= 0) & (drafts < state.vocab_size)).cumprod(2).bool(), -1)
    return drafts if request.counts is None else cut(drafts, request.counts[:, None]), result[1]


def cut(drafts: Drafts, lengths: Int[Tensor, "_batch _"]) -> Drafts:
    """With at most so many tokens in each branch, and no column that is all padding."""
    if not drafts.shape[2]:
        return drafts
    drafts = drafts.where(torch.arange(drafts.shape[2], device="cpu") < lengths[..., None], -1)
    return drafts[..., : int((drafts >= 0).flatten(0, 1).any(0).sum())]
