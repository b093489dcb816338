"""Check a sequence that the user gives as ids, embeddings or both, with or without a mask."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from fdecode.core.base.convert import as_mask, as_tensor, as_token_rows
from fdecode.core.base.errors import DecodeError, describe
from fdecode.core.base.shapes import align_left
from fdecode.core.base.tracing import is_readable


@dataclass(frozen=True, eq=False)
class TokenSequence:
    """A batch of sequences, padded as the user gave them."""

    ids: Int[Tensor, "batch width"]  # filler, if only embeddings were given
    mask: Bool[Tensor, "batch width"]
    embeds: Float[Tensor, "batch width hidden"] | None

    def aligned_embeds(self, dtype: torch.dtype | None = None) -> Float[Tensor, "batch longest hidden"]:
        """A left-aligned copy. It stays tied to the user's tensor, for the gradient of `token_logprobs`."""
        assert self.embeds is not None
        with torch.enable_grad():
            return (self.embeds if self.mask.all() else align_left(self.embeds, self.mask)).to(dtype, copy=True)


@dataclass(frozen=True, eq=False)
class SequenceReader:
    """Reads the arguments `{prefix}input_ids`, `{prefix}attention_mask` and `{prefix}inputs_embeds`."""

    prefix: str
    device: torch.device
    start: Int[Tensor, ""] | None  # what an empty row starts from
    filler: Int[Tensor, ""]
    infer_mask: bool  # the filler is a pad id that means nothing else

    def read(self, ids: object, mask: object, embeds: object, batch: int = 1) -> TokenSequence:
        with torch.enable_grad():  # as in `aligned_embeds`
            embeds = None if embeds is None else self._embeds(embeds)
        is_list, (ids, present) = isinstance(ids, list | tuple | range), self._ids(ids, embeds, batch)
        if mask is not None:
            real = self._mask(mask, ids, present)
        elif self.infer_mask and embeds is None:
            real = self._listed(ids, present) if is_list else ids != self.filler
        else:
            real = present
        if not is_readable(real) or not is_readable(ids):
            raise DecodeError(
                f"`init` checks and aligns `{self.prefix}input_ids` by their values, which `vmap` and `torch.compile` "
                "hide. Call it outside; to map over prompts, map `fd.select_rows` over their indices."
            )
        empty = ~present.any(1)
        if (masked := ~real.any(1) & ~empty).any():
            cause = "masks all of" if mask is not None else "is missing, and there is only the pad id in"
            raise DecodeError(f"`{self.prefix}attention_mask` {cause} row {masked.tolist().index(True)}.")
        sequence = TokenSequence(ids, real, embeds)
        return self._with_start_token(sequence, empty) if empty.any() else sequence

    def _listed(
        self, ids: Int[Tensor, "batch width"], present: Bool[Tensor, "batch width"]
    ) -> Bool[Tensor, "batch width"]:
        """Lists have no padding inside them. Only equally long ones may have some at their ends."""
        if not is_readable(ids) or not present.all():
            return present
        others = ids != self.filler
        return (others.cumsum(1) > 0) & (others.flip(1).cumsum(1).flip(1) > 0)

    def _embeds(self, value: object) -> Float[Tensor, "batch width hidden"]:
        name = f"{self.prefix}inputs_embeds"
        embeds = as_tensor(value, name, self.device)
        if embeds.ndim not in (2, 3) or not embeds.is_floating_point() or not embeds.numel():
            raise DecodeError(f"`{name}` must be floats of shape [batch, length, hidden], got {describe(embeds)}.")
        return embeds[None] if embeds.ndim == 2 else embeds

    def _ids(
        self, value: object, embeds: Float[Tensor, "_ _ _"] | None, batch: int
    ) -> tuple[Int[Tensor, "batch width"], Bool[Tensor, "batch width"]]:
        name = f"{self.prefix}input_ids"
        ids, present = as_token_rows([[]] * batch if value is None else value, name, self.device)
        if embeds is not None and not ids.shape[1]:
            ids = self.filler.expand(embeds.shape[:2])
        if embeds is not None and ids.shape != embeds.shape[:2]:
            raise DecodeError(
                f"`{name}` has shape {list(ids.shape)}, but `{self.prefix}inputs_embeds` {list(embeds.shape)}. "
                "Give one id for each embedding, or no ids."
            )
        return ids, torch.ones_like(ids, dtype=torch.bool) if present is None else present

    def _mask(
        self, value: object, ids: Int[Tensor, "batch width"], present: Bool[Tensor, "batch width"]
    ) -> Bool[Tensor, "batch width"]:
        name = f"{self.prefix}attention_mask"
        if not present.all():  # an unpadded batch from a tokenizer has a ragged mask too
            value, _ = as_token_rows(value, name, self.device)
        return as_mask(value, name, ids) & present

    def _with_start_token(self, sequence: TokenSequence, empty: Bool[Tensor, "batch"]) -> TokenSequence:
        if self.start is None:
            token = "decoder start" if self.prefix else "bos"
            raise DecodeError(f"`{self.prefix}input_ids` is empty, and the model has no {token} token to start from.")
        ids = torch.cat([sequence.ids, self.start.expand(len(empty), 1)], dim=1)
        return TokenSequence(ids, torch.cat([sequence.mask, empty[:, None]], dim=1), None)


def fitted_embeds(
    sequence: TokenSequence, like: Float[Tensor, "..."] | None, name: str
) -> Float[Tensor, "batch longest hidden"]:
    """The user's embeddings, left-aligned, in the type of the model's own."""
    embeds = sequence.aligned_embeds(None if like is None else like.dtype)
    if like is not None and embeds.shape[2] != like.shape[-1]:
        raise DecodeError(f"`{name}` has vectors of size {embeds.shape[2]}, but the model's have {like.shape[-1]}.")
    return embeds
