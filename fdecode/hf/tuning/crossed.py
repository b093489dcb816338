"""The fast step of an encoder-decoder, whose calls are `[batch, n]`."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from fdecode.core.base.pytrees import evolve
from fdecode.core.base.torch_internals import PyTree, global_hooks
from fdecode.core.cache.keyvalues import KeyValues, may_write_in_place
from fdecode.core.cache.pool import Pool
from fdecode.core.forward.fast_step import Attended, FastStep, StepTokens
from fdecode.hf.cache.layer_cache import Cross, LayerCache
from fdecode.hf.calls import DecoderCall

_PLAIN = frozenset({"encoder_outputs", "encoder_attention_mask", "rewindable"})
_ROOM = 64  # tokens that each row may grow by before the pool does again


@dataclass(frozen=True, eq=False)
class CrossedCall:
    """A snapshot's `fn`. The model's own code runs the first call, which also caches the encoder's keys and values."""

    eager: DecoderCall
    step: FastStep
    masks_encoder: bool

    def __call__(
        self,
        input_ids: Int[Tensor, "batch query"] | None,
        position_ids: Int[Tensor, "*axes batch query"] | None,
        attention_mask: Bool[Tensor, "batch width"] | None,
        cache: PyTree,
        **inputs: PyTree,
    ) -> tuple[PyTree, ...]:
        plain = inputs.keys() <= _PLAIN and may_write_in_place() and not torch.is_autocast_enabled("cpu")
        if plain and input_ids is not None and attention_mask is not None and not global_hooks():
            source_mask = inputs.get("encoder_attention_mask")
            if (outputs := self.stepped(input_ids, position_ids, attention_mask, cache, source_mask)) is not None:
                return outputs
        return self.eager(input_ids, position_ids, attention_mask, cache, **inputs)

    def stepped(
        self,
        ids: Int[Tensor, "batch query"],
        positions: Int[Tensor, "batch query"] | None,
        mask: Bool[Tensor, "batch width"],
        cache: object,
        source_mask: Shaped[Tensor, "batch source"] | None,
    ) -> tuple[Float[Tensor, "batch query vocab"], LayerCache] | None:
        if (
            not isinstance(cache, LayerCache)
            or cache.cross is None
            or not isinstance(pool := cache.attention.store, Pool)
        ):
            return None
        (batch, query), width, real = ids.shape, mask.shape[1], mask.numpy()
        if not real[:, -query:].all():
            return None
        with pool.lock:
            written = pool.new_numbers(batch * query)
            kv = KeyValues(
                pool, table := np.concatenate([cache.attention.table, written.reshape(batch, query)], axis=1)
            )
            pool.place_anywhere(written, lambda: batch * max(_ROOM, width // 8))
        padding = real.argmax(1)
        lengths = np.add.outer(width - query + 1 - padding, np.arange(query)).ravel()
        own = Attended(table, (np.arange(batch) * width + padding).repeat(query), lengths)
        across = _across(cache.cross, source_mask if self.masks_encoder else None, query)
        given = ids.numpy().ravel(), lengths - 1 if positions is None else positions.numpy().ravel()
        logits = self.step(StepTokens(*given, written, own, across, list(cache.cross.slots.values())), pool)
        return None if logits is None else (logits.view(batch, query, -1), evolve(cache, attention=kv))


def _across(cross: Cross, mask: Shaped[Tensor, "batch source"] | None, query: int) -> Attended:
    """The copies of one row read the first copy's keys, and so read them once."""
    firsts: dict[int, int] = {}
    rows = np.array([firsts.setdefault(origin, row) for row, origin in enumerate(cross.origin.tolist())]).repeat(query)
    batch, _, source, _ = cross.slots[0].shape
    real = np.ones((batch, source), bool) if mask is None else mask.bool().numpy()
    lengths = np.count_nonzero(real, axis=1)
    return Attended(np.flatnonzero(real), (lengths.cumsum() - lengths)[rows], lengths[rows])
