"""Draft, check, and keep what the model agrees with."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from jaxtyping import Int
from torch import Tensor

from fdecode import extend
from fdecode.core import public as fd
from fdecode.processors.compose import Processor
from fdecode.steps.assisted.draft import Round, begin_round
from fdecode.steps.assisted.protocol import cost_of, cut
from fdecode.steps.assisted.schedule import Costs, Schedule
from fdecode.steps.assisted.state import AssistedState
from fdecode.steps.assisted.tree import Tree

_VERIFY_COST = 0.02  # of choosing one more token for all rows, as a share of a step


def assisted_step(
    model: fd.Model, assisted: AssistedState, *, process: Processor | None = None, do_sample: bool = False
) -> AssistedState:
    """Give each live row the drafted tokens that the model agrees with, and one of its own, from one model call.

    The tokens are those of `greedy_step`, or with `do_sample` those of `sample_step`, whatever is drafted. Unless
    `process` and the state's stop and tracks are [`fd.rowwise`][fdecode.rowwise], all rows take equally many.

    >>> start = fd.assisted_init(fd.init(counter, [[0]], max_new_tokens=4), fd.draft_model(counter))
    >>> fd.completions(fd.assisted_step(counter, start).state)
    [[1, 2, 3, 4]]
    """
    return end_round(model, begin_round(model, assisted, process=process, do_sample=do_sample))


def drafts_for(model: fd.Model, step: object, state: object) -> bool:
    """Whether `step(state)` is certain to be `assisted_step` on this model, and nothing else."""
    is_ours = type(step) is partial and step.func is assisted_step and step.keywords.keys() <= {"process", "do_sample"}
    return is_ours and cast(partial, step).args == (model,) and isinstance(state, AssistedState)


def check_rounds(model: fd.Model, rounds: Sequence[Round]) -> list[extend.Checked]:
    return extend.forward_drafts(model, *zip(*(each.call() for each in rounds), strict=True))


def end_round(model: fd.Model, round_: Round, checked: extend.Checked | None = None) -> AssistedState:
    """It makes the model call, unless that has been made for several rounds."""
    if checked is None and (round_.tree is not None or round_.layers):
        (checked,) = check_rounds(model, [round_])
    if checked is not None and round_.tree is not None:
        return _after_drafts(model, round_, round_.tree, checked)
    assisted = round_.assisted
    state = fd.forward(model, assisted.state) if checked is None else checked.start
    state, unseen = extend.trim(round_.choose(state.logits, state)), assisted.unseen
    if checked is not None:
        unseen = unseen.up_to(extend.to_host(state)[0].length - 1, checked)
    if round_.asked is None:
        return replace(assisted, state=state, schedule=assisted.schedule.after_plain_step(), unseen=unseen)
    none = torch.zeros_like(round_.asked)
    schedule = _rescheduled(model, round_, state, *extend.to_host(state), none, none, none)
    return replace(assisted, state=state, schedule=schedule, unseen=unseen)


def _after_drafts(model: fd.Model, round_: Round, tree: Tree, checked: extend.Checked) -> AssistedState:
    assisted, drafts = round_.assisted, cut(tree.drafts, checked.counts[tree.rows])
    state, accepted, rows = _verify(round_, tree._replace(drafts=drafts), checked)
    (known,), rows = extend.to_host(state), rows if tree.forks else None
    state = checked.kept_by(extend.trim(state), rows)

    depths = (drafts >= 0).any(1).sum(1)
    drafted = tree.sizes * (depths > 0) if tree.forks else depths
    return replace(
        assisted,
        state=state,
        drafted=assisted.drafted + extend.to_device(drafted, state.device),
        accepted=assisted.accepted + extend.to_device(accepted, state.device),
        schedule=_rescheduled(model, round_, state, known, depths, drafted, accepted),
        unseen=assisted.unseen.up_to(known.length - 1, checked, rows),
    )


def _verify(
    round_: Round, tree: Tree, checked: extend.Checked
) -> tuple[fd.State, Int[Tensor, "batch"], Int[Tensor, "batch"]]:
    """Decode from the checked logits until each row departs from all its guesses, or in lockstep until any does.

    Also returns, on the host, how many tokens each row accepted, and the row of the call that has them.
    """
    drafts, device = tree.drafts, checked.start.device
    rows, matches = tree.rows[:, 0], torch.ones(tree.rows.shape, dtype=torch.bool, device="cpu")
    state = fd.select_rows(checked.start, rows, keep_keys=True) if tree.forks else checked.start
    logits, mask, accepted = state.logits, None, torch.zeros_like(rows)
    for depth in range(drafts.shape[2] + 1):
        if state.record.keeps_activations and drafts.shape[2]:
            state = extend.with_last_hidden_states(state, fd.select_rows(checked.end, rows))
        before, state = state.new_length, round_.choose(logits, state, mask)
        if depth == drafts.shape[2]:
            break
        taken = fd.last_tokens(state, 1)[:, 0].where(state.new_length > before, -2)  # which no draft has
        token, finished = extend.to_host(taken, state.finished)
        matches &= drafts[..., depth] == token[:, None]
        agreed, branch = matches.max(1)
        all_agree = bool((agreed | finished).all())
        if round_.in_lockstep and not all_agree:
            break
        accepted, rows = accepted + agreed, tree.rows.gather(1, branch[:, None])[:, 0].where(agreed, rows)
        if not (goes_on := agreed & ~finished).any():
            break
        # A row that has departed takes nothing, but its logits must still be numbers.
        places = checked.places[rows, depth + 1]
        logits = checked.logits.index_select(0, extend.to_device(places.where(goes_on, places[goes_on][0]), device))
        mask = None if all_agree else extend.to_device(agreed, device)
    return state, accepted, rows


def _rescheduled(
    model: fd.Model,
    round_: Round,
    state: fd.State,
    known: fd.State,
    depths: Int[Tensor, "batch"],
    drafted: Int[Tensor, "batch"],
    accepted: Int[Tensor, "batch"],
) -> Schedule:
    """`known` is the state on the host."""
    cost, breadth = cost_of(round_.assisted.drafter, model), max(1, int(drafted.sum())) / max(1, int(depths.sum()))
    # Forced tokens say nothing of how well the drafter guesses. If that takes time, no guess is as bad as a wrong one.
    guessed, hit = ((each - round_.forced).clamp(min=0) for each in (depths, accepted))
    guessed = guessed if not cost or round_.asked is None else guessed.where(depths > 0, round_.asked)
    return round_.assisted.schedule.after_round(
        guessed.numpy(),
        hit.numpy(),
        (~known.finished).numpy(),
        Costs(cost + _VERIFY_COST, breadth, state.device),
        recomputes=int((depths - accepted).max()) > extend.rewind_limit(state),
    )
