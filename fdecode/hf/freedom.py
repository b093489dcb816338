"""Decide how freely a transformers model's calls may be arranged. When in doubt, they are not packed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicCache

from fdecode.core.base.torch_internals import global_hooks
from fdecode.core.cache.attention import PackedAttention
from fdecode.core.cache.reads import Segment
from fdecode.core.cache.tape import Tape
from fdecode.core.model.code import names_in_forward
from fdecode.core.model.model import Freedom
from fdecode.core.model.params import with_params
from fdecode.core.public import DecodeError
from fdecode.hf.calls import DecoderCall
from fdecode.hf.packed import reads_attention_setting
from fdecode.hf.twin import Surveyor

_LENGTH = 4  # of each row in the trial

# By config, which the copies that `wrap(params=...)` makes have in common, and then by the layers' classes.
_verdicts: dict[object, dict[tuple[type, ...], bool]] = WeakIdKeyDictionary()  # pyright: ignore[reportAssignmentType]
_lawful: dict[object, set[tuple[type, ...]]] = WeakIdKeyDictionary()  # pyright: ignore[reportAssignmentType]


@dataclass(frozen=True, eq=False)
class FreedomOf:
    """Asked before every call, since hooks and settings come and go."""

    call: DecoderCall
    inner: PreTrainedModel
    trial: Callable[[], str | None]  # says why the module cannot be served at all

    def __call__(self, caches_graph: bool) -> Freedom:
        freedom = Freedom.NONE if global_hooks() else self.of_module(caches_graph)
        if freedom is not Freedom.PACK:  # which has passed a harder trial
            lawful, kind = _lawful.setdefault(self.inner.config, set()), self.call.surveyor.latest.kinds
            if kind not in lawful:
                lawful.add(kind)  # for the trial's own calls
                if (fault := self.trial()) is not None:
                    lawful.discard(kind)
                    raise DecodeError(fault)
        return freedom

    def of_module(self, caches_graph: bool) -> Freedom:
        call, kinds = self.call, self.call.kinds
        is_activated = call.adapters is not None and any(call.adapters.invocations(None, 1))
        if is_activated or (call.ddp is not None and torch.is_grad_enabled()) or call.surveyor.is_watched():
            return Freedom.NONE
        if not call.signature.cache_keyword or not kinds or any(kind.recurrent_states for kind in kinds):
            return Freedom.ROWS
        if caches_graph and self.inner.training and self.inner.is_gradient_checkpointing:
            return Freedom.ROWS  # its layers run again in the backward pass, and so can keep nothing
        if call.config._attn_implementation not in ("sdpa", "eager"):  # the user has chosen another attention
            return Freedom.CHUNKS
        verdicts, kind = _verdicts.setdefault(self.inner.config, {}), call.surveyor.latest.kinds
        if kind not in verdicts:
            verdicts[kind] = _looks_packable(call) and _passes_trial(call, self.inner)
        return Freedom.PACK if verdicts[kind] else Freedom.CHUNKS


@dataclass(frozen=True)
class SnapshotFreedom:
    """A snapshot is in nobody else's hands, so only a hook on all modules can change its answer."""

    freedom: Freedom

    def __call__(self, caches_graph: bool) -> Freedom:
        return Freedom.NONE if global_hooks() else self.freedom


def _looks_packable(call: DecoderCall) -> bool:
    signature = call.signature
    if call.is_encoder_decoder or signature.types_shape_attention:
        return False
    attention = [layer for layer in call.module.modules() if not isinstance(layer, PreTrainedModel)]
    # A layer that asks the cache for its length counts columns, and would take the packed tokens for one row.
    counts = any(
        "get_seq_length" in names_in_forward(type(each)) for each in filter(reads_attention_setting, attention)
    )
    return not counts and signature.inputs >= {"position_ids", "attention_mask", "inputs_embeds"}


def _passes_trial(call: DecoderCall, inner: PreTrainedModel) -> bool:
    """Pack a row's embeddings between rows of NaN, which would show the least leak, and compare with its ids alone."""
    try:
        with torch.no_grad():
            module = with_params(call.module, {}).eval()
            return _agree(replace(call, module=module, surveyor=Surveyor(module)), inner.get_input_embeddings())
    except Exception:  # this runs the model's own code, which may raise anything
        return False


def _agree(call: DecoderCall, embed: nn.Module) -> bool:
    weight = embed.weight
    assert call.kinds is not None and isinstance(weight, Tensor)
    ids = torch.arange(_LENGTH, device=weight.device)[None] * (len(weight) // _LENGTH) + 1
    row = embed(ids)
    positions = torch.arange(_LENGTH, device=row.device)[None] + call.signature.position_offset
    cache = DynamicCache()
    expected = call.run(call.module, {"input_ids": ids, "position_ids": positions}, cache).logits

    tape = Tape({})
    tokens, own = tape.new_numbers(3 * _LENGTH), slice(_LENGTH, 2 * _LENGTH)
    segments = [Segment(each, _LENGTH, int(each[0]) - 1, _LENGTH) for each in np.split(tokens, 3)]
    embeds = torch.cat([row * torch.nan, row, row * torch.nan], dim=1)
    logits = call(None, positions.repeat(1, 3), None, PackedAttention(tape, segments, tokens), inputs_embeds=embeds)[0]

    assert isinstance(logits, Tensor)

    # Both kinds of call use one cache, so they must store the same things, once for each layer.
    cached = [tensor[0] for layer in cache.layers for tensor in (layer.keys, layer.values)]
    if tape.indices() != list(range(2 * len(call.kinds))) or any(
        len(each[0]) != tape.size for each in tape.entries.values()
    ):
        return False
    stored = [tape.copy_of(index, tokens[own]) for index in tape.indices()]
    return all(is_close(*pair) for pair in zip([logits[:, own], *stored], [expected, *cached], strict=True))


def is_close(ours: Float[Tensor, "..."], expected: Float[Tensor, "..."]) -> bool:
    tolerance = max(1e-3, 16 * torch.finfo(expected.dtype).eps) * expected.abs().max()
    return ours.shape == expected.shape and bool((ours - expected).abs().max() <= tolerance)
