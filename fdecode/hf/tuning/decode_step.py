"""A decoder's decode step, as a function of plain tensors that a compiler can take."""

from __future__ import annotations

import dataclasses

import numpy as np
import torch
from jaxtyping import Int, Shaped
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, EncoderDecoderCache

from fdecode.core.base.pytrees import Tensors, evolve, tensors_in
from fdecode.core.base.torch_internals import PyTree
from fdecode.core.cache import keyvalues
from fdecode.core.cache.shared_prefix import Sharing
from fdecode.core.model.model import ModelInputs
from fdecode.core.public import Model
from fdecode.hf.cache.layer_cache import LayerCache
from fdecode.hf.cache.layers import BufferLayer, filled_layer
from fdecode.hf.calls import DecoderCall
from fdecode.tuning.attention import OneQueryAttention

# The axes that vary, but for the batch. A cached tensor's name ends in the number of its slot.
_AXES = {
    "attention_mask": {1: "visible"},
    "encoder_outputs": {1: "source"},
    "encoder_attention_mask": {1: "source"},
    "own": {2: "capacity"},
    "cross": {2: "source"},
}
_LAYOUT = frozenset({"column", "own_sharing", "cross_sharing"})  # of the cache: these are not for the model
_UNUSED = frozenset({"logits_to_keep", "rewindable"})  # one token is run, and none is dropped


def given_tensors(ids: PyTree, positions: PyTree, mask: PyTree, inputs: ModelInputs) -> Tensors | None:
    """A call's inputs but for its cache, or None if they are not all tensors."""
    given = {"input_ids": ids, "position_ids": positions, "attention_mask": mask} | inputs
    if "encoder_outputs" in given:
        given["encoder_outputs"] = tensors_in(given["encoder_outputs"])[0]
    given = {name: value for name, value in given.items() if value is not None and name not in _UNUSED}
    return given if all(isinstance(value, Tensor) for value in given.values()) else None


def form_of(given: Tensors, past: LayerCache) -> list[object]:
    """What must be the same in every call of one program."""
    form: list[object] = [(name, tensor.dtype, tensor.ndim) for name, tensor in given.items()]
    if "encoder_attention_mask" in given:
        form.append(given["encoder_attention_mask"].shape[1] == given["encoder_outputs"].shape[1])
    device = given["input_ids"].device.type
    return [*form, past.attention.views[0].dtype, len(past.attention.views), torch.is_autocast_enabled(device)]


def widened(past: LayerCache) -> LayerCache:
    """The cache after the call, but for the column that the program writes."""
    cross = past.cross
    if cross is not None and not all(tensor.is_contiguous() for tensor in cross.slots.values()):
        cross = evolve(cross, slots={slot: tensor.contiguous() for slot, tensor in cross.slots.items()})
    return evolve(past, attention=past.attention.with_one_more_column(), cross=cross)


def program_inputs(given: Tensors, cache: LayerCache) -> Tensors:
    tensors = {name: tensor.contiguous() for name, tensor in given.items()}
    buffers, cross, mask = cache.attention.buffers, cache.cross, tensors["attention_mask"]
    if keyvalues.has_fixed_capacity(mask.device):
        tensors["attention_mask"] = torch.constant_pad_nd(mask, (0, buffers[0].shape[2] - mask.shape[1]), False)
        tensors["column"] = torch.full((), mask.shape[1] - 1, device=mask.device)
    else:
        tensors["own_sharing"] = _as_tensor(cache.attention.sharing)
        tensors["cross_sharing"] = _as_tensor(cross and cross.sharing())
    tensors |= {f"own {slot}": buffers[slot] for slot in sorted(buffers)}
    return tensors | {f"cross {slot}": each for slot, each in (cross.slots if cross else {}).items()}


def _as_tensor(sharing: Sharing | None) -> Int[Tensor, "2"]:
    return torch.from_numpy(np.array(sharing or (1, 0), dtype=np.int64))


def count_small(tensors: Tensors) -> int:
    """How many inputs come before the cache's."""
    return list(tensors).index("own 0")


def axes_of(tensors: Tensors) -> dict[str, dict[int, str]]:
    axes = {name: {0: "batch"} | _AXES.get(name.split()[0], {}) for name in tensors if name not in _LAYOUT}
    return axes | ({"attention_mask": {0: "batch", 1: "capacity"}} if "column" in tensors else {})


def sizes_of(tensors: Tensors) -> dict[str, int]:
    batch, visible = tensors["attention_mask"].shape
    source = tensors["encoder_outputs"].shape[1] if "encoder_outputs" in tensors else 0
    return {"batch": batch, "visible": visible, "capacity": tensors["own 0"].shape[2], "source": source}


def step(call: DecoderCall, module: nn.Module, tensors: Tensors) -> Shaped[Tensor, "batch 1 vocab"]:
    """The logits. It writes the new column into the buffers."""
    assert call.kinds is not None
    visible = tensors["attention_mask"].shape[1]
    column, cache = tensors.get("column", visible - 1), DynamicCache()
    cache.layers = [
        BufferLayer(tensors[f"own {2 * layer}"], tensors[f"own {2 * layer + 1}"], column, visible, kind.window)
        for layer, kind in enumerate(call.kinds)
        if f"own {2 * layer}" in tensors
    ]
    cache.layer_class_to_replicate = None
    if cross := [tensor for name, tensor in tensors.items() if name.startswith("cross ")]:
        encoded = DynamicCache()
        encoded.layers = list(map(filled_layer, cross[::2], cross[1::2]))
        cache = EncoderDecoderCache(cache, encoded)
    inputs = {name: tensor for name, tensor in tensors.items() if " " not in name and name not in _LAYOUT}
    cached = [(tensor, tensors.get(f"{name.split()[0]}_sharing")) for name, tensor in tensors.items() if " " in name]
    with OneQueryAttention(cached):
        return dataclasses.replace(call, module=module).run(inputs, cache).logits


def probe(model: Model, batch: int, width: int, source: int) -> tuple[tuple[PyTree, ...], ModelInputs]:
    """The arguments of a call that runs the last of `width` made-up tokens, after `source` encoded ones."""
    generator, signature, inputs = torch.Generator().manual_seed(0), model.signature, {}
    ids = torch.randint(model.vocab_size, (batch, width), generator=generator).to(model.device)
    ids = ids.masked_fill(torch.isin(ids, ids.new_tensor(signature.placeholder_ids)), 0)
    mask = torch.ones_like(ids, dtype=torch.bool)
    mask[1:, 0] = not signature.left_padding
    positions = (mask.cumsum(1) - 1).clamp(min=0) + signature.position_offset
    if (encoder := model.parts.encoder) is not None:
        stack = encoder.fn.encoder  # pyright: ignore[reportFunctionMemberAccess]
        hidden = torch.randn(batch, source, stack.config.hidden_size, generator=generator)
        inputs["encoder_outputs"] = hidden.to(model.device, stack.dtype)
        inputs["encoder_attention_mask"] = mask.new_ones(batch, source) if encoder.main_input == "input_ids" else None

    def sliced(columns: slice) -> tuple[PyTree, ...]:
        return ids[:, columns], positions[:, columns] if "position_ids" in signature else None, mask[:, : columns.stop]

    _, past, _ = model.fn(*sliced(slice(0, width - 1)), None, **inputs)
    return (*sliced(slice(width - 1, width)), past), inputs
