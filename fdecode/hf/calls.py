"""A transformers model's decoder and encoder, as pure functions."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedConfig
from transformers.modeling_outputs import BaseModelOutput
from transformers.utils.generic import ModelOutput

from fdecode.core.base.memory import is_out_of_memory
from fdecode.core.base.torch_internals import PyTree, is_sharded, through_ddp, uncompiled
from fdecode.core.base.tracing import transforms
from fdecode.core.base.transfers import fetch
from fdecode.core.forward.packed.cache import PackedCache
from fdecode.core.model.code import library_of
from fdecode.core.model.model import Head, ModelInputs, NeedsMedia, Recorded
from fdecode.core.public import DecodeError, Signature
from fdecode.core.state.routing import Routing
from fdecode.hf.adapters import PeftAdapters, require_adapters
from fdecode.hf.cache.bridge import LayerKind, OpenCache
from fdecode.hf.cache.layer_cache import OpaqueCache
from fdecode.hf.encodings import Encodings
from fdecode.hf.flash import with_sdpa, would_misread
from fdecode.hf.functional import UnderTransforms
from fdecode.hf.head import Runs, deferred_head, head_input_among, noting_head_input
from fdecode.hf.packed import packed_twin, prepare_to_record
from fdecode.hf.rope import own_frequencies
from fdecode.hf.routing import Routers
from fdecode.hf.sharded import is_fully_sharded
from fdecode.hf.structure import Habits
from fdecode.hf.twin import Survey, Surveyor

_SEQUENCE = ("input_ids", "position_ids", "attention_mask", "inputs_embeds")


@dataclass(frozen=True, eq=False)
class DecoderCall:
    """The `fn` of a wrapped model."""

    module: nn.Module
    signature: Signature
    kinds: tuple[LayerKind, ...] | None
    is_encoder_decoder: bool
    habits: Habits
    surveyor: Surveyor
    config: PreTrainedConfig  # the decoder's
    decoder_path: str | None  # where the layers before the output layer are, if they are one module
    adapters: PeftAdapters | None
    ddp: nn.Module | None  # the wrapper through which a call must go if it builds a graph
    rescaling: tuple[nn.Module, ...]  # its dynamic or long RoPEs
    encodings: Encodings | None = None

    def remembering(self) -> "DecoderCall":
        return replace(self, encodings=Encodings())

    def on(self, copy: nn.Module) -> "DecoderCall":
        """For a trial on a copy of the module."""
        return replace(self, module=copy, surveyor=Surveyor(copy), ddp=None)

    def __call__(
        self,
        input_ids: Int[Tensor, "batch query"] | None,
        position_ids: Int[Tensor, "*axes batch query"] | None,
        attention_mask: Bool[Tensor, "batch width"] | None,
        cache: PyTree,
        *,
        rewindable: int = 0,
        use_cache: bool = True,
        defer_head: bool = False,
        output_head_input: bool = False,
        output_routing: bool = False,
        routing: Routing | None = None,
        **inputs: PyTree,
    ) -> tuple[Shaped[Tensor, "batch _ _"] | Head, PyTree, Recorded]:
        """With `defer_head` it gives a `Head` in place of the logits, if the model's output layer can be run apart.

        With `routing`, its tokens use those experts.
        """
        tokens = inputs["inputs_embeds"] if input_ids is None else input_ids
        if self.habits.one_token_at_a_time and input_ids is not None and input_ids.shape[1] > 1:
            return self._token_by_token(input_ids, attention_mask, cache, inputs)
        module, opened, keyword, mask = self.module, None, self.signature.cache_keyword, attention_mask
        if would_misread(self.config, tokens, inputs):
            module = with_sdpa(self.module)
        elif self.encodings is not None:
            module = self.encodings.twin(self.surveyor.latest)
        packed, has_routers = cache, output_routing or routing is not None
        if _asked(inputs) and (has_routers or isinstance(packed, PackedCache)):
            prepare_to_record(self.surveyor.latest)
        if isinstance(packed, PackedCache):
            # Without a mask, transformers would look for packed rows itself.
            mask = torch.ones(tokens.shape[:2], dtype=torch.bool, device=tokens.device)
            module, cache, use_cache = packed_twin(self.surveyor.latest, self.kinds or (), packed), None, False
        elif keyword and use_cache and self.kinds and attention_mask is not None:
            opened = self._open(cache, attention_mask, tokens.shape[1], rewindable, inputs)
            if (across := inputs.get("cross_attention_mask")) is not None:  # older versions want the cached columns too
                cached = attention_mask.shape[1] - tokens.shape[1]
                inputs["cross_attention_mask"] = torch.constant_pad_nd(across, (0, 0, 0, 0, cached, 0))
            if cache is not None and not any(kind.attends for kind in self.kinds):
                mask = None  # a purely recurrent model takes the mask of the new tokens, where nothing is masked
        inputs = {"input_ids": input_ids, "position_ids": position_ids, "attention_mask": mask} | inputs
        routers = self._routers(module, tokens.shape[:2], routing) if has_routers else None
        module, noted = module if routers is None else routers.module, []
        if defer_head and (head := self._deferred_head(module, inputs)) is not None:
            self._check_all_attended(packed)
            return head, None, {} if routers is None else {"routing": (routers.used(),)}
        if routers is not None:
            routers.forget()
        if output_head_input and self._has_twins():
            module = Survey(module).changed(noting_head_input(module, noted.append))
        outputs = self.run(module, inputs, cache if opened is None else opened.cache, use_cache)
        self._check_all_attended(packed)
        recorded = self._recorded(outputs, inputs)
        if routers is not None:
            recorded["routing"] = (routers.used(),)
        if (read := head_input_among(noted, outputs.logits)) is not None:
            recorded["head_input"] = (read,)
        if opened is not None:
            # A wrapper that returns a cache of its own keeps more than ours holds, so whole rows must run.
            returned = outputs.get(keyword or "")
            cache = opened.close() if returned is None or library_of(type(returned)) == "transformers" else None
        elif keyword and (own := outputs.get(keyword)) is not None:
            # The code behind a bare list of tensors may serve only one row, as RWKV's does.
            cache = None if isinstance(own, list) and len(tokens) > 1 else OpaqueCache(own)
        return outputs.logits, cache, recorded

    def is_compiled(self) -> bool:
        """Then a twin would be compiled anew for each call, or not be called at all."""
        is_wrapped = self.ddp is not None and not isinstance(self.ddp, DistributedDataParallel)
        return torch.compiler.is_compiling() or is_wrapped or self.surveyor.latest.is_compiled()

    def _has_twins(self) -> bool:
        """Other sharding than `fully_shard` keeps its state on the layers, where a twin's would be lost."""
        return not self.is_compiled() and (not is_sharded(self.module) or is_fully_sharded(self.module))

    def _routers(self, module: nn.Module, shape: torch.Size, replayed: Routing | None) -> Routers:
        if not self._has_twins():
            raise DecodeError(
                "Experts cannot be recorded or replayed under `torch.compile`, or under other sharding than "
                "`fully_shard` alone. Use the module uncompiled."
            )
        return Routers(module, self.decoder_path, shape, replayed)

    def _deferred_head(self, module: nn.Module, inputs: ModelInputs) -> Head | None:
        """The layers around the decoder would run several times, which no hook on them may see."""
        if self.decoder_path is None or inputs.keys() & {"adapter_names", "adapted_tokens"}:
            return None
        outside = (
            each for each in self.surveyor.latest.additions() if not each.path.startswith(f"{self.decoder_path}.")
        )
        if not all(each.is_trainers() for each in outside):
            return None
        is_parallel = self.ddp is not None or is_sharded(self.module)
        runs = Runs(self._logits, replace(self, ddp=None)._logits, is_parallel)
        return deferred_head(module, self.decoder_path, runs, inputs, self.signature.media)

    def _check_all_attended(self, cache: object) -> None:
        """A layer that ran its own attention or recurrence has let the rows of a packed call see each other."""
        missed = cache.packing.layers - cache.layers() if isinstance(cache, PackedCache) else 0
        if missed > 0 and any(each.forward is not None for each in self.surveyor.latest.additions()):
            raise DecodeError(
                f"{missed} of the model's layers did not attend through the packed cache. If a replaced `forward` "
                "skips them or calls the original module, make it a hook, or wrap the module without `tokenwise_hooks`."
            )

    def _token_by_token(
        self,
        ids: Int[Tensor, "batch query"],
        mask: Bool[Tensor, "batch width"] | None,
        cache: PyTree,
        inputs: ModelInputs,
    ) -> tuple[Shaped[Tensor, "batch query _"], PyTree, Recorded]:
        if _asked(inputs):
            raise DecodeError("This model runs one token at a time, so a call of several cannot be recorded.")
        assert mask is not None
        logits, inputs = [], {name: value for name, value in inputs.items() if name != "logits_to_keep"}
        for end, column in enumerate(ids.split(1, dim=1), mask.shape[1] - ids.shape[1] + 1):
            scores, cache, _ = self(column, None, mask[:, :end], cache, **inputs)
            logits.append(scores)
        return torch.cat(logits, dim=1), cache, {}

    def _open(
        self, cache: PyTree, mask: Bool[Tensor, "batch width"], query: int, rewindable: int, inputs: ModelInputs
    ) -> OpenCache:
        assert self.kinds is not None
        has_encoder = "encoder_outputs" in inputs or "encoder_hidden_states" in inputs
        uses_sdpa = self.config._attn_implementation == "sdpa"
        images = inputs["cross_attention_mask"].shape[2] if "cross_attention_mask" in inputs else 0
        return OpenCache(
            self.kinds, cache, mask, query, rewindable, images, has_encoder=has_encoder, uses_sdpa=uses_sdpa
        )

    def _logits(self, module: nn.Module, inputs: ModelInputs) -> Shaped[Tensor, "_ _ _"]:
        return self.run(module, inputs, None, use_cache=False).logits

    def run(self, module: nn.Module, inputs: ModelInputs, cache: object, use_cache: bool = True) -> Any:
        """The module's outputs, given a cache of transformers' own kind."""
        arguments = self._named({name: value for name, value in inputs.items() if value is not None})
        if isinstance(kept := arguments.get("logits_to_keep"), Tensor) and not kept.is_cpu:
            # The output layer may be on another GPU than the inputs, and accelerate would move even a CPU's tensor.
            arguments["logits_to_keep"] = fetch(kept).tolist()
        if keyword := self.signature.cache_keyword:
            arguments |= {keyword: cache, "use_cache": use_cache}
        elif self.habits.takes_use_cache:
            arguments["use_cache"] = False
        if self.habits.has_router_loss:
            arguments["output_router_logits"] = False
        numbers, adapted = arguments.pop("adapter_names", None), arguments.pop("adapted_tokens", None)
        call = partial(_call, arguments=_with_masks_for(self.habits, arguments), suspects=self._external(inputs))
        rescales = self.rescaling and not torch.compiler.is_compiling()
        try:
            with own_frequencies(self.rescaling) if rescales else nullcontext():
                return self._through_wrappers(call, module, numbers, None if adapted is None else adapted.tolist())
        except (ValueError, TypeError) as error:
            if not any(name in str(error) for name in self.signature.media - inputs.keys()):
                raise
            raise NeedsMedia(f"The model cannot run without its media: {error}") from error

    def _through_wrappers(
        self,
        call: Callable[..., object],
        module: nn.Module,
        numbers: Int[Tensor, "_"] | None,
        offsets: list[int] | None,
    ) -> object:
        ddp = self.ddp if torch.is_grad_enabled() else None
        if ddp is not None and module is not self.module:
            ddp = partial(through_ddp, uncompiled(ddp), module)
        if numbers is None and offsets is None:
            return call(module if ddp is None else ddp)
        adapters = require_adapters(self.adapters)
        if ddp is None:
            return replace(adapters, module=uncompiled(module)).call(call, numbers, offsets)
        return call(partial(ddp, **adapters.chosen(numbers), alora_offsets=offsets))

    def _external(self, inputs: ModelInputs) -> ModelInputs:
        """The inputs that came from elsewhere: media, and another model's encoder output."""
        names = self.signature.media | {"encoder_outputs", "encoder_hidden_states"}
        return {name: value for name, value in inputs.items() if name in names}

    def _named(self, inputs: ModelInputs) -> ModelInputs:
        """The inputs under the module's own names."""
        if "encoder_outputs" in inputs:
            inputs["encoder_outputs"] = _as_output(inputs["encoder_outputs"])
        if not self.is_encoder_decoder:
            return inputs
        names = {name: f"decoder_{name}" for name in _SEQUENCE} | {"encoder_attention_mask": "attention_mask"}
        return {names.get(name, name): value for name, value in inputs.items()}

    def _recorded(self, outputs: ModelOutput, inputs: ModelInputs) -> Recorded:
        prefix = "decoder_" if self.is_encoder_decoder else ""
        recorded = {kind: _layers(outputs, prefix + kind) for kind in _asked(inputs)}
        if "attentions" in recorded and outputs.get("cross_attentions"):
            recorded["cross_attentions"] = _layers(outputs, "cross_attentions")
        return recorded


