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
from fdecode.steps.assisted.schedule import has_room
from fdecode.steps.assisted.state import AssistedState
from fdecode.steps.assisted.tree import Tree, tree_of
from fdecode.steps.assisted.unseen import Unseen


@dataclass(frozen=True, eq=False)
class Round:
    """Drafts that are yet to be checked."""

    assisted: AssistedState  # with the drafter's new memo
    layers: tuple[int, ...]
    choose: Choose
    tree: Tree | None = None  # None if it is a plain step
    forced: Int[Tensor, "batch"] | int = 0  # how many of each row's tokens were no guesses
    in_lockstep: bool = False
    asked: Int[Tensor, "batch"] | None = None  # the counts of the request, if the drafter was asked

    def call(self) -> tuple[fd.State, Int[Tensor, "_rows _n"], tuple[int, ...]]:
        """Its part in `forward_drafts`."""
        state, tree = self.assisted.state, self.tree
        if tree is None:
            return state, state.new_ids[:, :0], self.layers
        rows = fd.select_rows(state, tree.owners, keep_keys=True) if tree.forks else state
        return rows, extend.to_device(tree.tokens, state.device), self.layers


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
    if state.batch_size != len(assisted.drafted):
        raise fd.DecodeError(
            "`assisted` was begun with other rows than its `state` has. Call `fd.assisted_init` again."
        )
    layers, counts = layers_of(assisted.drafter, model), assisted.schedule.counts()
    assisted = _caught_up(model, assisted, layers) if layers else assisted
    if not counts.any() and not isinstance(assisted.drafter, ForcedTokens):
        return Round(assisted, layers, choose)

    (known,) = extend.to_host(state)
    room = (known.max_new_tokens - known.new_length - 1).masked_fill(known.finished, 0)  # the last token is the model's
    room = room.clamp(max=min(most, assisted.schedule.longest) if _records_as_plain_steps(known) else 0)
    counts = room.minimum(torch.from_numpy(counts * (not layers or _has_hidden_states(assisted.unseen, known))))
    # A drafter's guesses have no hidden states yet, and an unmarked processor may remember what it is shown.
    harmless, count = None if state.record.keeps_activations else marked_part(process), max(counts.tolist(), default=0)
    unseen = assisted.unseen.joined() if count and layers else ((), None)
    request = DraftRequest(model, state, count, partial(choose, process=harmless), *unseen, counts, harmless)
    drafts, forced, assisted = _drafts(assisted, request, room)

    in_lockstep = not all(map(extend.is_rowwise, (process, state.stop, *(each.fn for each in state.record.trackers))))
    if in_lockstep and drafts.numel():
        drafts = drafts[..., : int((drafts >= 0).any(1).sum(1)[~known.finished].min())]
    if drafts.shape[1] * drafts.shape[2] > most:  # the first branches are kept
        drafts = cut(drafts[:, : most // drafts.shape[2]], room[:, None])
    tree = tree_of(drafts) if drafts.numel() else None
    return Round(assisted, layers, choose, tree, forced, in_lockstep, counts if count else None)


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
    # Rows that take nothing are shown as ended, so that a grammar does no work for them.
    reasons = None if mask is None else state.finish_reason.where(mask, int(fd.Finish.STOP))
    scores = apply_processor(process, state.logits, state if reasons is None else replace(state, finish_reason=reasons))
    if not do_sample:
        return fd.append(state, fd.greedy(scores), mask=mask, logits=scores)
    allowed = scores if mask is None else scores.where(mask[:, None], -torch.inf)  # which need no noise
    return fd.append(state, fd.sample(allowed, state), mask=mask, logits=scores)


def _drafts(
    assisted: AssistedState, request: DraftRequest, room: Int[Tensor, "batch"]
) -> tuple[Drafts, Int[Tensor, "batch"], AssistedState]:
    drafter, memo, forced = assisted.drafter, assisted.memo, torch.zeros_like(room)
    if isinstance(drafter, ForcedTokens):
        # They save calls but no tokens, and some caches cannot take several tokens.
        pays = has_room(int((room > 0).sum()), assisted.state.device) and extend.rewind_limit(assisted.state) > 0
        most = room if pays or not assisted.schedule.adaptive else torch.zeros_like(room)
        drafts, forced, memo = drafter.up_to(most, request, memo)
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
    return bool(unseen.pieces) and bool(((unseen.end == known.length - 1) | known.finished).all())


def _caught_up(model: fd.Model, assisted: AssistedState, layers: tuple[int, ...]) -> AssistedState:
    """A cache has no hidden states, so tokens that the state came with in one run again, beside it."""
    (known,) = extend.to_host(assisted.state)
    if ((assisted.unseen.end >= known.length) & ~known.finished).any():  # the drafter has seen tokens that were rewound
        assisted = replace(assisted, memo=None, unseen=Unseen.none(known.batch_size))
    if not ((extend.cached_length(known) > assisted.unseen.end) & ~known.finished).any():
        return assisted
    state = fd.with_logits(fd.without_cache(assisted.state), None)
    (checked,) = extend.forward_drafts(model, [state], [state.new_ids[:, :0]], [layers])
    return replace(assisted, unseen=assisted.unseen.up_to(known.length, checked))
