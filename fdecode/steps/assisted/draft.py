"""Begin a round: ask the drafter, and cut its guesses to those that could be kept."""

import sys
from dataclasses import dataclass, replace
from functools import partial

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from fdecode import extend
from fdecode.core import public as fd
from fdecode.processors.compose import Processor, apply_processor, marked_part
from fdecode.processors.rule import Logits
from fdecode.steps.assisted.forced import ForcedTokens, reads_target
from fdecode.steps.assisted.protocol import Choose, DraftRequest, Drafts, ask, cut, layers_of
from fdecode.steps.assisted.state import AssistedState
from fdecode.steps.assisted.tree import Tree, tree_of
from fdecode.steps.assisted.unseen import Unseen


@dataclass(frozen=True, eq=False)
class Round:
    """Drafts that are yet to be checked."""

    assisted: AssistedState  # with the drafter's new memo
    tree: Tree
    forced: Int[Tensor, "batch"]  # how many of each row's tokens were no guesses
    layers: tuple[int, ...]
    choose: Choose
    in_lockstep: bool

    def rows(self) -> fd.State:
        """The state with a row for each of the tree's."""
        state = self.assisted.state
        return fd.select_rows(state, self.tree.owners, keep_keys=True) if self.tree.forks else state


def begin_round(
    model: fd.Model,
    assisted: AssistedState,
    *,
    process: Processor | None = None,
    do_sample: bool = False,
    most: int = sys.maxsize,
) -> Round:
    """No row's draft has more than `most` tokens in all its branches."""
    if not isinstance(assisted, AssistedState):
        raise fd.DecodeError(f"`assisted` must come from `fd.assisted_init`, got a {type(assisted).__name__}.")
    extend.check_model(model)
    state, choose = assisted.state, partial(_choose, process=process, do_sample=do_sample)
    extend.require_values(state.new_length, "Assisted decoding")
    in_lockstep = not all(map(extend.is_rowwise, (process, state.stop, *(each.fn for each in state.record.trackers))))
    (known,), layers = extend.to_host(state), layers_of(assisted.drafter, model)
    assisted = _caught_up(model, assisted, known, layers) if layers else assisted

    room = (known.max_new_tokens - known.new_length - 1).masked_fill(known.finished, 0)  # the last token is the model's
    room = room.clamp(max=min(most, assisted.schedule.longest) if _records_as_plain_steps(known) else 0)
    counts = room.minimum(torch.from_numpy(assisted.schedule.counts()))
    if layers and not _has_hidden_states(assisted.unseen, known):
        counts = torch.zeros_like(counts)
    # A drafter's guesses have no hidden states yet, and an unmarked processor may remember what it is shown.
    harmless = partial(choose, process=None if state.record.keeps_activations else marked_part(process))
    unseen = assisted.unseen.hidden_states, assisted.unseen.positions
    request = DraftRequest(model, state, max(counts.tolist(), default=0), harmless, *unseen, counts)
    drafts, forced, assisted = _drafts(assisted, request, room)

    if in_lockstep and drafts.numel():
        drafts = drafts[..., : int((drafts >= 0).any(1).sum(1)[~known.finished].min())]
    return Round(assisted, tree_of(drafts[..., : most // drafts.shape[1]]), forced, layers, choose, in_lockstep)


def begins_with_forward(assisted: AssistedState) -> bool:
    """Whether it loses nothing if its prompt is run for it: it has not begun, and needs no hidden states."""
    is_plain = not reads_target(assisted.drafter) and not assisted.state.record.keeps_activations
    return is_plain and assisted.memo is None and assisted.state.logits is None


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
    if not do_sample:
        return fd.append(state, fd.greedy(scores), mask=mask, logits=scores)
    allowed = scores if mask is None else scores.where(mask[:, None], -torch.inf)  # which need no noise
    return fd.append(state, fd.sample(allowed, state), mask=mask, logits=scores)


def _drafts(
    assisted: AssistedState, request: DraftRequest, room: Int[Tensor, "batch"]
) -> tuple[Drafts, Int[Tensor, "batch"], AssistedState]:
    drafter, memo, forced = assisted.drafter, assisted.memo, torch.zeros_like(room)
    if isinstance(drafter, ForcedTokens):
        drafts, forced, memo = drafter.up_to(room, request, memo)
    elif request.count:
        drafts, memo = ask(drafter, request, memo)
    else:
        return room.new_zeros(len(room), 1, 0), forced, assisted
    unseen = assisted.unseen.given() if request.count else assisted.unseen
    return cut(drafts, room[:, None]), forced, replace(assisted, memo=memo, unseen=unseen)


def _records_as_plain_steps(state: fd.State) -> bool:
    """Whether a draft's call can show processors the activations that plain steps would: one token's hidden states."""
    if not state.record.keeps_activations:
        return True
    is_decode_step = state.logits is None and ((extend.cached_length(state) >= state.length - 1) | state.finished).all()
    return "attentions" not in state.record.kinds and bool(is_decode_step)


def _has_hidden_states(unseen: Unseen, known: fd.State) -> bool:
    """Whether they go up to the last token of each live row."""
    return unseen.positions is not None and bool(((unseen.end == known.length - 1) | known.finished).all())


def _caught_up(model: fd.Model, assisted: AssistedState, known: fd.State, layers: tuple[int, ...]) -> AssistedState:
    """A cache has no hidden states, so tokens that the state came with in one run again, beside it."""
    if not ((extend.cached_length(known) > assisted.unseen.end) & ~known.finished).any():
        return assisted
    state = fd.with_logits(fd.without_cache(assisted.state), None)
    (checked,) = extend.forward_drafts(model, [state], [state.new_ids[:, :0]], [layers])
    return replace(assisted, unseen=assisted.unseen.up_to(known.length, checked))