@dataclass(frozen=True, eq=False)
class EncoderCall:
    encoder: nn.Module
    habits: Habits
    adapters: PeftAdapters | None

    def __call__(self, **inputs: PyTree) -> tuple[PyTree, Recorded]:
        dtype = getattr(self.encoder, "dtype", None)
        for name, value in inputs.items():
            if isinstance(value, Tensor) and value.is_floating_point() and dtype and "mask" not in name:
                inputs[name] = value.to(dtype)
        config = getattr(self.encoder, "config", None)
        if self.habits.has_router_loss and getattr(config, "output_router_logits", False):
            inputs["output_router_logits"] = False
        numbers = inputs.pop("adapter_names", None)
        call = partial(_call, arguments=_with_masks_for(self.habits, inputs), suspects=inputs)
        if numbers is None:
            outputs = call(self.encoder)
        else:
            outputs = require_adapters(self.adapters).call(lambda module: call(module.get_encoder()), numbers)
        recorded = {f"encoder_{kind}": _layers(outputs, kind) for kind in _asked(inputs)}
        kept = {name: value for name, value in outputs.items() if name not in ("hidden_states", "attentions")}
        return type(outputs)(**kept), recorded


def _with_masks_for(habits: Habits, arguments: ModelInputs) -> ModelInputs:
    names = [name for name in arguments if name.endswith("attention_mask")] if habits.counts_with_masks else []
    return arguments | {name: arguments[name].long() for name in names if arguments[name].dtype is torch.bool}


