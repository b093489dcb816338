"""Decide how a transformers model can be called, and say why if it cannot be packed. When in doubt, it is not."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, replace
from typing import cast

import torch
from jaxtyping import Float
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicCache

from fdecode.core.base.memory import is_out_of_memory
from fdecode.core.base.torch_internals import global_hooks, is_sharded
from fdecode.core.cache.tape import Tape
from fdecode.core.forward.packed.attention import PackedCache
from fdecode.core.forward.packed.batch import trial_batch
from fdecode.core.model.code import names_in_forward
from fdecode.core.model.model import Batching, Capability
from fdecode.core.public import DecodeError
from fdecode.hf.calls import DecoderCall
from fdecode.hf.packed import reads_attention_setting
from fdecode.hf.twin import Addition, Survey, Surveyor, without_additions
from fdecode.hf.wrappers import inner_model

_LENGTH = 4  # of each row in the trial
_GLOBAL_HOOK = Capability(
    Batching.WHOLE, "A hook on all modules would see packed calls. Remove it.", "a hook on all modules"
)

# By config, which the copies that `wrap(params=...)` makes have in common, and then by the layers' classes.
_refusals: dict[object, dict[tuple[type, ...], str | None]] = WeakIdKeyDictionary()  # pyright: ignore[reportAssignmentType]
_lawful: dict[object, set[tuple[type, ...]]] = WeakIdKeyDictionary()  # pyright: ignore[reportAssignmentType]
_in_trial = ContextVar("in_trial", default=False)


@dataclass(frozen=True, eq=False)
class LiveCapability:
    """Asked before every call, since hooks and settings come and go."""

    call: DecoderCall
    inner: PreTrainedModel
    tokenwise_hooks: bool
    trial: Callable[[], str | None]  # says why the module cannot be served at all

    def __call__(self, caches_graph: bool) -> Capability:
        capability = _GLOBAL_HOOK if global_hooks() else self.of_module(caches_graph)
        # A packed model has passed a harder trial, and the trial's own calls come here too.
        if capability.batching is not Batching.PACKED and not _in_trial.get():
            lawful, kind = _lawful.setdefault(self.inner.config, set()), self.call.surveyor.latest.kinds
            if kind not in lawful:
                if (fault := copy_context().run(self._tried)) is not None:
                    raise DecodeError(fault)
                lawful.add(kind)
        return capability

    def _tried(self) -> str | None:
        _in_trial.set(True)
        return self.trial()

    def of_module(self, caches_graph: bool) -> Capability:
        additions = (survey := self.call.surveyor.renewed()).additions()
        hooks = str(additions[0]) if additions else None
        if reason := self._why_whole(survey, additions):
            return Capability(Batching.WHOLE, reason, hooks)
        if reason := self._why_not_in_chunks(caches_graph):
            return Capability(Batching.ROWS, reason, hooks)
        reason = self._why_not_packed(survey, additions)
        return Capability(Batching.CHUNKS if reason else Batching.PACKED, reason, hooks)

    def _why_whole(self, survey: Survey, additions: Sequence[Addition]) -> str | None:
        call = self.call
        if call.adapters is not None and any(call.adapters.invocations(None, 1)):
            return "Its adapter is an activated LoRA, which reads whole rows to find where it starts."
        if call.ddp is not None and torch.is_grad_enabled():
            return "A call with gradients must go through `DistributedDataParallel`, which calls the module itself."
        if survey.is_compiled():
            return "It is under `torch.compile`, which would compile each packed call anew. Wrap the module uncompiled."
        if additions and is_sharded(call.module):
            return "Its weights are sharded, and hooks gather them for each call."
        if (
            self.tokenwise_hooks
            or (first := next((each for each in additions if not each.is_trainers()), None)) is None
        ):
            return None
        whose = " (accelerate's, for `device_map`)" if first.forward and "_hf_hook" in vars(first.layer) else ""
        return (
            f"It has {first}{whose}, which would see the tokens of all rows as one row. If its hooks and replaced "
            "`forward`s treat each token alone, use `fd.wrap(module, tokenwise_hooks=True)`."
        )

    def _why_not_in_chunks(self, caches_graph: bool) -> str | None:
        if not self.call.signature.cache_keyword:
            return "It takes no cache that can be followed, so each call runs whole rows."
        if not self.call.kinds:
            return "It has a cache class, or cached layers, of its own kind."
        if any(kind.recurrent_states for kind in self.call.kinds):
            return "It has recurrent layers, whose state belongs to a whole row."
        if caches_graph and self.inner.training and self.inner.is_gradient_checkpointing:
            return (
                "Its layers run again in the backward pass, and so can keep no cache. Call `.eval()` on it to decode."
            )
        return None

    def _why_not_packed(self, survey: Survey, additions: Sequence[Addition]) -> str | None:
        if (chosen := self.call.config._attn_implementation) not in ("sdpa", "eager"):
            return f'It was loaded with {chosen} attention, which is left in place. Use `attn_implementation="sdpa"`.'
        refusals = _refusals.setdefault(self.inner.config, {})
        if survey.kinds not in refusals:
            refusals[survey.kinds] = _structure_refusal(self.call) or _trial_refusal(self.call)
        if stuck := next((each for each in additions if survey.bypasses_twin(each, reads_attention_setting)), None):
            remedy = "Keep the old `forward` in a variable or an attribute, or use a hook."
            return refusals[survey.kinds] or f"It has {stuck}, which cannot be pointed at a copy of its layer. {remedy}"
        return refusals[survey.kinds]


@dataclass(frozen=True)
class FixedCapability:
    """A snapshot is in nobody else's hands, so only a hook on all modules can change its answer."""

    capability: Capability

    def __call__(self, caches_graph: bool) -> Capability:
        return _GLOBAL_HOOK if global_hooks() else self.capability


