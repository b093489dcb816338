"""EAGLE-3 (Li et al., 2025), which transformers lacks. Its parts are those of a Llama layer."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import torch
from jaxtyping import Float, Int
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import LlamaConfig
from transformers.modeling_utils import load_state_dict
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRMSNorm, LlamaRotaryEmbedding
from transformers.utils import SAFE_WEIGHTS_NAME, WEIGHTS_NAME

from fdecode.core.public import DecodeError
from fdecode.hf.checkpoints import some_of
from fdecode.hf.heads.cache import HeadCache
from fdecode.hf.heads.chained import ChainedHead, Step
from fdecode.hf.heads.head import Bound
from fdecode.hf.packed import with_settings
from fdecode.hf.structure import cache_keyword_of
from fdecode.hf.weight_files import file_of

_LAYERS = "eagle_aux_hidden_state_layer_ids"


class Eagle3(nn.Module):
    """An EAGLE-3 head, to train and to give to `fd.draft_head`. It has the parameters of the published checkpoints.

    `fc` makes its first hidden state from the target's, side by side. `logits` scores the ids of its own vocabulary,
    and entry `i` of that is the target's id `i + d2t[i]`.

    >>> from transformers import LlamaConfig
    >>> head = fd.hf.Eagle3(LlamaConfig(hidden_size=32, intermediate_size=32, vocab_size=90, draft_vocab_size=9))
    >>> head.logits(head(head.fc(torch.ones(1, 5, 3 * 32)), embeds=torch.ones(1, 5, 32))).shape
    torch.Size([1, 5, 9])

    Args:
        config: The sizes of its one layer, and the target's `vocab_size`. It may also have `draft_vocab_size`,
            `target_hidden_size`, `norm_before_residual`, and as `eagle_aux_hidden_state_layer_ids` the indices of the
            hidden states that it reads. For a target of n layers those are by default 2, n // 2 and n - 3.
    """

    d2t: Int[Tensor, "_draft_vocab"]

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.config, width = config, config.hidden_size
        self.target_layers: list[int] | None = getattr(config, _LAYERS, None)
        self.target_width: int = getattr(config, "target_hidden_size", None) or width
        self.fc = nn.Linear(len(self.target_layers or range(3)) * self.target_width, width, bias=False)
        with_sdpa = cast(LlamaConfig, with_settings(config, {"_attn_implementation_internal": "sdpa"}))
        self.midlayer: Any = LlamaDecoderLayer(with_sdpa, 0)
        for name in ("q_proj", "k_proj", "v_proj"):  # they read an embedding beside the hidden state
            outputs = getattr(self.midlayer.self_attn, name).out_features
            setattr(self.midlayer.self_attn, name, nn.Linear(2 * width, outputs, bias=config.attention_bias))
        self.midlayer.hidden_norm, self.norm = (LlamaRMSNorm(width, config.rms_norm_eps) for _ in range(2))
        self.lm_head = nn.Linear(width, getattr(config, "draft_vocab_size", None) or config.vocab_size, bias=False)
        self.rotary = LlamaRotaryEmbedding(config)
        self.embed_tokens: nn.Embedding | None = None  # some checkpoints bring their own
        self.register_buffer("d2t", torch.zeros(self.lm_head.out_features, dtype=torch.long))

    def forward(
        self,
        hidden: Float[Tensor, "batch n width"],
        embeds: Float[Tensor, "batch n width"],
        positions: Int[Tensor, "_batch n"] | None = None,
        mask: Float[Tensor, "batch 1 n _"] | None = None,
        cache: HeadCache | None = None,
    ) -> Float[Tensor, "batch n width"]:
        """From each hidden state and the embedding of the token that follows it, the hidden state for that token."""
        layer, normed = self.midlayer, self.midlayer.hidden_norm(hidden)
        positions = torch.arange(hidden.shape[1], device=hidden.device)[None] if positions is None else positions
        both, keyword = torch.cat([layer.input_layernorm(embeds), normed], 2), cache_keyword_of(type(layer.self_attn))
        attended = layer.self_attn(both, self.rotary(hidden, positions), mask, **{str(keyword): cache})[0]
        hidden = attended + (normed if getattr(self.config, "norm_before_residual", False) else hidden)
        return hidden + layer.mlp(layer.post_attention_layernorm(hidden))

    def logits(self, hidden: Float[Tensor, "*rows width"]) -> Float[Tensor, "*rows _draft_vocab"]:
        return self.lm_head(self.norm(hidden))

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write a checkpoint, for `fd.draft_head(folder)` and `--draft`."""
        named = {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1}
        with_settings(self.config, named | {"draft_vocab_size": len(self.d2t)}).save_pretrained(folder)
        save_file(self.state_dict(), Path(folder) / SAFE_WEIGHTS_NAME, {"format": "pt"})


