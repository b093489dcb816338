"""What a model's layers store and read in a packed call."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from jaxtyping import Shaped
from torch import Tensor

from fdecode.core.cache.cache import UNLIMITED
from fdecode.core.cache.checkpoints import Checkpoint
from fdecode.core.cache.slots import Block, Buffer, Rows, Writes
from fdecode.core.cache.tape import Tape
from fdecode.core.forward.packed.attention import Attention, AttentionKind
from fdecode.core.forward.packed.batch import Batch, Scoring, Segment, Tokens
from fdecode.core.forward.packed.recurrence import Mixed, Mixer, PackedRecurrence
from fdecode.core.forward.packed.torch_attention import TorchAttention
from fdecode.core.model.packing import Packing

# Bytes of states in one call of a layer. Larger temporaries get fresh pages each time, which doubles a step's time.
_MOST_ON_CPU = 2**24


class PackedCache:
    """What a model's `fn` is given as its cache. Each layer gets the first of the `kinds` that can serve it."""

    def __init__(
        self,
        batch: Batch,
        packing: Packing,
        kinds: Sequence[AttentionKind] = (TorchAttention,),
        *,
        on_cpu: bool = False,
    ) -> None:
        self.batch, self.packing, self.store, self.writes = batch, packing, batch.store, Writes(batch.slots)
        segments = self._distinct[1] if packing.expands else batch.segments
        self.attentions = [kind(segments) for kind in kinds]
        self.recurrence = None
        if (recurrence := packing.recurrence) is not None:
            most_rows = max(1, _MOST_ON_CPU * packing.layers // recurrence.state_bytes) if on_cpu else UNLIMITED
            self.recurrence = PackedRecurrence(batch, recurrence, most_rows)
        self.served: dict[int | None, Attention] = {}  # by layer
        self.refusals: dict[str, str] = {}  # by the name of the attention
        self.mixes = 0

    def layers(self) -> int:
        """How many have attended or recurred."""
        return len(self.served) + self.mixes

    def checkpoints(self) -> dict[int, Checkpoint]:
        """Those that the call has made."""
        return {} if self.recurrence is None else self.recurrence.made

    def mix(self, inputs: Shaped[Tensor, "1 tokens ..."], mixer: Mixer) -> Mixed:
        assert self.recurrence is not None
        self.mixes += 1
        return self.recurrence.mix(inputs, mixer)

    def attend(self, layer: int | None, queries: Tokens, keys: Rows, values: Rows, scoring: Scoring) -> Tokens:
        """The keys and values are those of the batch's tokens, or if the model `expands`, those made from `update`."""
        if self.packing.expands:
            own = keys[0].contiguous(), values[0].contiguous()
        elif layer is not None:
            own = self._stored(layer, keys, values)
        else:  # several layers share one attention, which names the layer only to `update`
            raise NotImplementedError("its attention does not say which layer it is in")
        for attention in self.attentions:
            if (refusal := attention.refusal(queries, *own, scoring)) is None:
                self.served[layer] = attention
                break
            self.refusals[attention.name] = refusal
        return self.served[layer].attend(queries, *own, scoring)

    def update(self, keys: Rows, values: Rows, layer: int, *_: object, **__: object) -> tuple[Rows, Rows]:
        """Store what a layer caches, such as latents. Returns those of each token that the batch reads, once."""
        buffers, block = self._stored(layer, keys, values), self._distinct[0]
        return block.read(buffers[0]).to(keys.dtype), block.read(buffers[1]).to(values.dtype)

    def _stored(self, layer: int, keys: Rows, values: Rows) -> tuple[Buffer, Buffer]:
        store, owner = self.store, self.packing.owners.get(layer)
        if owner is None or (isinstance(store, Tape) and not store.keeps):
            return store.write(2 * layer, self.writes, keys[0]), store.write(2 * layer + 1, self.writes, values[0])
        with store.lock:
            buffers = store.current()
        return buffers[2 * owner], buffers[2 * owner + 1]

    @cached_property
    def _distinct(self) -> tuple[Block, list[Segment]]:
        """The slots that the batch reads, after slot 0, and its segments with their indices among those."""
        segments = self.batch.segments
        slots, first = np.unique(np.concatenate([[0], *(each.slots for each in segments)]), return_index=True)
        # In the order of the rows, since a matmul may round a token differently in another place.
        order = first.argsort()
        places = order.argsort()
        return Block(slots[order][None]), [
            each._replace(slots=places[slots.searchsorted(each.slots)]) for each in segments
        ]
