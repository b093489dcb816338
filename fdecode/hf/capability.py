"""Decide how a transformers model can be called, and say why if it cannot be packed. When in doubt, it is not."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context
from dataclasses import dataclass

import torch
from torch.utils.weak import WeakIdKeyDictionary
from transformers import PreTrainedModel

from fdecode.core.base.torch_internals import global_hooks, is_sharded
from fdecode.core.model.code import names_in_forward
from fdecode.core.model.model import Batching, Capability
from fdecode.core.model.packing import Packing
from fdecode.core.public import DecodeError
from fdecode.hf.cache.recurrent import KEEPS_HISTORY
from fdecode.hf.calls import DecoderCall
from fdecode.hf.packed import is_replaced
from fdecode.hf.packing_trial import packing_of
from fdecode.hf.sharded import is_fully_sharded
from fdecode.hf.structure import reads_attention_setting
from fdecode.hf.twin import Addition, Survey

_GLOBAL_HOOK = Capability(
    Batching.WHOLE, "A hook on all modules would see packed calls. Remove it.", "a hook on all modules"
)

# By config, which the copies that `wrap(params=...)` makes have in common, and then by the layers' classes.
_packings: dict[object, dict[tuple[type, ...], Packing | str]] = WeakIdKeyDictionary()  # pyright: ignore[reportAssignmentType]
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
        has_shards = bool(additions) and is_sharded(self.call.module)
        lockstep = has_shards or (self.call.ddp is not None and torch.is_grad_enabled())
        found = self._batching(survey, additions, caches_graph, has_shards)
        return found._replace(lockstep=True) if lockstep else found

    def _batching(
        self, survey: Survey, additions: Sequence[Addition], caches_graph: bool, has_shards: bool
    ) -> Capability:
        hooks = str(additions[0]) if additions else None
        if reason := self._why_whole(additions, has_shards):
            return Capability(Batching.WHOLE, reason, hooks)
        if reason := self._why_not_in_chunks(caches_graph):
            return Capability(Batching.ROWS, reason, hooks)
        if isinstance(packing := self._packing(survey, additions), Packing):
            return Capability(Batching.PACKED, None, hooks, packing)
        # A padded call can give recurrent layers only a few tokens after their state.
        recurs = any(kind.recurrent_states for kind in self.call.kinds or ())
        return Capability(Batching.ROWS if recurs else Batching.CHUNKS, packing, hooks)

    def _why_whole(self, additions: Sequence[Addition], has_shards: bool) -> str | None:
        call = self.call
        if call.adapters is not None and any(call.adapters.invocations(None, 1)):
            return "Its adapter is an activated LoRA, which reads whole rows to find where it starts."
        if call.is_compiled():
            return "It is under `torch.compile`, which would compile each packed call anew. Wrap the module uncompiled."
        if has_shards and not is_fully_sharded(call.module):
            return "Its weights are sharded by another means than `fully_shard` alone, and hooks gather them."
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
            return "It has a cache class, or cached layers, of its own kind, as sparse attention with an index does."
        if caches_graph and self.inner.training and _is_checkpointed(self.inner):
            return (
                "Its layers run again in the backward pass, and so can keep no cache. Call `.eval()` on it to decode."
            )
        return None

    def _packing(self, survey: Survey, additions: Sequence[Addition]) -> Packing | str:
        """Or why it is not packed."""
        if (chosen := self.call.config._attn_implementation) not in ("sdpa", "eager"):
            return f'It was loaded with {chosen} attention, which is left in place. Use `attn_implementation="sdpa"`.'
        packings = _packings.setdefault(self.inner.config, {})
        if survey.kinds not in packings:
            packings[survey.kinds] = _structure_refusal(self.call) or packing_of(self.call)
        stuck = next((each for each in additions if survey.bypasses_twin(each, is_replaced)), None)
        if stuck and isinstance(packings[survey.kinds], Packing):
            remedy = "Keep the old `forward` in a variable or an attribute, or use a hook."
            return f"It has {stuck}, which cannot be pointed at a copy of its layer. {remedy}"
        return packings[survey.kinds]


@dataclass(frozen=True)
class FixedCapability:
    """A snapshot is in nobody else's hands, so only a hook on all modules can change its answer."""

    capability: Capability

    def __call__(self, caches_graph: bool) -> Capability:
        return _GLOBAL_HOOK if global_hooks() else self.capability


def _structure_refusal(call: DecoderCall) -> str | None:
    if call.is_encoder_decoder:
        return "It is an encoder-decoder, and each row attends to its own encoder's output."
    if not KEEPS_HISTORY and any(kind.recurrent_states for kind in call.kinds or ()):
        return "In this version of transformers, its recurrent layers write into their cache. Upgrade transformers."
    attends = any(kind.attends for kind in call.kinds or ())
    if lacking := {"attention_mask", *["position_ids"] * attends} - call.signature.inputs:
        return f"Its `forward` takes no `{max(lacking)}`, which packed calls need."
    attention = [layer for layer in call.module.modules() if not isinstance(layer, PreTrainedModel)]
    if any("get_seq_length" in names_in_forward(type(each)) for each in filter(reads_attention_setting, attention)):
        return "Its attention counts the columns of the cache, and would take all packed tokens for one row."
    return None


def _is_checkpointed(module: PreTrainedModel) -> bool:
    """Ask the layers, since the model's property for this has another name from one transformers to the next."""
    return any(getattr(each, "gradient_checkpointing", False) for each in module.modules())