def is_eagle(config: Mapping[str, Any]) -> bool:
    return "draft_vocab_size" in config or "eagle3" in str(config.get("architectures")).lower()


def load_eagle(name: str, stored: Mapping[str, Any]) -> Eagle3:
    """In the authors' layout, or in that of the `speculators` library, which nests the layer's config."""
    if (file := file_of(name, SAFE_WEIGHTS_NAME) or file_of(name, WEIGHTS_NAME)) is None:
        raise DecodeError(f"It has neither {SAFE_WEIGHTS_NAME} nor {WEIGHTS_NAME}.")
    own = ("draft_vocab_size", "target_hidden_size", "norm_before_residual", _LAYERS)
    settings = dict(stored.get("transformer_layer_config") or stored) | {
        key: stored[key] for key in own if key in stored
    }
    if outputs := (stored.get("eagle_config") or {}).get(_LAYERS):  # there they number the layers, not their inputs
        settings[_LAYERS] = [layer + 1 for layer in outputs]
    weights = {
        key.replace("layers.0.", "midlayer."): each for key, each in load_state_dict(file).items() if key != "t2d"
    }
    with torch.random.fork_rng([]):
        head = Eagle3(LlamaConfig.from_dict(settings | {"model_type": "llama"}))
    if (embeddings := weights.get("embed_tokens.weight")) is not None:
        head.embed_tokens = nn.Embedding.from_pretrained(embeddings)
    weights = weights if len(head.d2t) < head.config.vocab_size else {"d2t": head.d2t} | weights
    if strays := weights.keys() ^ head.state_dict().keys():
        raise DecodeError(f"It is no EAGLE-3 head of one Llama layer: only one of the two has {some_of(strays)}.")
    head.load_state_dict(weights, assign=True)
    return head


class EagleHead(ChainedHead):
    def windows(self) -> list[int | None]:
        return [None]

    def layers_among(self, count: int) -> list[int]:
        return self.module.target_layers or [2, count // 2, count - 3]

    def sizes(self) -> tuple[int, int]:
        return self.module.target_width, self.module.config.vocab_size

    def projected(self, bound: Bound, hidden: Float[Tensor, "batch n _"]) -> Float[Tensor, "batch n _"]:
        return bound.module.fc(hidden)

    def run(self, bound: Bound, layer: int, step: Step) -> Float[Tensor, "batch n _"]:
        own = bound.module.embed_tokens
        embeds = bound.embed(step.ids) if own is None else own(step.ids.clamp(0, own.num_embeddings - 1))
        return bound.module(step.hidden, embeds, step.positions, step.mask, step.cache)

    def logits(self, bound: Bound, hidden: Float[Tensor, "batch _"]) -> Float[Tensor, "batch _"]:
        own, offsets = bound.module.logits(hidden), bound.module.d2t
        ids = torch.arange(len(offsets), device=offsets.device) + offsets
        return own.new_full((len(own), bound.module.config.vocab_size), -torch.inf).index_copy_(1, ids, own)
