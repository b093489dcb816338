"""Begin a beam search. Each variant checks its settings, and all are moved by `beam_step`."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch

from fdecode import extend
from fdecode.core import public as fd
from fdecode.steps.beams.constrained import Constrained, read_constraints
from fdecode.steps.beams.search import Search
from fdecode.steps.beams.state import BeamState, hypotheses_of, mark_beam_sizes
from fdecode.steps.beams.stochastic import Stochastic
from fdecode.steps.candidates import check_copies, repeated


def beam_init(
    state: fd.State,
    num_beams: int,
    *,
    num_return_sequences: int = 1,
    length_penalty: float = 1.0,
    early_stopping: bool | Literal["never"] = False,
    num_candidates: int | None = None,
) -> BeamState:
    """Search for each row's likeliest completions.

    >>> beams = fd.beam_init(fd.init(counter, [[0]], max_new_tokens=3), num_beams=2)
    >>> fd.completions(fd.run(partial(fd.beam_step, counter), beams).state)
    [[1, 2, 3]]

    Args:
        state: The prompts.
        num_beams: How many hypotheses are kept for each.
        num_return_sequences: How many results each gets.
        length_penalty: A result's score is its log-probability over its count of new tokens to this power.
        early_stopping: When a search that has `num_beams` results ends. True: at once. False: when no live beam would
            beat them at its present length. "never": when none can at any length.
        num_candidates: How many extensions are tried at each step, and so shown to a scorer. By default twice
            `num_beams`, and as many again for each further eos id.
    """
    settings = _settings(state, num_beams, length_penalty, early_stopping)
    if num_candidates is not None:
        extend.check_count("num_candidates", num_candidates, num_beams)
        settings["num_candidates"] = num_candidates
    return _begin(state, Search(**settings), num_return_sequences)


def beam_sample_init(
    state: fd.State, num_beams: int, *, num_return_sequences: int = 1, length_penalty: float = 1.0
) -> BeamState:
    """Sample `num_beams` distinct completions of each row, exactly as if drawn one by one without replacement.

    The results are in the order of those draws. `length_penalty` affects only the scores that they report.

    >>> beams = fd.beam_sample_init(fd.init(counter, [[0]], max_new_tokens=2, seed=0), 3, num_return_sequences=2)
    >>> fd.completions(fd.run(partial(fd.beam_step, counter), beams).state)
    [[1, 2], [1, 1]]
    """
    return _begin(state, Stochastic(**_settings(state, num_beams, length_penalty, False)), num_return_sequences)


def group_beam_init(
    state: fd.State,
    num_beams: int,
    num_beam_groups: int,
    diversity_penalty: float,
    *,
    num_return_sequences: int = 1,
    length_penalty: float = 1.0,
    early_stopping: bool | Literal["never"] = False,
) -> BeamState:
    """Diverse beam search (Vijayakumar et al. 2018): the beams search in groups that avoid each other's tokens.

    A token loses `diversity_penalty` for each beam of an earlier group that took it at the same step. Scores include
    that, and two groups may find the same result. The other arguments are as in `beam_init`.

    >>> beams = fd.group_beam_init(fd.init(counter, [[0]], max_new_tokens=2), 2, 2, 9.0, num_return_sequences=2)
    >>> best, other = fd.completions(fd.run(partial(fd.beam_step, counter), beams).state)
    >>> best, other[0] == best[0]
    ([1, 2], False)
    """
    extend.check_count("num_beams", num_beams)
    extend.check_count("num_beam_groups", num_beam_groups)
    if num_beams % num_beam_groups:
        raise fd.DecodeError(f"`num_beam_groups` ({num_beam_groups}) must divide `num_beams` ({num_beams}).")
    if not isinstance(diversity_penalty, int | float) or not 0 < diversity_penalty < math.inf:
        raise fd.DecodeError(f"`diversity_penalty` must be above 0 for groups to differ, got {diversity_penalty!r}.")
    settings = _settings(state, num_beams // num_beam_groups, length_penalty, early_stopping)
    search = Search(**settings, groups=num_beam_groups, diversity_penalty=diversity_penalty)
    return _begin(state, search, num_return_sequences)


def constrained_beam_init(
    state: fd.State,
    num_beams: int,
    force_words_ids: Sequence[Sequence[int] | Sequence[Sequence[int]]],
    *,
    num_return_sequences: int = 1,
    length_penalty: float = 1.0,
    early_stopping: bool | Literal["never"] = False,
) -> BeamState:
    """Search among the completions that contain certain phrases. A result always meets every constraint.

    Each entry of `force_words_ids` is a phrase (a list of ids), or a list of phrases of which any one will do. The
    other arguments are as in `beam_init`.

    >>> beams = fd.constrained_beam_init(fd.init(counter, [[0]], max_new_tokens=2), 4, [[7, 8]])
    >>> fd.completions(fd.run(partial(fd.beam_step, counter), beams).state)
    [[7, 8]]
    """
    settings = _settings(state, num_beams, length_penalty, early_stopping)
    search = Constrained(**settings, constraints=read_constraints(force_words_ids, state))
    if (state.finished & (search.constraints.progress(state)[0] > 0)).any():
        raise fd.DecodeError("`state` has a finished row that does not contain `force_words_ids`. Drop or rewind it.")
    return _begin(state, search, num_return_sequences)


def _settings(state: fd.State, width: int, length_penalty: object, early_stopping: object) -> dict[str, Any]:
    extend.check_state(state)
    extend.check_count("num_beams", width)
    if not isinstance(length_penalty, int | float) or not math.isfinite(length_penalty):
        raise fd.DecodeError(f"`length_penalty` must be a finite number, got {length_penalty!r}.")
    if not isinstance(early_stopping, bool) and early_stopping != "never":
        raise fd.DecodeError(f'`early_stopping` must be True, False or "never", got {early_stopping!r}.')
    # Enough that the beam stays full even if every beam's best tokens are all the eos ids.
    sizes = {"width": width, "num_candidates": width * max(2, 1 + int(extend.eos_mask(state).sum()))}
    return sizes | {"length_penalty": length_penalty, "early_stopping": early_stopping}


def _begin(state: fd.State, search: Search, returned: int) -> BeamState:
    batch, beams, device = state.batch_size, search.width * search.groups, state.device
    extend.check_count("num_return_sequences", returned)
    check_copies("num_beams", beams, state)
    if returned > beams:
        raise fd.DecodeError(f"`num_return_sequences` ({returned}) cannot be more than `num_beams` ({beams}).")
    start = fd.with_logits(fd.without_cache(state), None)
    place = torch.arange(beams, device=device).expand(batch, -1)
    nothing = torch.full((batch, beams), -torch.inf, device=device)
    # All beams of a group begin the same, so only the first counts. A row that has finished is its own result.
    ranks = nothing.masked_fill((place % search.width == 0) & ~state.finished[:, None], 0)
    own = nothing.masked_fill((place == 0) & state.finished[:, None], 0).reshape(-1, search.width)
    paths = place.new_zeros(batch, beams, 0)
    ended = hypotheses_of(repeated(start, beams), own, own, paths.reshape(*own.shape, 0))
    done = state.finished[:, None].repeat(1, search.groups)
    begun = BeamState(start, state, ranks, ranks.clone(), paths, ended, done, done.new_zeros(batch), search, returned)
    mark_beam_sizes(begun)
    return begun
