"""Draft the tokens that the processors leave no choice about."""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fdecode import extend
from fdecode.core import public as fd
from fdecode.processors.compose import forced_by
from fdecode.steps.assisted.protocol import (
    Drafter,
    DraftRequest,
    Drafts,
    Memo,
    ask,
    check_drafter,
    cost_of,
    layers_of,
)

_STEEP = 100.0  # between the logits of neighbouring ids in a probe: more than noise or a penalty makes up for


def forced_tokens(drafter: Drafter | None = None) -> Drafter:
    """Draft what the processors force, such as a JSON schema's keys, and after that what `drafter` guesses.

    Forced tokens are always right, so they are drafted even while `drafter` pauses, up to the longest draft. A
    grammar is asked for them. Without one, the processors are tried twice for each token, on logits made for that.

    >>> process = fd.prefix_allowed_tokens_fn(lambda row, ids: [7] if len(ids) < 4 else [1, 8])
    >>> start = fd.assisted_init(fd.init(counter, [[0]], max_new_tokens=9), fd.forced_tokens())
    >>> fd.completions(fd.assisted_step(counter, start, process=fd.rowwise(process)).state)
    [[7, 7, 7, 8]]
    """
    if drafter is not None:
        check_drafter(drafter)
    return drafter if isinstance(drafter, ForcedTokens) else ForcedTokens(drafter)


@dataclass(frozen=True, eq=False)
class ForcedTokens:
    drafter: Drafter | None

    def cost(self, target: fd.Model) -> float:
        return cost_of(self.drafter, target)

    def layers(self, target: fd.Model) -> tuple[int, ...]:
        return layers_of(self.drafter, target)

    def __call__(self, request: DraftRequest, memo: Memo) -> tuple[Drafts, Memo]:
        drafts, _, memo = self.up_to(torch.full([request.state.batch_size], request.count, device="cpu"), request, memo)
        return drafts[..., : request.count], memo

    def up_to(
        self, most: Int[Tensor, "batch"], request: DraftRequest, memo: Memo
    ) -> tuple[Drafts, Int[Tensor, "batch"], Memo]:
        """The drafts, how many of each row's tokens are forced, and the memo. `most` limits only those."""
        forced = _forced(request, most)
        lengths = (forced >= 0).sum(1)
        if self.drafter is None or not request.count:
            return forced[:, None], lengths, memo
        if request.hidden_states:  # a head goes on from the last token that the target has seen
            guesses, memo = ask(self.drafter, request, memo)
            guesses, skipped = _after(guesses, forced), lengths
        else:
            tokens = extend.to_device(forced, request.state.device)
            state = fd.append(fd.with_stop(request.state, None), tokens, mask=tokens >= 0) if forced.numel() else None
            (guesses, memo), skipped = ask(self.drafter, replace(request, state=state or request.state), memo), 0
        columns = torch.arange(forced.shape[1] + guesses.shape[2], device="cpu")
        index = (columns - (lengths - skipped)[:, None, None]).clamp(0, guesses.shape[2])
        later = torch.constant_pad_nd(guesses, (0, 1), -1).gather(2, index.expand(-1, guesses.shape[1], -1))
        first = torch.constant_pad_nd(forced, (0, guesses.shape[2]), -1)[:, None]
        return first.where(first >= 0, later), lengths, memo


def reads_target(drafter: Drafter | None) -> bool:
    """Whether it has `layers`. Then a prompt that runs before its first step has to run again."""
    return reads_target(drafter.drafter) if isinstance(drafter, ForcedTokens) else hasattr(drafter, "layers")


def _forced(request: DraftRequest, most: Int[Tensor, "batch"]) -> Int[Tensor, "batch _"]:
    if request.process is None or not most.any():
        return most[:, None][:, :0]
    if (told := forced_by(request.process, request.state)) is None:
        return _probed(request, most)
    rows = [most.new_tensor(row[:count]) for row, count in zip(told, most.tolist(), strict=True)]
    return pad_sequence(rows, batch_first=True, padding_value=-1)


def _probed(request: DraftRequest, most: Int[Tensor, "batch"]) -> Int[Tensor, "batch _"]:
    """A token is forced if it is chosen both from logits that rise with the id and from logits that fall."""
    state, columns = fd.with_stop(fd.without_cache(request.state), None), []
    rising = (_STEEP * torch.arange(state.vocab_size, device=state.device)).expand(state.batch_size, -1)
    goes_on = most > 0
    while goes_on.any():
        before, state = state, request.choose(rising, state)
        highest, finished = extend.to_host(fd.last_tokens(state, 1)[:, 0], state.finished)
        # Nothing is gained by drafting a row's last token, and a row that can take the last id is seldom forced to.
        if not (goes_on := goes_on & ~finished & (highest < state.vocab_size - 1)).any():
            break
        (lowest,) = extend.to_host(fd.last_tokens(request.choose(-rising, before), 1)[:, 0])
        if (goes_on := goes_on & (lowest == highest)).any():
            columns.append(highest.where(goes_on, -1))
        goes_on = goes_on & (most > len(columns))
    return torch.stack(columns, dim=1) if columns else most[:, None][:, :0]


def _after(guesses: Drafts, forced: Int[Tensor, "_batch _"]) -> Drafts:
    """The guesses that begin with their rows' forced tokens."""
    width = min(guesses.shape[2], forced.shape[1])
    own = forced[:, None, :width]
    return guesses.where(((guesses[..., :width] == own) | (own < 0)).all(2, keepdim=True), -1)
