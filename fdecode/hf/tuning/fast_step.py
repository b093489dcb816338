"""Give a snapshot of a transformers model its fast step, once that has been checked against the model's own code."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from fdecode.core.base.errors import summary
from fdecode.core.base.memory import is_out_of_memory
from fdecode.core.base.torch_internals import PyTree, tree_leaves
from fdecode.core.cache.checkpoints import Checkpoint, Stack
from fdecode.core.cache.keyvalues import KeyValues
from fdecode.core.cache.plain import Plain
from fdecode.core.cache.pool import Pool
from fdecode.core.forward.packed.batch import Batch, trial_batch
from fdecode.core.forward.packed.cache import PackedCache
from fdecode.core.model.model import Batching, Capability, Model, ModelInputs, amend
from fdecode.core.model.packing import Packing
from fdecode.core.model.signature import is_placeholder
from fdecode.hf.cache.layer_cache import LayerCache
from fdecode.hf.calls import DecoderCall
from fdecode.hf.closeness import are_close
from fdecode.hf.tuning.crossed import CrossedCall
from fdecode.hf.tuning.record import Encoded, record_step
from fdecode.tuning.native.kernels import Kernels
from fdecode.tuning.step.constants import Parts
from fdecode.tuning.step.program import Program
from fdecode.tuning.step.recorder import Recording
from fdecode.tuning.step.tracer import Unsupported

_LENGTHS = (7, 3)  # of the rows in the check
_TRIES = 3  # since on some tokens a model magnifies rounding, as when that changes a choice of experts
_DISAGREES = "its recording gave other results than its own code"


class Step(NamedTuple):
    recording: Recording
    masks_encoder: bool


def find_step(model: Model, capability: Capability, parts: Parts, kernels: Kernels) -> Step | str:
    """The snapshot's step, or why it has none."""
    call = model.fn
    assert isinstance(call, DecoderCall)
    if capability.hooks is not None:
        return f"it has {capability.hooks}, and hooks and replaced `forward`s need its own code"
    if capability.batching < (Batching.CHUNKS if call.is_encoder_decoder else Batching.PACKED):
        return f"its calls are not packed. {str(capability.reason).rstrip('.')}"
    if call.is_encoder_decoder:
        ways = [partial(_checked_across, counts_positions=each) for each in (False, True)]
    else:
        ways = [partial(_checked, packing=capability.packing, seed=seed) for seed in range(_TRIES)]
    reasons = []
    for way in ways:
        try:
            return way(call, parts, kernels, model.vocab_size)
        except Unsupported as reason:
            reasons.append(str(reason))
        except Exception as error:  # this runs the model's own code, which may raise anything
            if is_out_of_memory(error):
                raise
            reasons.append(f"recording it raised {summary(error)}")
        if reasons[-1] != _DISAGREES and not call.is_encoder_decoder:
            break
    return reasons[0]


def with_step(model: Model, step: Step, parts: Parts, kernels: Kernels) -> Model:
    program, call = Program(step.recording, parts, kernels), model.fn
    assert isinstance(call, DecoderCall)
    if call.is_encoder_decoder:
        return amend(model, fn=CrossedCall(call, program, step.masks_encoder))
    return amend(model, parts=dataclasses.replace(model.parts, runners=(program,)))


def _checked(call: DecoderCall, parts: Parts, kernels: Kernels, vocab_size: int, packing: Packing, seed: int) -> Step:
    """Run two rows in one call, both ways."""
    ids = _some_ids(sum(_LENGTHS), vocab_size, call, seed)
    ours, own = (trial_batch(Pool(), _LENGTHS, ids[0].tolist(), call.signature.position_offset) for _ in range(2))
    positions = torch.tensor([own.positions]) if "position_ids" in call.signature else None
    logits = call(ids, positions, None, cache := PackedCache(own._replace(kept=[]), packing))[0]
    expected = _cached(own, cache.checkpoints())
    step = Step(*record_step(call, packing, expected.states))
    output = Program(step.recording, parts, kernels).run(ours)
    _compare(call, output and (output.logits[None], _cached(ours, output.checkpoints)), (logits, expected))
    return step


def _cached(batch: Batch, checkpoints: Mapping[int, Checkpoint]) -> Plain:
    """All its keys and values, and the states after its first row."""
    last = checkpoints.get(batch.slots[_LENGTHS[0] - 1])
    tensors = KeyValues(batch.store, np.array([batch.slots])).plain().layers()
    return Plain(tensors, {} if last is None else Stack([last]).copies(), None)


def _checked_across(call: DecoderCall, parts: Parts, kernels: Kernels, vocab_size: int, counts_positions: bool) -> Step:
    """Run the last tokens of two rows, one of whose sources has padding, both ways."""
    (length, source), dtype = _LENGTHS, next(call.module.parameters()).dtype
    hidden = torch.randn(2, source, call.config.hidden_size, generator=torch.Generator().manual_seed(0)).to(dtype)
    source_mask = torch.tensor([[1] * source, [1] * (source - 1) + [0]])
    inputs: ModelInputs = {"encoder_outputs": hidden, "encoder_attention_mask": source_mask}
    ids, mask = _some_ids(2 * length, vocab_size, call).view(2, -1), torch.ones(2, length, dtype=torch.bool)
    positions = torch.arange(length).expand(2, -1) + call.signature.position_offset
    first, rest = positions.split([2, length - 2], 1) if "position_ids" in call.signature else (None, None)
    cache = call(ids[:, :2], first, mask[:, :2], None, **inputs)[1]
    if not isinstance(cache, LayerCache):
        raise Unsupported("it does not cache the encoder's keys and values")
    encoded = Encoded(hidden[:1], [each[:1] for each in cache.cross.slots.values()])
    step = Step(*record_step(call, Packing(), {}, encoded, counts_positions=counts_positions))
    crossed = CrossedCall(call, Program(step.recording, parts, kernels), step.masks_encoder)
    ours = crossed.stepped(ids[:, 2:], rest, mask, cache, source_mask)
    logits, cache, _ = call(ids[:, 2:], rest, mask, cache, **inputs)
    _compare(call, ours and (ours[0], ours[1].attention.plain()), (logits, cache.attention.plain()))
    return step


def _some_ids(count: int, vocab_size: int, call: DecoderCall, seed: int = 0) -> Int[Tensor, "1 count"]:
    ids = torch.randint(vocab_size, (1, count), generator=torch.Generator().manual_seed(seed))
    return ids.masked_fill(is_placeholder(call.signature, ids), 0)


def _compare(call: DecoderCall, ours: tuple[PyTree, Plain] | None, expected: tuple[PyTree, Plain]) -> None:
    """Each has the logits, and what the layers cached."""
    if ours is None or not are_close(tree_leaves(ours), tree_leaves(expected), call.module):
        raise Unsupported(_DISAGREES)
