"""The state of a beam search."""

from __future__ import annotations

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from fdecode.core.edit import map_logprobs, trimmed
from fdecode.core.state import Finish, State
from fdecode.core.tracing import on_host
from fdecode.core.tree import evolve, mark_varying, pytree, static
from fdecode.steps.beams.search import Search
from fdecode.steps.candidates import repeated


@pytree
@dataclass(frozen=True, eq=False)
class Hypotheses:
    """So many completions for each search (a prompt, or one of its groups). A rank of -inf marks an empty place."""

    rank: Float[Tensor, "searches n"]
    total: Float[Tensor, "searches n"]
    path: Int[Tensor, "searches n steps"]  # the row of the beam that each token extended
    new_ids: Int[Tensor, "searches n new"]
    new_length: Int[Tensor, "searches n"]
    finish_reason: Int[Tensor, "searches n"]
    raw_logprobs: Float[Tensor, "searches n new"] | None
    processed_logprobs: Float[Tensor, "searches n new"] | None

    def map(self, change: Any, *others: Hypotheses) -> Hypotheses:
        names = [name for name, value in vars(self).items() if value is not None]
        return evolve(self, **{name: change(*(getattr(each, name) for each in (self, *others))) for name in names})

    def best(self, count: int) -> Hypotheses:
        """Among equals, the earlier one wins."""
        order = self.rank.argsort(dim=1, descending=True, stable=True)[:, :count]
        searches = torch.arange(order.shape[0], device=order.device)[:, None]
        return self.map(lambda field: field[searches, order])

    def merged(self, later: Hypotheses) -> Hypotheses:
        """The best of these and of `later` ones, which are a token longer."""

        def widened(old: Shaped[Tensor, "..."], new: Shaped[Tensor, "..."]) -> Shaped[Tensor, "..."]:
            return (torch.constant_pad_nd(old, (0, 1), -1) if old.ndim == 3 else old).to(new.dtype)

        earlier = self.map(widened, later)
        if on_host(later.rank) and later.rank.isneginf().all():
            return earlier
        return earlier.map(lambda *both: torch.cat(both, dim=1), later).best(self.rank.shape[1])


def hypotheses_of(
    rows: State, rank: Float[Tensor, "batch n"], total: Float[Tensor, "batch n"], path: Int[Tensor, "batch n steps"]
) -> Hypotheses:
    fields = (
        rows.new_ids,
        rows.new_length,
        rows.finish_reason,
        rows.record.raw_logprobs,
        rows.record.processed_logprobs,
    )
    return Hypotheses(rank, total, path, *(None if each is None else each.unflatten(0, rank.shape) for each in fields))  # pyright: ignore[reportArgumentType]


@pytree
@dataclass(frozen=True, eq=False, repr=False)
class BeamState:
    """A beam search under way. `beam_init` or one of its variants makes it, and `beam_step` moves it.

    Attributes:
        live: The beams, `num_beams` rows for each prompt (one, until the first step has run the prompt).
        ranks: What the live beams compete by. A dead one has -inf.
    """

    start: State
    live: State
    ranks: Float[Tensor, "batch beams"]
    totals: Float[Tensor, "batch beams"]
    paths: Int[Tensor, "batch beams steps"]
    ended: Hypotheses
    done: Bool[Tensor, "batch groups"]
    failed: Bool[Tensor, "batch"]
    search: Search = static()
    returned: int = static()

    @property
    def finished(self) -> Bool[Tensor, "batch"]:
        """Which prompts' searches are over."""
        return self.done.all(1)

    @property
    def state(self) -> State:
        """The results: `num_return_sequences` rows for each prompt, best first. They are empty until it has finished.

        Where there are fewer possible sequences, the rest stay empty and score -inf. A prompt with none has failed.
        """
        best, rows = self._results(), repeated(self.start, self.returned)
        over, found = self.finished.repeat_interleave(self.returned), best.rank.isfinite()
        nothing = ~found.reshape(-1, self.returned)[:, 0].repeat_interleave(self.returned)
        reason = best.finish_reason.where(found, int(Finish.STOP)).masked_fill(nothing, int(Finish.FAILED))
        record = evolve(rows.record, raw_logprobs=best.raw_logprobs, processed_logprobs=best.processed_logprobs)
        length = best.new_length.where(found, rows.new_length)
        # Where nothing was found, the place still holds the completion that the search began with.
        rows = evolve(rows, new_ids=best.new_ids, new_length=length, finish_reason=reason * over, record=record)
        record = map_logprobs(record, lambda logprobs: logprobs.where(rows.new_mask, 0))
        return trimmed(evolve(rows, new_ids=best.new_ids.where(rows.new_mask, rows.pad), record=record))

    @property
    def scores(self) -> Float[Tensor, "rows"]:
        """Each result's log-probability (or its scorer's score), divided by `new_length ** length_penalty`."""
        best = self._results()
        return self.search.reported(best.rank, best.total, best.new_length).where(best.rank.isfinite(), -torch.inf)

    @property
    def beam_indices(self) -> Int[Tensor, "rows steps"]:
        """For each token of each result, the row of `live` that it extended; then -1."""
        best = self._results()
        path = best.path.where(best.rank.isfinite()[:, None], -1)
        return path[:, : int((path >= 0).sum(1).max())]

    def _results(self) -> Any:
        """The best hypotheses of all groups, with one axis for prompts and places."""
        batch = self.done.shape[0]
        pooled = self.ended.map(lambda field: field.unflatten(0, (batch, -1)).flatten(1, 2))
        best = pooled.best(self.returned)
        shown = (self.finished & ~self.failed)[:, None]
        fields = vars(best) | {"rank": best.rank.where(shown, -torch.inf)}
        return SimpleNamespace(**{name: None if each is None else each.flatten(0, 1) for name, each in fields.items()})

    def __repr__(self) -> str:
        return f"BeamState(num_beams={self.ranks.shape[-1]}, steps={self.paths.shape[-1]}, start={self.start!r})"


def mark_search_sizes(beams: BeamState) -> None:
    mark_varying((beams.ranks, beams.totals, beams.paths, beams.ended, beams.done, beams.failed), length_axis=2)
