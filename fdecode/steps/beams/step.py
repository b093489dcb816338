"""The step that all beam searches share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from fdecode import extend
from fdecode.core import public as fd
from fdecode.processors.compose import Processor, apply_processor
from fdecode.processors.matching import by_token
from fdecode.steps.beams.search import Extensions
from fdecode.steps.beams.state import BeamState, Hypotheses, hypotheses_of, mark_beam_sizes
from fdecode.steps.candidates import forward_in_turns, repeated, rows_of

Scorer: TypeAlias = Callable[[fd.State, Float[Tensor, "candidates"]], Float[Tensor, "candidates"]]


@dataclass(frozen=True, eq=False)
class _Choice:
    """What one group of beams does at this step."""

    beam: Int[Tensor, "batch width"]  # among all the prompt's beams
    token: Int[Tensor, "batch width"]  # -1 for a dead beam
    rank: Float[Tensor, "batch width"]
    cum_logprob: Float[Tensor, "batch width"]
    path: Int[Tensor, "batch width steps"]
    ended: Hypotheses
    taken: Int[Tensor, "batch _"]  # the tokens of those that go on and of those that end, or -1
    failed: Bool[Tensor, "batch"]


def beam_step(
    model: fd.Model,
    beams: BeamState,
    *,
    process: Processor | None = None,
    score: Scorer | None = None,
    low_memory: bool = False,
) -> BeamState:
    """Extend every live beam by a token, keep the best, and set aside those that end.

    >>> beams = fd.beam_step(counter, fd.beam_init(fd.init(counter, [[0]], max_new_tokens=3), num_beams=2))
    >>> beams.live.batch_size, beams.live.new_ids[0].tolist()
    (2, [1])

    Args:
        model: The model.
        beams: From `beam_init` or one of its variants.
        process: Applied to each beam's log-probabilities.
        score: `score(candidates, logprobs)` gives each row of the `State` `candidates` the score that it competes by,
            in place of its cumulative log-probability `logprobs`. Rows of one prompt are adjacent.
        low_memory: Run one beam of each prompt at a time.
    """
    if not isinstance(beams, BeamState):
        raise fd.DecodeError(f"`beams` must come from `fd.beam_init` or a variant of it, got a {type(beams).__name__}.")
    live = _forward_beams(model, beams, low_memory)
    assert live.logits is not None
    step_logprobs = beams.search.step_logprobs(apply_processor(process, live.logits.log_softmax(-1), live))
    choices: list[_Choice] = []
    for _ in range(beams.search.groups):
        choices.append(_choose(beams, extend.tokens_only(live), step_logprobs, choices, score))
    beams = _advance(beams, choices, live)
    beam, token = _joined(choices, "beam"), _joined(choices, "token").where(beams.ranks.isfinite(), -1)
    # The stop has been asked about these already.
    live = _extended(fd.with_stop(live, None), step_logprobs, beam, token)
    if torch.compiler.is_compiling():
        mark_beam_sizes(beams)
    return replace(beams, live=fd.with_stop(live, beams.start.stop))


def _joined(choices: list[_Choice], name: str) -> Shaped[Tensor, "batch beams ..."]:
    return torch.cat([getattr(choice, name) for choice in choices], dim=1)


def _forward_beams(model: fd.Model, beams: BeamState, low_memory: bool) -> fd.State:
    batch, count = beams.ranks.shape
    if beams.live.batch_size != batch * count:  # the prompt runs once, not once for each beam
        return repeated(fd.forward(model, beams.live), count)
    return forward_in_turns(model, beams.live, count) if low_memory else fd.forward(model, beams.live)


def _extended(
    live: fd.State,
    step_logprobs: Float[Tensor, "rows vocab"],
    beam: Int[Tensor, "batch n"],
    token: Int[Tensor, "batch n"],
    keep_keys: bool = False,
) -> fd.State:
    """A row for each extension: a copy of its beam, with its token appended."""
    if live.record.raw_logprobs is None and not live.tracks:  # only those need a copy of the scores for each row
        return fd.append(extend.select_among(fd.with_logits(live, None), beam, keep_keys=keep_keys), token.flatten())
    scores = step_logprobs[rows_of(beam, live.batch_size // beam.shape[0])]
    return fd.append(extend.select_among(live, beam, keep_keys=keep_keys), token.flatten(), logits=scores)


def _choose(
    beams: BeamState,
    live: fd.State,
    step_logprobs: Float[Tensor, "rows vocab"],
    earlier: list[_Choice],
    score: Scorer | None,
) -> _Choice:
    """Propose extensions of the next group, try them, and sort them into those that go on and those that end."""
    search, (batch, count) = beams.search, beams.ranks.shape
    first = len(earlier) * search.width
    own = slice(first, first + search.width)
    own_logprobs = step_logprobs.reshape(batch, count, -1)[:, own]
    penalties = _diversity_penalties(beams, earlier, step_logprobs) if earlier else None
    cum_logprobs, failed = _accumulate(beams, own_logprobs, own, penalties)
    members = torch.arange(count, device=cum_logprobs.device)[own].expand(batch, -1)
    group = live if search.groups == 1 else extend.select_among(live, members)
    extensions = search.propose(group, cum_logprobs, beams.ranks[:, own])

    beam, token = extensions.beam + first, extensions.token.where(extensions.rank > -torch.inf, -1)
    # Only a scorer or a stop could draw from a candidate's key, so otherwise none is derived.
    candidates = _extended(live, step_logprobs, beam, token, keep_keys=score is None and live.stop is None)
    cum_logprob = cum_logprobs.flatten(1).gather(1, extensions.beam * cum_logprobs.shape[2] + extensions.token)
    rank = extensions.rank if score is None else _scored(score, candidates, cum_logprob, extensions)
    failed, rank = failed | rank.isnan().any(1), rank.masked_fill(rank.isnan(), -torch.inf)
    prompts = torch.arange(batch, device=beam.device)[:, None]
    path = torch.cat([beams.paths[prompts, beam], rows_of(beam, count).reshape(batch, -1, 1)], dim=2)

    priority, may_end = search.prioritize(candidates, rank)
    over = candidates.finished.reshape(rank.shape)
    if penalties is not None:  # an eos has competed with its penalty, but is scored without, as in transformers
        refund = (penalties * extend.eos_mask(live)).gather(1, extensions.token)
        cum_logprob = cum_logprob + refund
        rank = rank + refund if score is None else rank
    final = search.final_rank(rank, candidates.new_length.reshape(rank.shape)).where(over & may_end, -torch.inf)
    kept = priority.masked_fill(over, -torch.inf).argsort(dim=1, descending=True, stable=True)[:, : search.width]
    going_on = (each[prompts, kept] for each in (beam, token, rank.masked_fill(over, -torch.inf), cum_logprob, path))
    taken = torch.cat([token.where(rank.isfinite() & ~over, -1)[prompts, kept], token.where(final.isfinite(), -1)], 1)
    return _Choice(*going_on, hypotheses_of(candidates, final, cum_logprob, path), taken, failed)  # pyright: ignore[reportCallIssue]


def _diversity_penalties(
    beams: BeamState, earlier: list[_Choice], like: Float[Tensor, "rows vocab"]
) -> Float[Tensor, "batch vocab"]:
    taken = _joined(earlier, "taken")
    counts = by_token(taken, torch.ones_like(taken, dtype=like.dtype), like.shape[1], "sum")
    return beams.search.diversity_penalty * counts


def _accumulate(
    beams: BeamState,
    step_logprobs: Float[Tensor, "batch width vocab"],
    own: slice,
    penalties: Float[Tensor, "batch vocab"] | None,
) -> tuple[Float[Tensor, "batch width vocab"], Bool[Tensor, "batch"]]:
    """The cumulative log-probability of each extension of one group, and the prompts in which a live beam has NaN."""
    cum_logprobs = beams.cum_logprobs[:, own, None] + step_logprobs
    if penalties is not None:
        cum_logprobs = cum_logprobs - penalties[:, None]
    alive, broken = beams.ranks[:, own].isfinite(), ~(cum_logprobs.amax(2) < torch.inf)
    if not extend.on_host(cum_logprobs) or (broken | ~alive).any():  # on the host, skip a pass that bans nothing
        cum_logprobs = cum_logprobs.masked_fill((broken | ~alive)[..., None], -torch.inf)
    return cum_logprobs, (broken & alive).any(1)


def _scored(
    score: Scorer, candidates: fd.State, cum_logprob: Float[Tensor, "batch n"], extensions: Extensions
) -> Float[Tensor, "batch n"]:
    scores = extend.check_result("`score`", score(candidates, cum_logprob.flatten().clone()), [candidates.batch_size])
    return scores.to(cum_logprob).reshape(cum_logprob.shape).where(extensions.rank > -torch.inf, -torch.inf)


def _advance(beams: BeamState, choices: list[_Choice], live: fd.State) -> BeamState:
    """Merge the new results with the old, and close the searches that cannot improve on theirs."""
    search, batch = beams.search, beams.ranks.shape[0]
    ranks, logprobs, paths = (_joined(choices, name) for name in ("rank", "cum_logprob", "path"))
    fresh, *others = (choice.ended for choice in choices)
    if others:
        fresh = fresh.map(lambda *groups: torch.stack(groups, 1).flatten(0, 1), *others)
    ended = beams.ended.merged(fresh)
    failed = beams.failed | torch.stack([choice.failed for choice in choices]).any(0)

    best = ranks.reshape(-1, search.width).amax(1)
    length = live.new_length.reshape(-1, search.width).amax(1) + 1
    bound, worst = search.best_attainable(best, length, live.max_new_tokens[:: search.width]), ended.rank[:, -1]
    done = (best.isneginf() | (worst.isfinite() & (bound <= worst))).reshape(batch, -1) | failed[:, None]
    ranks = ranks.masked_fill(done.repeat_interleave(search.width, dim=1), -torch.inf)
    return replace(beams, ranks=ranks, cum_logprobs=logprobs, paths=paths, ended=ended, done=done, failed=failed)
