"""What the checks try things on when they are given nothing: small models, and a few rows."""

import random
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from fdecode.core import public as fd
from fdecode.core.model.model import Recorded, check_model
from fdecode.core.state.state import check_runnable

_VOCAB, _WIDTH, _POSITIONS = 256, 16, 256
_COMMON = 12  # most text is made of the first few ids, so that tokens repeat and rows end
_PAST_BYTES = 500  # a real vocabulary begins with special tokens and bytes, on which a model may be erratic


@dataclass(frozen=True, eq=False)
class _Attention:
    """One layer with random weights, whose cache is its past inputs. In float64, all batches round alike."""

    tokens: Float[Tensor, "vocab width"]
    places: Float[Tensor, "positions width"]
    head: Float[Tensor, "width vocab"]
    keeps_cache: bool

    def __call__(
        self,
        ids: Int[Tensor, "batch n"] | None,
        positions: Int[Tensor, "batch n"],
        mask: Bool[Tensor, "batch length"],
        cache: Float[Tensor, "batch _ width"] | None,
        output_hidden_states: bool = False,
        inputs_embeds: Float[Tensor, "batch n width"] | None = None,
    ) -> tuple[Float[Tensor, "batch n vocab"], Float[Tensor, "batch length width"] | None, Recorded]:
        queries = (self.tokens[ids] if inputs_embeds is None else inputs_embeds) + self.places[positions]
        keys = queries if cache is None else torch.cat([cache, queries], dim=1)
        columns = torch.arange(keys.shape[1])
        visible = (columns <= columns[-queries.shape[1] :, None]) & mask[:, None]
        scores = (queries.flip(-1) @ keys.mT / _WIDTH).masked_fill(~visible, -1e9)
        hidden = queries + 2 * scores.softmax(-1) @ keys
        logits = hidden @ self.head + 6 * (torch.arange(_VOCAB) < _COMMON)
        recorded = {"hidden_states": (hidden.float(),)} if output_hidden_states else {}
        return logits.float(), keys if self.keeps_cache else None, recorded


def _small_models() -> list[fd.Model]:
    """A model with a cache, and one that is given whole rows. They have 256 ids, of which 0 pads and 1 is the eos."""
    generator, tokens = torch.Generator().manual_seed(0), fd.SpecialTokens(bos=2, eos=1, pad=0)
    shapes = (_VOCAB, _WIDTH), (_POSITIONS, _WIDTH), (_WIDTH, _VOCAB)
    embeddings, places, head = (torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes)
    return [
        fd.Model(
            _Attention(embeddings, places, head / 8, keeps_cache),
            vocab_size=_VOCAB,
            special_tokens=tokens,
            max_positions=_POSITIONS,
            cache_length_axis=1,
            embed=embeddings.__getitem__,
        )
        for keeps_cache in (True, False)
    ]


def given_or_small(model: fd.Model | None, start: fd.State | None) -> list[fd.Model]:
    if model is None and start is not None:
        raise fd.DecodeError("`start` belongs to a model, so give that as `model` too.")
    return _small_models() if model is None else [model]


def starting_rows(model: fd.Model, start: fd.State | None, seed: int, longest: int = 6) -> fd.State:
    """The user's rows, or else three short prompts of unequal lengths. They have no cache and no logits."""
    check_model(model)
    if start is not None:
        check_runnable(start)
        if not start.batch_size or start.finished.any():
            raise fd.DecodeError("`start` must have one or more rows, none of them finished.")
        return fd.with_logits(fd.without_cache(start), None)
    encoder = model.parts.encoder
    if encoder is not None and encoder.main_input != "input_ids":
        raise fd.DecodeError(f"This model needs `{encoder.main_input}`. Give `start=`, a state from `fd.init`.")
    room, choose = model.max_positions or 64, random.Random(seed)
    special = [*model.special_tokens.eos.tolist(), 0]
    first = _PAST_BYTES if model.vocab_size > 4 * _PAST_BYTES else 0
    words = [token for token in range(model.vocab_size)[first : first + _COMMON] if token not in special] or [0]
    lengths = (min(length, room // 2) for length in (3, 7, 1))
    prompts = [[words[row % len(words)], *choose.choices(words, k=length - 1)] for row, length in enumerate(lengths)]
    budgets = [min(count, room // 2) for count in (longest, 4, longest - 1)]
    mask = [[1] * len(prompt) for prompt in prompts]
    return fd.init(model, prompts, mask, max_new_tokens=budgets, seed=seed, record="logprobs")
