"""Give a snapshot of a transformers model its fast step, once that has been checked against the model's own code."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from fdecode.core.base.torch_internals import PyTree
from fdecode.core.cache.keyvalues import KeyValues
from fdecode.core.cache.pool import Pool
from fdecode.core.forward.packed.batch import trial_batch
from fdecode.core.forward.packed.cache import PackedCache
from fdecode.core.model.model import Batching, Capability, Model, ModelInputs, amend
from fdecode.core.model.packing import Packing
from fdecode.core.model.signature import is_placeholder
from fdecode.hf.cache.layer_cache import LayerCache
from fdecode.hf.calls import DecoderCall
from fdecode.hf.packing_trial import is_close
from fdecode.hf.tuning.crossed import CrossedCall
from fdecode.hf.tuning.record import Encoded, record_step
from fdecode.tuning.native.kernels import Kernels
from fdecode.tuning.step.constants import Parts
from fdecode.tuning.step.program import Program
from fdecode.tuning.step.recorder import Recording
from fdecode.tuning.step.tracer import Unsupported

_LENGTHS = (7, 3)  # of the rows in the check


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
    packing = capability.packing
    if packing.recurrence or packing.expands or packing.owners:
        layers = "recurrent layers" if packing.recurrence else "latent attention" if packing.expands else None
        return f"it has {layers or 'layers that read the cache of another'}, which the fast step lacks"
    reasons = []
    for counts_positions in (False, True)[: 1 + call.is_encoder_decoder]:
        try:
            if call.is_encoder_decoder:
                return _checked_across(call, parts, kernels, model.vocab_size, counts_positions)
            return _checked(call, parts, kernels, model.vocab_size)
        except Unsupported as reason:
            reasons.append(str(reason))
        except Exception as error:  # this runs the model's own code, which may raise anything
            reasons.append(f"recording it raised {type(error).__name__}: {error}")
    return reasons[0]


def with_step(model: Model, step: Step, parts: Parts, kernels: Kernels) -> Model:
    program, call = Program(step.recording, parts, kernels), model.fn
    assert isinstance(call, DecoderCall)
    if call.is_encoder_decoder:
        return amend(model, fn=CrossedCall(call, program, step.masks_encoder))
    return amend(model, parts=dataclasses.replace(model.parts, runners=(program,)))


def _checked(call: DecoderCall, parts: Parts, kernels: Kernels, vocab_size: int) -> Step:
    """Run two rows in one call, both ways."""
    step = Step(*record_step(call))
    ids = _some_ids(sum(_LENGTHS), vocab_size, call)
    ours, own = (trial_batch(Pool(), _LENGTHS, ids[0].tolist(), call.signature.position_offset) for _ in range(2))
    our_kv, own_kv = (KeyValues(each.store, np.array([each.slots])) for each in (ours, own))
    output = Program(step.recording, parts, kernels).run(ours)
    expected = call(ids, torch.tensor([own.positions]), None, PackedCache(own, Packing()))[0]
    _compare(output and (output.logits[None], our_kv), (expected, own_kv))
    return step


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
    step = Step(*record_step(call, encoded, counts_positions=counts_positions))
    crossed = CrossedCall(call, Program(step.recording, parts, kernels), step.masks_encoder)
    ours = crossed.stepped(ids[:, 2:], rest, mask, cache, source_mask)
    logits, cache, _ = call(ids[:, 2:], rest, mask, cache, **inputs)
    _compare(ours and (ours[0], ours[1].attention), (logits, cache.attention))
    return step


def _some_ids(count: int, vocab_size: int, call: DecoderCall) -> Int[Tensor, "1 count"]:
    ids = torch.randint(vocab_size, (1, count), generator=torch.Generator().manual_seed(0))
    return ids.masked_fill(is_placeholder(call.signature, ids), 0)


def _compare(ours: tuple[PyTree, KeyValues] | None, expected: tuple[PyTree, KeyValues]) -> None:
    """Each has the logits, and what the layers cached."""
    given, wanted = ([each[0], *each[1].plain().tensors.values()] if each else [] for each in (ours, expected))
    if len(given) != len(wanted) or not all(map(is_close, given, wanted)):
        raise Unsupported("its recording gave other results than its own code")
