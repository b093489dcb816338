"""Make a `Model` of a transformers model."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from jaxtyping import Bool, Int
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from fdecode.core.base.torch_internals import PyTree, uncompiled
from fdecode.core.base.tracing import is_traced, with_grad
from fdecode.core.model.model import Batching, Capability, Encoder, ModelParts, amend, device_of
from fdecode.core.model.params import unwatched
from fdecode.core.model.weights import weights_of
from fdecode.core.public import DecodeError, Model, Signature, SpecialTokens
from fdecode.hf import structure
from fdecode.hf.adapters import PeftAdapters, adapters_of, virtual_tokens
from fdecode.hf.cache.bridge import LayerKind, layer_kinds
from fdecode.hf.calls import DecoderCall, EncoderCall
from fdecode.hf.capability import FixedCapability, LiveCapability
from fdecode.hf.rope import rescaling_layers, rescaling_of
from fdecode.hf.routing import expert_layers
from fdecode.hf.trials import EmbedsTrial, broken_law, needs_a_trial
from fdecode.hf.twin import Surveyor
from fdecode.hf.wrappers import generation_config_of, inner_model, without_data_parallel


def wrap_pretrained(
    module: nn.Module, inner: PreTrainedModel, tokenwise_hooks: bool = False, known: FixedCapability | None = None
) -> Model:
    """A `Model` that calls `module`, with the signature of `inner`: the transformers model that it is or wraps."""
    call = decoder_call(module, inner)
    module, adapters, signature, kinds = call.module, call.adapters, call.signature, call.kinds
    config, decoder = inner.config.get_text_config(decoder=True), structure.decoder_of(inner)
    limit, virtual = structure.positions_of(decoder, config).limit, virtual_tokens(module)
    embeddings = _embeddings(decoder) or inner.get_input_embeddings()
    capability = known or LiveCapability(call, inner, tokenwise_hooks, partial(_trial, module))
    # Trials belong here, and not in the first step.
    found = None if is_traced() else with_grad(False, partial(capability, False))
    takes_embeds = found is not None and found.batching is Batching.PACKED and found.packing.takes_embeds
    model = Model(
        call,
        vocab_size=_vocab_size(inner, config),
        special_tokens=_special_tokens(generation_config_of(module)),
        max_positions=limit and limit - virtual,
        device=device_of(inner),
        signature=signature,
    )
    parts = ModelParts(
        module=module,
        embed=embeddings,
        encoder=_encoder(inner, call.habits, adapters) if call.is_encoder_decoder else None,
        locate=_locator(inner),
        placeholders=structure.placeholders_of(inner),
        adapters=adapters,
        mixture=tuple((each.family, each.size) for each in expert_layers(call.surveyor.latest, call.decoder_path)),
        prompt_vocab_size=getattr(embeddings, "num_embeddings", None),
        rescaling=rescaling_of(config, virtual) or structure.hashing_of(inner),
        attentions_refusal=partial(_attentions_refusal, decoder, kinds),
        check_embeds=EmbedsTrial.of(call, has_passed=takes_embeds),
        capability=capability,
        tokenwise_hooks=tokenwise_hooks,
    )
    return amend(model, parts=parts, weights=weights_of(module))


def untried(module: nn.Module, inner: PreTrainedModel) -> Model:
    """A `Model` that is made without running the module. It is for describing that, and not for calling it."""
    return wrap_pretrained(
        module, inner, known=FixedCapability(Capability(Batching.WHOLE, "It has not been tried.", None))
    )


def decoder_call(module: nn.Module, inner: PreTrainedModel) -> DecoderCall:
    structure.check_predicts_next_token(inner)
    module, ddp = without_data_parallel(module)
    adapters = adapters_of(cast(nn.Module, uncompiled(module)))
    decoder, kinds, has_encoder = structure.decoder_of(inner), layer_kinds(inner), inner.config.is_encoder_decoder
    positions = structure.positions_of(decoder, inner.config.get_text_config(decoder=True))
    signature = structure.signature_of(inner, positions, known_cache=kinds is not None)
    if adapters is not None:
        signature = dataclasses.replace(signature, inputs=signature.inputs | {"adapter_names"})
    if (virtual := virtual_tokens(module)) and has_encoder:
        raise DecodeError("PEFT's prompt learning is served only for decoder-only models. Use PEFT's own `generate`.")
    if virtual or structure.cannot_be_cached(inner):
        signature = _without_cache(signature)
    path = next((path for path, layer in module.named_modules() if layer is decoder and layer is not inner), None)
    habits, surveyor, rescaling = structure.habits_of(inner), Surveyor(module), rescaling_layers(inner)
    live = getattr(decoder, "config", inner.config)  # the text config may be a copy, which would miss a change
    return DecoderCall(module, signature, kinds, has_encoder, habits, surveyor, live, path, adapters, ddp, rescaling)


def _trial(module: nn.Module) -> str | None:
    if not needs_a_trial(module) or (inner := inner_model(copy := unwatched(module))) is None:
        return None
    copy.register_forward_pre_hook(lambda *_: None)  # so that its calls are padded, as those in question will be
    return with_grad(False, lambda: broken_law(wrap_pretrained(copy, inner), type(inner).__name__))


def _special_tokens(config: object) -> SpecialTokens:
    """Those of the generation config, which is where transformers' `generate` reads them."""
    names = ("bos", "eos", "pad", "decoder_start")
    return SpecialTokens(**{name: getattr(config, f"{name}_token_id", None) for name in names})


