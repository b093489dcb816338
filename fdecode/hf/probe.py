"""Find out what a transformers model caches and what reads it, by running two tokens through a copy with no hooks."""

from typing import NamedTuple

import torch

from fdecode.core.cache.pool import Pool
from fdecode.core.cache.slots import token_bytes
from fdecode.core.forward.capability import capability_of
from fdecode.core.forward.packed.attention import attentions_of
from fdecode.core.forward.packed.batch import trial_batch
from fdecode.core.forward.packed.cache import PackedCache
from fdecode.core.model.model import Model
from fdecode.core.model.params import can_run_apart
from fdecode.hf.twin import without_additions
from fdecode.hf.wrap import decoder_call
from fdecode.hf.wrappers import inner_model


class Probe(NamedTuple):
    attention: str
    token_bytes: int | None  # None if it could not be run


def probe(model: Model, *, is_packed: bool) -> Probe:
    module = model.parts.module
    inner = inner_model(module)
    assert module is not None and inner is not None
    call = decoder_call(module, inner)
    attention = "torch" if is_packed else f"the model's own ({call.config._attn_implementation})"
    if call.kinds is not None and not any(kind.attends for kind in call.kinds):
        return Probe("none", 0)
    if not can_run_apart(module):
        return Probe(attention, None)
    call = call.on(without_additions(call.module, keeps_trainers=True))
    ids = torch.tensor([[1, 2]], device=model.device)
    positions = ids - 1 + model.signature.position_offset if "position_ids" in model.signature else None
    try:
        with torch.no_grad():
            if is_packed:
                cache = PackedCache(
                    trial_batch(Pool(), [2], [1, 2], model.signature.position_offset),
                    capability_of(model).packing,
                    attentions_of(model),
                )
                call(ids, positions, None, cache)
                return Probe(_served_by(cache), token_bytes(cache.store.buffers))
            inputs = {}
            if model.is_encoder_decoder:
                inputs["encoder_outputs"] = torch.zeros(
                    1, 2, call.config.hidden_size, dtype=inner.dtype, device=model.device
                )
            stores = call(ids, positions, ids > 0, None, **inputs)[1].stores()
    except Exception:  # it may need other inputs than ids, or keep no cache
        return Probe(attention, None)
    return Probe(attention, token_bytes(stores[0].buffers) if stores else None)


def _served_by(cache: PackedCache) -> str:
    names = " and ".join(dict.fromkeys(attention.name for attention in cache.served.values()))
    return "; ".join([names, *(f"not {name}, since {reason}" for name, reason in cache.refusals.items())])
