"""Draft with a smaller model."""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fdecode import extend
from fdecode.core import public as fd
from fdecode.processors.matching import history
from fdecode.processors.rule import Logits
from fdecode.steps.assisted.protocol import Drafter, DraftRequest
from fdecode.steps.candidates import completions_agree
from fdecode.steps.simple import greedy_step
from fdecode.text.tokenizer import TwoWayTokenizer, check_tokenizer, tokens_in_mid_text

_UNSURE = 0.5  # below this chance that the draft so far is right, another token is not worth its time
_LOST = 0.01  # the same for one token, while no draft has been wrong
_CONTEXT = 8  # how many earlier tokens decide how a draft's text is tokenized


def draft_model(
    model: fd.Model, *, tokenizer: TwoWayTokenizer | None = None, draft_tokenizer: TwoWayTokenizer | None = None
) -> Drafter:
    """Draft with another model, which sees the same prompt. Give both tokenizers if its vocabulary is not the target's.

    For an encoder-decoder target it may be an encoder-decoder, or a decoder that reads the target's encoder output.
    Rows that outgrow its context go on without drafts.

    >>> start = fd.assisted_init(fd.init(counter, [[0]], max_new_tokens=4), fd.draft_model(counter))
    >>> fd.assisted_step(counter, start).drafted.tolist()
    [3]
    """
    extend.check_model(model)
    if tokenizer is None and draft_tokenizer is None:
        return ModelDrafter(model)
    if tokenizer is None or draft_tokenizer is None:
        raise fd.DecodeError("To draft through text, give the target's `tokenizer` as well as the draft model's.")
    check_tokenizer(tokenizer)
    check_tokenizer(draft_tokenizer)
    if tokenizer.get_vocab() == draft_tokenizer.get_vocab():
        return ModelDrafter(model, same_vocabulary=True)
    if model.is_encoder_decoder:
        raise fd.DecodeError("A draft model with another tokenizer must be decoder-only.")
    return TranslatingDrafter(model, tokenizer, draft_tokenizer)


@dataclass(frozen=True, eq=False)
class _Memo:
    """What a draft model keeps between rounds: its state from before it drafted, so that it never has to rewind."""

    state: fd.State
    guessed: fd.State | None = None  # the target's rows with the last draft, until a draft has been wrong


@dataclass(frozen=True, eq=False)
class _UsesModel:
    model: fd.Model

    def cost(self, target: fd.Model) -> float:
        return relative_cost(self.model.weight_bytes, target)


def relative_cost(size: float, target: fd.Model) -> float:
    """The time to read so many bytes of weights, as a share of the target's step. Few are slower than they suggest."""
    return min(0.5, (size / target.weight_bytes) ** 0.75) if size and target.weight_bytes else 0.2


@dataclass(frozen=True, eq=False)
class ModelDrafter(_UsesModel):
    same_vocabulary: bool = False

    def __call__(self, request: DraftRequest, memo: _Memo | None) -> tuple[Int[Tensor, "batch n"], _Memo | None]:
        state, (known,), limit = request.state, extend.to_host(request.state), self.model.max_positions
        if memo is None and not self.same_vocabulary:
            _check_same_vocabulary(request.target, self.model)
        fits = ~known.finished & torch.tensor(request.wanted(), device="cpu")
        fits = fits if limit is None else fits & (known.length < limit)
        if not fits.any():
            return state.new_ids[:, :0], memo
        count = request.count if limit is None else min(request.count, limit - int(known.length[fits].max()))
        draft = extend.init_like(self.model, state, max_new_tokens=fits * count, reuse=memo.state if memo else None)
        draft = fd.forward(self.model, draft)
        trusted = memo is None or (memo.guessed is not None and completions_agree(memo.guessed, known))
        drafts, guessed = extend.to_host(*self._guess(request, draft, count, trusted))
        return drafts.where(fits[:, None], -1), _Memo(draft, guessed if trusted else None)

    def _guess(
        self, request: DraftRequest, draft: fd.State, count: int, trusted: bool
    ) -> tuple[Int[Tensor, "batch n"], fd.State]:
        """Choose as the target would, from the draft's logits. A draft that has been wrong stops when it is unsure."""
        guesses, chance = Guesses(request), torch.ones(request.state.batch_size, device=request.state.device)
        for _ in range(count):
            draft = fd.forward(self.model, draft)
            tokens = guesses.add(logits := _resized(draft.logits, request.state))
            if len(guesses.tokens) == count:
                break
            chance = (logits.softmax(-1).amax(-1) * (1 if trusted else chance)).masked_fill(guesses.state.finished, 0)
            draft = fd.append(draft, tokens[:, 0])
            if extend.to_host(chance.max() < (_LOST if trusted else _UNSURE), draft)[0]:
                break
        return torch.cat(guesses.tokens, dim=1), guesses.state


