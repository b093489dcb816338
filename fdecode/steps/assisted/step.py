"""Draft, verify, rewind."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from fdecode import extend
from fdecode.core import public as fd
from fdecode.processors.compose import Processor, apply_processor, marked_part
from fdecode.processors.rule import Logits
from fdecode.steps.assisted.protocol import Choose, Drafter, DraftRequest, Memo
from fdecode.steps.assisted.schedule import Schedule

# What checking one more token of one row adds to a step, as measured on a CPU; a GPU has more to spare.
_CPU_CHECK_COST, _GPU_CHECK_COST = 0.02, 0.002


@dataclass(frozen=True, eq=False)
class AssistedState:
    """Assisted decoding under way.

    Attributes:
        state: The rows so far, exactly as plain decoding would have them.
        drafted: How many tokens have been drafted for each row.
        accepted: How many of those were kept.
    """

    state: fd.State
    drafted: Int[Tensor, "batch"]
    accepted: Int[Tensor, "batch"]
    drafter: Drafter
    memo: Memo
    schedule: Schedule

    @property
    def finished(self) -> Bool[Tensor, "batch"]:
        return self.state.finished


def assisted_init(
    state: fd.State, drafter: Drafter, *, draft_tokens: int = 3, max_draft_tokens: int = 24, adaptive: bool = True
) -> AssistedState:
    """Begin assisted decoding with `fd.draft_model(...)`, `fd.prompt_lookup()` or a `Drafter` of your own.

    The first draft has `draft_tokens`. If `adaptive`, later ones have as many as pay, up to `max_draft_tokens`.

    >>> start = fd.assisted_init(fd.init(counter, [[0]], max_new_tokens=4), fd.draft_model(counter))
    >>> done = fd.assisted_step(counter, start)
    >>> fd.completions(done.state), done.accepted.tolist()
    ([[1, 2, 3, 4]], [3])
    """
    if isinstance(drafter, torch.nn.Module) or not callable(drafter):
        raise fd.DecodeError(f"`drafter` cannot be a {type(drafter).__name__}. Use `fd.draft_model(fd.wrap(module))`.")
    extend.check_state(state)
    extend.check_count("draft_tokens", draft_tokens)
    extend.check_count("max_draft_tokens", max_draft_tokens)
    longest = max_draft_tokens if adaptive else draft_tokens
    none = torch.zeros_like(state.new_length)
    return AssistedState(state, none, none, drafter, None, Schedule(min(draft_tokens, longest), longest, adaptive))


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
    if not isinstance(assisted, AssistedState):
        raise fd.DecodeError(f"`assisted` must come from `fd.assisted_init`, got a {type(assisted).__name__}.")
    state, choose = assisted.state, partial(_choose, process=process, do_sample=do_sample)
    extend.require_values(state.new_length, "Assisted decoding")
    in_lockstep = not all(map(extend.is_rowwise, (process, state.stop, *(each.fn for each in state.record.trackers))))
    # A drafter's guesses have no hidden states yet, and an unmarked processor may remember what it is shown.
    harmless = None if state.record.keeps_activations else marked_part(process)
    drafts, memo = _draft(model, assisted, partial(choose, process=harmless), in_lockstep)
    if not drafts.shape[1]:
        state = fd.forward(model, state)
        state = extend.trim(choose(state.logits, state))
        return replace(assisted, state=state, memo=memo, schedule=assisted.schedule.after_plain_step())

    # The stop is asked only about the tokens that are kept.
    ahead = fd.forward_each(model, fd.with_stop(state, None), drafts, mask=drafts >= 0)
    verified, accepted = _verify(state, ahead, drafts, choose, in_lockstep)
    drafted = torch.sub(*extend.to_host(ahead[-1].new_length, state.new_length))
    # This rewinds the cache of the whole draft to the tokens that were accepted.
    state = extend.with_completion(fd.with_stop(ahead[-1], state.stop), extend.completion_of(verified))
    schedule = _rescheduled(model, assisted, state, drafted, accepted)
    drafted, accepted = (extend.to_device(each, state.device) for each in (drafted, accepted))
    return AssistedState(
        state, assisted.drafted + drafted, assisted.accepted + accepted, assisted.drafter, memo, schedule
    )


def _choose(
    logits: Logits | None,
    state: fd.State,
    mask: Bool[Tensor, "batch"] | None = None,
    *,
    process: Processor | None,
    do_sample: bool,
) -> fd.State:
    state = state if logits is state.logits else fd.with_logits(state, logits)
    scores = apply_processor(process, state.logits, state)
    return fd.append(state, fd.sample(scores, state) if do_sample else fd.greedy(scores), mask=mask, logits=scores)


def _draft(
    model: fd.Model, assisted: AssistedState, choose: Choose, in_lockstep: bool
) -> tuple[Int[Tensor, "batch n"], Memo]:
    """The drafter's guesses, cut to those that could be kept, and then -1."""
    state, (known,) = assisted.state, extend.to_host(assisted.state)
    room = (known.max_new_tokens - known.new_length - 1).masked_fill(known.finished, 0)  # the last token is the model's
    count = min(assisted.schedule.count, max(room.tolist(), default=0))
    if count == 0 or not _records_as_plain_steps(known):
        return state.new_ids[:, :0], assisted.memo
    result = assisted.drafter(DraftRequest(model, state, count, choose), assisted.memo)
    is_pair = isinstance(result, tuple) and len(result) == 2
    drafts = extend.as_integers(result[0], "drafter", room.device) if is_pair else None
    if drafts is None or drafts.ndim != 2 or len(drafts) != state.batch_size:
        raise fd.DecodeError(f"`drafter` must return (tokens, memo), with tokens of shape [{state.batch_size}, n].")
    lengths = ((drafts >= 0) & (drafts < state.vocab_size)).cumprod(1).sum(1).minimum(room).clamp(max=count)
    width = int(lengths[~known.finished].min() if in_lockstep else lengths.max())
    drafts = drafts[:, :width].where(torch.arange(width, device=lengths.device) < lengths[:, None], -1)
    return extend.to_device(drafts, state.device), result[1]