def _structure_refusal(call: DecoderCall) -> str | None:
    if call.is_encoder_decoder:
        return "It is an encoder-decoder, and each row attends to its own encoder's output."
    if call.signature.types_shape_attention:
        return "Its token types shape its attention mask, as when an image's tokens see each other."
    if lacking := {"position_ids", "attention_mask", "inputs_embeds"} - call.signature.inputs:
        return f"Its `forward` takes no `{max(lacking)}`, which packed calls or their trial need."
    attention = [layer for layer in call.module.modules() if not isinstance(layer, PreTrainedModel)]
    if any("get_seq_length" in names_in_forward(type(each)) for each in filter(reads_attention_setting, attention)):
        return "Its attention counts the columns of the cache, and would take all packed tokens for one row."
    return None


def _trial_refusal(call: DecoderCall) -> str | None:
    """Pack a row's embeddings between rows of NaN, which would show the least leak, and compare with its ids alone."""
    module = without_additions(call.module)
    try:
        with torch.no_grad():
            return _disagreement(replace(call, module=module, surveyor=Surveyor(module)))
    except NotImplementedError as error:
        return f"In a packed trial, {error}."
    except Exception as error:  # this runs the model's own code, which may raise anything
        if is_out_of_memory(error):
            raise
        return f"A packed trial, which gives it embeddings, raised {type(error).__name__}: {error!s:.200}"


def _disagreement(call: DecoderCall) -> str | None:
    embed = cast(PreTrainedModel, inner_model(call.module)).get_input_embeddings()
    weight = embed.weight
    assert call.kinds is not None and isinstance(weight, Tensor)
    ids = torch.arange(_LENGTH, device=weight.device)[None] * (len(weight) // _LENGTH) + 1
    batch = trial_batch(tape := Tape(), [_LENGTH] * 3, ids[0].tolist() * 3, call.signature.position_offset)
    row, own, cache = embed(ids), slice(_LENGTH, 2 * _LENGTH), DynamicCache()
    positions = ids.new_tensor([batch.positions])
    expected = call.run(call.module, {"input_ids": ids, "position_ids": positions[:, own]}, cache).logits
    embeds = torch.cat([row * torch.nan, row, row * torch.nan], dim=1)
    logits = call(None, positions, None, PackedCache(batch), inputs_embeds=embeds)[0]
    assert isinstance(logits, Tensor)
    if len(tape.buffers) < 2 * len(call.kinds):
        return "Some of its layers do not attend through transformers' attention interface."
    # Both kinds of call use one cache, so they must store the same things, once for each layer.
    cached = [tensor[0] for layer in cache.layers for tensor in (layer.keys, layer.values)]
    stored = [tape.buffers[index][:, 1:][:, own] for index in sorted(tape.buffers)]
    is_once = sorted(tape.buffers) == list(range(2 * len(call.kinds))) and len(cached) == len(stored)
    if not is_once or any(each.shape[1] != tape.size for each in tape.buffers.values()):
        return "Its layers do not each attend once to a cache of their own."
    if logits[:, own].isnan().any():
        return "Its tokens meet outside attention, so one row would reach the next."
    if not is_close(logits[:, own], expected):
        return "It reads more from a token than its embedding and its position, so a packed trial gave other logits."
    if not all(map(is_close, stored, cached)):
        return "What it caches is not the keys and values that it attends to, as with latent attention."
    return None


def is_close(ours: Float[Tensor, "..."], expected: Float[Tensor, "..."]) -> bool:
    tolerance = max(1e-3, 16 * torch.finfo(expected.dtype).eps) * expected.abs().max()
    return ours.shape == expected.shape and bool((ours - expected).abs().max() <= tolerance)