class Guesses:
    """A draft under way."""

    def __init__(self, request: DraftRequest) -> None:
        self.choose, self.state = request.choose, fd.with_stop(fd.without_cache(request.state), None)
        self.tokens: list[Int[Tensor, "_batch 1"]] = []

    def add(self, logits: Float[Tensor, "batch _"]) -> Int[Tensor, "batch 1"]:
        """Each row's next token, or -1 once it has ended."""
        before, self.state = self.state.new_length, self.choose(_resized(logits, self.state), self.state)
        self.tokens.append(fd.last_tokens(self.state, 1).where((self.state.new_length > before)[:, None], -1))
        return self.tokens[-1]


def _check_same_vocabulary(target: fd.Model, draft: fd.Model) -> None:
    """Raise if the vocabularies clearly differ. Sizes alone do not tell, since embedding tables are often padded."""
    ours, theirs = set(target.special_tokens.eos.tolist()), set(draft.special_tokens.eos.tolist())
    other_eos = ours and theirs and not ours & theirs
    if draft.vocab_size != target.vocab_size and (other_eos or draft.vocab_size < 0.75 * target.vocab_size):
        raise fd.DecodeError(
            f"The draft model has another vocabulary ({draft.vocab_size} tokens, against {target.vocab_size}). "
            "Give both tokenizers: `tokenizer` and `draft_tokenizer` to `fd.draft_model`, or `tokenizer` and "
            "`assistant_tokenizer` to `fd.generate`."
        )


def _resized(logits: Float[Tensor, "batch draft_vocab"] | None, state: fd.State) -> Logits:
    """The draft's logits over the target's vocabulary: cropped, or with the tokens that it lacks banned."""
    assert logits is not None
    return torch.constant_pad_nd(logits, (0, state.vocab_size - logits.shape[1]), -torch.inf).to(state.device)


@dataclass(frozen=True, eq=False)
class TranslatingDrafter(_UsesModel):
    """Drafts for another tokenizer, by way of text. It is greedy, since two vocabularies cannot share noise."""

    tokenizer: TwoWayTokenizer
    draft_tokenizer: TwoWayTokenizer

    def __call__(self, request: DraftRequest, memo: fd.State | None) -> tuple[Int[Tensor, "batch n"], fd.State]:
        rows = [[token for token in row if token >= 0] for row in history(request.state).tolist()]
        texts = [self.tokenizer.decode(row, skip_special_tokens=True) for row in rows]
        count, limit = request.count, self.model.max_positions
        count = count if limit is None else min(count, limit // 2)
        prompts = [self._encoded(text, count) for text in texts]
        draft = memo or fd.init(self.model, [[0]] * len(rows), [[1]] * len(rows), max_new_tokens=0, seed=0)
        ahead = draft = fd.forward(self.model, fd.next_turn(draft, prompts, whole=True, max_new_tokens=count))
        for _ in range(count):
            ahead = greedy_step(self.model, ahead)
        guesses = [new[:length] for new, length in zip(ahead.new_ids.tolist(), ahead.new_length.tolist(), strict=True)]
        drafts = [self._translated(*each) for each in zip(rows, prompts, guesses, strict=True)]
        return torch.tensor([(row + [-1] * count)[:count] for row in drafts]), draft

    def _encoded(self, text: str, count: int) -> list[int]:
        ids, limit = self.draft_tokenizer.encode(text, verbose=False) or [0], self.model.max_positions
        if limit is None or len(ids) + count <= limit:
            return ids
        stride = max(1, (limit - count) // 2)  # the start moves rarely, so that the cache mostly stays good
        return ids[-((limit - count - len(ids)) // stride) * stride :]

    def _translated(self, row: list[int], prompt: list[int], guess: list[int]) -> list[int]:
        """The target's tokens for the guessed text, which must not merge with the text before it."""
        seen = self.draft_tokenizer.decode(prompt[-_CONTEXT:], skip_special_tokens=True)
        text = self.draft_tokenizer.decode(prompt[-_CONTEXT:] + guess, skip_special_tokens=True)[len(seen) :]
        context = self.tokenizer.decode(row[-_CONTEXT:], skip_special_tokens=True)
        return tokens_in_mid_text(self.tokenizer, text, context)
