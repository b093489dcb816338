"""The fast step of an encoder-decoder, whose calls are padded."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from fdecode.core.base.pytrees import evolve
from fdecode.core.base.torch_internals import PyTree, global_hooks
from fdecode.core.cache.keyvalues import may_write_in_place
from fdecode.core.forward.packed.batch import Batch, Segment
from fdecode.core.forward.padded.extension import PooledExtension
from fdecode.hf.cache.layer_cache import Cross, LayerCache
from fdecode.hf.calls import DecoderCall
from fdecode.tuning.step.program import Crossing, Program

_PLAIN = frozenset({"encoder_outputs", "encoder_attention_mask", "rewindable"})


@dataclass(frozen=True, eq=False)
class CrossedCall:
    """A snapshot's `fn`. The model's own code runs the first call, which also caches the encoder's keys and values."""

    eager: DecoderCall
    step: Program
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
        (rows, query), real = ids.shape, mask.numpy()
        if not isinstance(cache, LayerCache) or not real[:, -query:].all():
            return None
        extension, paddings = PooledExtension(cache.attention, mask, query, splits=False), real.argmax(1)
        tables = zip(extension.result.table, paddings.tolist(), strict=True)
        segments = [Segment(slots[padding:], query, row * query) for row, (slots, padding) in enumerate(tables)]
        own = (
            np.add.outer(mask.shape[1] - query - paddings, np.arange(query)) if positions is None else positions.numpy()
        )
        tokens = ids.numpy().ravel().tolist(), own.ravel().tolist(), extension.slots.ravel().tolist()
        batch = Batch(*tokens, segments, [*range(rows * query)], extension.store)
        if (
            output := self.step.run(batch, _crossing(cache.cross, source_mask if self.masks_encoder else None, query))
        ) is None:
            return None
        return output.logits.view(rows, query, -1), evolve(cache, attention=extension.result)


def _crossing(cross: Cross, mask: Shaped[Tensor, "batch source"] | None, query: int) -> Crossing:
    """The copies of one row read the first copy's keys, and so read them once."""
    firsts: dict[int, int] = {}
    rows = np.array([firsts.setdefault(origin, row) for row, origin in enumerate(cross.origin.tolist())]).repeat(query)
    batch, _, source, _ = cross.slots[0].shape
    real = np.ones((batch, source), bool) if mask is None else mask.bool().numpy()
    lengths = np.count_nonzero(real, axis=1)
    starts, encoded = lengths.cumsum() - lengths, list(cross.slots.values())
    return Crossing(np.flatnonzero(real), starts[rows].tolist(), lengths[rows].tolist(), encoded)