def _records_as_plain_steps(state: fd.State) -> bool:
    """Whether a draft's call can show processors the activations that plain steps would: one token's hidden states."""
    if not state.record.keeps_activations:
        return True
    is_decode_step = state.logits is None and ((extend.cached_length(state) >= state.length - 1) | state.finished).all()
    return "attentions" not in state.record.kinds and bool(is_decode_step)


def _verify(
    start: fd.State, ahead: tuple[fd.State, ...], drafts: Int[Tensor, "batch n"], choose: Choose, in_lockstep: bool
) -> tuple[fd.State, Int[Tensor, "batch"]]:
    """Decode from the logits in `ahead` until each row departs from its draft, or `in_lockstep` until any does.

    Also returns how many each accepted, on the host.
    """
    state, mask = fd.with_stop(fd.with_logits(ahead[0], None), start.stop), None
    accepted = torch.zeros(state.batch_size, dtype=torch.long, device="cpu")
    for each, drafted in zip_longest(ahead, drafts.unbind(1)):
        if state.record.keeps_activations:
            state = extend.with_last_hidden_states(state, each)
        # A row that has departed takes nothing, but its logits must still be numbers.
        assert each.logits is not None
        logits = each.logits if mask is None else each.logits.where(mask[:, None], 0)
        before, state = state.new_length, choose(logits, state, mask)
        if drafted is None:
            break
        agrees = (state.new_length > before) & (fd.last_tokens(state, 1)[:, 0] == drafted)
        agreed, finished = extend.to_host(agrees, state.finished)
        mask = None if (agreed | finished).all() else agrees
        if in_lockstep and mask is not None:
            break
        accepted += agreed
        if not (agreed & ~finished).any():
            break
    return state, accepted


def _rescheduled(
    model: fd.Model,
    assisted: AssistedState,
    state: fd.State,
    drafted: Int[Tensor, "batch"],
    accepted: Int[Tensor, "batch"],
) -> Schedule:
    cost: float | Callable[[fd.Model], float] = getattr(assisted.drafter, "cost", 0.0)
    cost = cost if isinstance(cost, int | float) else cost(model)
    cost += state.batch_size * (_CPU_CHECK_COST if state.device.type == "cpu" else _GPU_CHECK_COST)
    rows, recomputes = int((drafted > 0).sum()), int((drafted - accepted).max()) > extend.rewind_limit(state)
    hits, misses = int(accepted.sum()) / rows, int((accepted < drafted).sum()) / rows
    return assisted.schedule.after_round(hits, misses, cost, recomputes=recomputes)
