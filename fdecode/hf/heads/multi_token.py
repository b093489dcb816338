"""The layers that some checkpoints have for predicting further tokens (MTP), as transformers builds them."""

import copy
from typing import Any

import torch
import transformers
from jaxtyping import Float
from torch import Tensor, nn
from transformers import PreTrainedConfig, modeling_layers

from fdecode.core.base.torch_internals import registries
from fdecode.core.public import DecodeError
from fdecode.hf.heads.chained import ChainedHead, Step
from fdecode.hf.heads.head import Bound
from fdecode.hf.twin import shallow

_PLAIN = ("full_attention", "sliding_attention")


def has_multi_token_layers(config: PreTrainedConfig) -> bool:
    return bool(getattr(config.get_text_config(), "num_mtp_layers", None))


def load_multi_token_layers(config: PreTrainedConfig) -> nn.Module:
    """From the checkpoint that the config came from. They are built beside an empty model, since a snapshot has other
    classes of layers."""
    if not has_multi_token_layers(config):
        raise DecodeError(
            "It is no head, and its config has no `num_mtp_layers`, so it has none that transformers knows of. To "
            "draft with a whole model, use `fd.draft_model`."
        )
    if not config.name_or_path:
        raise DecodeError("Multi-token layers are read from the model's checkpoint, and it was not loaded from one.")
    _check_version()
    has_tower = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    loader: Any = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        empty = loader.from_config(copy.deepcopy(config), trust_remote_code=False, attn_implementation="eager")
    layers: Any = modeling_layers.MtpModel.from_pretrained(empty, device_map={"": "cpu"})
    layers.embed_tokens = layers.shared_head = None  # those are the target's
    layers.rotary_emb = layers.rotary_emb and type(layers.rotary_emb)(layers.rotary_emb.config)
    return layers


def _check_version() -> None:
    if not hasattr(modeling_layers.MtpModel, "forward_layer"):
        raise DecodeError("This version of transformers cannot run multi-token layers one by one. Upgrade it.")


class MultiTokenHead(ChainedHead):
    def __init__(self, module: Any, *, follows: bool) -> None:
        super().__init__(module, follows=follows)
        _check_version()
        if others := set(self._kinds()).difference(_PLAIN):
            raise DecodeError(
                f"These multi-token layers have `{min(others)}`, which keeps more than keys and values, and a head's "
                "cache holds nothing else. Use `fd.draft_model` or a lookup."
            )
        if hasattr(module.layers[0], "hyper_connection_mixer"):
            raise DecodeError(
                "These multi-token layers read several residual streams. Use `fd.draft_model` or a lookup."
            )

    def _kinds(self) -> list[str]:
        return getattr(self.module.config, "layer_types", None) or [_PLAIN[0]] * len(self.module.layers)

    def windows(self) -> list[int | None]:
        return [self.module.config.sliding_window if kind == _PLAIN[1] else None for kind in self._kinds()]

    def layers_among(self, count: int) -> list[int]:
        return [-1]

    def sizes(self) -> tuple[int, int]:
        return self.module.config.hidden_size, self.module.config.vocab_size

    def numbers_per_token(self, vocab_size: int) -> float:
        return self.size / len(self.module.layers) + vocab_size * self.sizes()[0]

    def run(self, bound: Bound, layer: int, step: Step) -> Float[Tensor, "batch n _"]:
        twin = shallow(bound.module, {"create_masks_for_mtp_layer": lambda *_: {"attention_mask": step.mask}})
        return twin.forward_layer(layer, step.hidden, step.positions, step.cache, inputs_embeds=bound.embed(step.ids))

    def logits(self, bound: Bound, hidden: Float[Tensor, "batch _"]) -> Float[Tensor, "batch _"]:
        children = registries(bound.module)[2] | {"shared_head": bound.logits}
        return shallow(bound.module, {"_modules": children})._project_to_logits(hidden)