def _call(module: Callable[..., object], arguments: ModelInputs, suspects: ModelInputs) -> Any:
    """Call the module. If it raises, the error names the `suspects`, whose shapes only the model can check."""
    try:
        if not transforms():
            return module(**arguments, return_dict=True)
        with UnderTransforms():
            return module(**arguments, return_dict=True)
    except (ValueError, IndexError, RuntimeError) as error:
        if transforms() and ("vmap" in str(error) or "functorch" in str(error)):
            raise DecodeError(f"This model cannot run under `vmap` or `torch.func.grad`: {error}") from error
        given = [(name, value) for name, value in suspects.items() if isinstance(value, Tensor)]
        if not given or isinstance(error, DecodeError) or is_out_of_memory(error):
            raise
        shapes = ", ".join(f"`{name}` of shape {list(value.shape)}" for name, value in given)
        raise DecodeError(f"The model cannot take {shapes}: {error}") from error


def _asked(inputs: ModelInputs) -> list[str]:
    return [kind for kind in ("hidden_states", "attentions") if inputs.get(f"output_{kind}")]


def _layers(outputs: ModelOutput, name: str) -> tuple[Float[Tensor, "..."], ...]:
    layers = tuple(layer for layer in outputs.get(name) or () if layer is not None)
    if not layers:
        raise DecodeError(f"Cannot record {name}: the model returned none. Leave them out of `record`.")
    return layers


def _as_output(outputs: PyTree) -> ModelOutput:
    if isinstance(outputs, ModelOutput):
        return outputs
    if isinstance(outputs, dict):
        return BaseModelOutput(last_hidden_state=outputs["last_hidden_state"])
    return BaseModelOutput(last_hidden_state=outputs if isinstance(outputs, Tensor) else outputs[0])