def _vocab_size(module: PreTrainedModel, config: PreTrainedConfig) -> int:
    head = module.get_output_embeddings()
    # PEFT's copy of a tied output layer may have its sizes the wrong way round.
    return getattr(getattr(head, "original_module", head), "out_features", None) or config.vocab_size


def _embeddings(stack: Any) -> nn.Module | None:
    try:
        return stack.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        return None


def _without_cache(signature: Signature) -> Signature:
    """The signature for running whole rows, as PEFT's prompt learning needs: it prepends tokens to every input."""
    inputs = signature.inputs - {"position_ids", "token_type_ids", "logits_to_keep"}
    return dataclasses.replace(signature, inputs=inputs, cache_keyword=None, left_padding=False)


def _encoder(module: PreTrainedModel, habits: structure.Habits, adapters: PeftAdapters | None) -> Encoder:
    encoder = module.get_encoder()
    inputs = structure.inputs_of(encoder) - {"output_attentions", "output_hidden_states"}
    main_input = module.main_input_name if module.main_input_name in inputs else encoder.main_input_name
    text = main_input == "input_ids"
    return Encoder(
        fn=EncoderCall(encoder, habits, adapters),
        inputs=inputs if adapters is None else inputs | {"adapter_names"},
        main_input=main_input,
        vocab_size=getattr(_embeddings(encoder), "num_embeddings", None) if text else None,
        max_positions=structure.positions_of(encoder, module.config).limit if text else None,
    )


def _locator(module: PreTrainedModel) -> Callable[..., Int[Tensor, "batch width axes"]] | None:
    """A function from a prompt with media to its position ids, if the model has a multimodal RoPE."""
    rope_index = getattr(module.base_model, "get_rope_index", None)
    if rope_index is None:
        return None
    names = structure.parameter_names(rope_index)

    def locate(
        ids: Int[Tensor, "batch width"], mask: Bool[Tensor, "batch width"], **inputs: PyTree
    ) -> Int[Tensor, "batch width axes"]:
        taken = {name: value for name, value in inputs.items() if name in names}
        return rope_index(ids, attention_mask=mask.long(), **taken)[0].movedim(0, 2)

    return locate


def _attentions_refusal(decoder: nn.Module, kinds: tuple[LayerKind, ...] | None) -> str | None:
    if kinds is not None and not any(kind.attends for kind in kinds):
        return "this model has no attention layers."
    implementation = getattr(getattr(decoder, "config", None), "_attn_implementation", "eager")
    if implementation != "eager":
        return f'{implementation} attention does not compute them. Load the model with `attn_implementation="eager"`.'
    return None
