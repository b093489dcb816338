"""The step that all beam searches share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from fdecode.core.edit import append
from fdecode.core.errors import DecodeError
from fdecode.core.forward import forward
from fdecode.core.model import Model
from fdecode.core.prompt import Source
from fdecode.core.record import Record
from fdecode.core.rows import select_rows
from fdecode.core.shapes import take_columns
from fdecode.core.state import State
from fdecode.core.tracing import on_host
from fdecode.core.tree import evolve
from fdecode.processors.compose import Processor, processed
from fdecode.processors.matching import by_token
from fdecode.steps.beams.search import Proposals
from fdecode.steps.beams.state import BeamState, Hypotheses, hypotheses_of, mark_search_sizes
from fdecode.steps.candidates import forward_in_turns, repeated, rows_of


@dataclass(frozen=True, eq=False)
class _Choice:
    """What one group of beams does at this step."""

    beam: Int[Tensor, "batch width"]  # among all the prompt's beams
    token: Int[Tensor, "batch width"]  # -1 for a dead beam
    rank: Float[Tensor, "batch width"]
    total: Float[Tensor, "batch width"]
    path: Int[Tensor, "batch width steps"]
    ended: Hypotheses
    failed: Bool[Tensor, "batch"]


def beam_step(
    model: Model,
    beams: BeamState,
    *,
    process: Processor | None = None,
    score: Callable[..., Any] | None = None,
    low_memory: bool = False,
) -> BeamState:
    """Extend every live beam by a token, keep the best, and set aside those that end.

    Args:
        model: The model.
        beams: From `beam_init` or one of its variants.
        process: Applied to each beam's log-probabilities.
        score: `score(candidates, logprobs)` gives each row of the `State` `candidates` the score that it competes by,
            in place of its total log-probability `logprobs`. Rows of one prompt are adjacent.
        low_memory: Run one beam of each prompt at a time.
    """
    if not isinstance(beams, BeamState):
        raise DecodeError(f"`beams` must come from `fd.beam_init` or a variant of it, got a {type(beams).__name__}.")
    live = _with_logits(model, beams, low_memory)
    assert live.logits is not None
    gains = beams.search.gains(processed(process, live.logits.log_softmax(-1), live))
    choices: list[_Choice] = []
    for _ in range(beams.search.groups):
        choices.append(_choose(beams, _tokens_only(live), gains, choices, score))
    beams = _with_choices(beams, choices, live)
    beam, token = (torch.cat([getattr(choice, name) for choice in choices], dim=1) for name in ("beam", "token"))
    # The stop has been asked about these already.
    live = _extended(evolve(live, stop=None), gains, beam, token.where(beams.ranks.isfinite(), -1))
    if torch.compiler.is_compiling():
        mark_search_sizes(beams)
    return evolve(beams, live=evolve(live, stop=beams.start.stop))


def _with_logits(model: Model, beams: BeamState, low_memory: bool) -> State:
    batch, count = beams.ranks.shape
    if beams.live.batch_size != batch * count:  # the prompt runs once, not once for each beam
        return repeated(forward(model, beams.live), count)
    return forward_in_turns(model, beams.live, count) if low_memory else forward(model, beams.live)


def _tokens_only(state: State) -> State:
    """Without what only the model reads, so that selecting many rows of it is cheap."""
    source, record = state.prompt.source, state.record
    source = source and Source(
        {k: v for k, v in source.inputs.items() if k in ("input_ids", "attention_mask")}, None, None
    )
    return evolve(
        state,
        prompt=evolve(state.prompt, embeds=None, media={}, inputs={}, source=source),
        record=Record(record.kinds, record.raw_logprobs, record.processed_logprobs),
        cache=None,
    )


def _extended(
    live: State, gains: Float[Tensor, "rows vocab"], beam: Int[Tensor, "batch n"], token: Int[Tensor, "batch n"]
) -> State:
    rows = rows_of(beam, live.batch_size // beam.shape[0])
    if live.record.raw_logprobs is None:  # only the record needs a copy of the scores for each row
        return append(select_rows(evolve(live, logits=None), rows), token.flatten())
    return append(select_rows(live, rows), token.flatten(), logits=gains[rows])


def _choose(
    beams: BeamState,
    live: State,
    gains: Float[Tensor, "rows vocab"],
    earlier: list[_Choice],
    score: Callable[..., Any] | None,
) -> _Choice:
    """Propose extensions of the next group, try them, and sort them into those that go on and those that end."""
    search, (batch, count) = beams.search, beams.ranks.shape
    first = len(earlier) * search.width
    own = slice(first, first + search.width)
    totals, failed = _totals(beams, gains.reshape(batch, count, -1)[:, own], own, earlier)
    members = torch.arange(count, device=totals.device)[own].expand(batch, -1)
    group = live if search.groups == 1 else select_rows(live, rows_of(members, count))
    proposals = search.propose(group, totals, beams.ranks[:, own])

    beam, token = proposals.beam + first, proposals.token.where(proposals.rank > -torch.inf, -1)
    tried = _extended(live, gains, beam, token)
    total = totals.flatten(1).gather(1, proposals.beam * totals.shape[2] + proposals.token)
    rank = proposals.rank if score is None else _scored(score, tried, total, proposals)
    failed, rank = failed | rank.isnan().any(1), rank.masked_fill(rank.isnan(), -torch.inf)
    path = torch.cat([take_columns(beams.paths, beam), rows_of(beam, count).reshape(batch, -1, 1)], dim=2)

    claim, may_end = search.sort_out(tried, rank)
    over = tried.finished.reshape(rank.shape)
    final = search.final_rank(rank, tried.new_length.reshape(rank.shape)).where(over & may_end, -torch.inf)
    kept = claim.masked_fill(over, -torch.inf).argsort(dim=1, descending=True, stable=True)[:, : search.width]
    prompts = torch.arange(batch, device=kept.device)[:, None]
    going_on = (each[prompts, kept] for each in (beam, token, rank.masked_fill(over, -torch.inf), total, path))
    return _Choice(*going_on, hypotheses_of(tried, final, total, path), failed)  # pyright: ignore[reportCallIssue]


def _totals(
    beams: BeamState, gains: Float[Tensor, "batch width vocab"], own: slice, earlier: list[_Choice]
) -> tuple[Float[Tensor, "batch width vocab"], Bool[Tensor, "batch"]]:
    """The total of every extension of one group, and the prompts in which a live beam has no valid scores."""
    totals = beams.totals[:, own, None] + gains
    if earlier:
        taken = torch.cat([choice.token.where(choice.rank.isfinite(), -1) for choice in earlier], dim=1)
        counts = by_token(taken, torch.ones_like(taken, dtype=totals.dtype), totals.shape[2], "sum")
        totals = totals - beams.search.diversity_penalty * counts[:, None]
    alive, broken = beams.ranks[:, own].isfinite(), ~(totals.amax(2) < torch.inf)
    if not on_host(totals) or (broken | ~alive).any():
        totals = totals.masked_fill((broken | ~alive)[..., None], -torch.inf)
    return totals, (broken & alive).any(1)


def _scored(
    score: Callable[..., Any], tried: State, total: Float[Tensor, "batch n"], proposals: Proposals
) -> Float[Tensor, "batch n"]:
    scores = score(tried, total.flatten().clone())
    if not isinstance(scores, Tensor) or scores.shape != (tried.batch_size,):
        raise DecodeError(f"`score` must return a tensor with one number for each of {tried.batch_size} candidates.")
    return scores.to(total).reshape(total.shape).where(proposals.rank > -torch.inf, -torch.inf)


def _with_choices(beams: BeamState, choices: list[_Choice], live: State) -> BeamState:
    """Merge the new results with the old, and close the searches that cannot improve on theirs."""
    search, batch = beams.search, beams.ranks.shape[0]
    ranks, totals, paths = (torch.cat([getattr(c, name) for c in choices], dim=1) for name in ("rank", "total", "path"))
    fresh, *others = (choice.ended for choice in choices)
    if others:
        fresh = fresh.map(lambda *groups: torch.stack(groups, 1).flatten(0, 1), *others)
    ended = beams.ended.merged(fresh)
    failed = beams.failed | torch.stack([choice.failed for choice in choices]).any(0)

    best = ranks.reshape(-1, search.width).amax(1)
    length = live.new_length.reshape(-1, search.width).amax(1) + 1
    hope, worst = search.hope(best, length, live.max_new_tokens[:: search.width]), ended.rank[:, -1]
    done = (best.isneginf() | (worst.isfinite() & (hope <= worst))).reshape(batch, -1) | failed[:, None]
    ranks = ranks.masked_fill(done.repeat_interleave(search.width, dim=1), -torch.inf)
    return evolve(beams, ranks=ranks, totals=totals, paths=paths, ended=ended, done=done, failed=failed)
