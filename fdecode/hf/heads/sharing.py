"""Assistants that attend to the target's own KV cache, as Gemma 4's do. They keep nothing between rounds."""

import torch

from fdecode.core.base.transfers import fetch_all, send
from fdecode.core.cache.keyvalues import KeyValues
from fdecode.core.public import DecodeError, last_tokens
from fdecode.hf.heads.head import Bound, Head
from fdecode.steps.assisted.models import Guesses
from fdecode.steps.assisted.protocol import DraftRequest


class SharingHead(Head):
    def layers_among(self, count: int) -> list[int]:
        return [-1]

    def sizes(self) -> tuple[int, int]:
        return self.module.config.backbone_hidden_size, self.module.config.get_text_config().vocab_size

    def guess(self, bound: Bound, request: DraftRequest, guesses: Guesses, memo: None) -> None:
        state, device, config = request.state, bound.like_head.device, bound.module.config.get_text_config()
        if state.cache is None:  # as just after the engine has dropped it
            return
        kv, layers = state.cache.selected_kv(), _shared_layers(bound)
        if not isinstance(kv, KeyValues) or not layers:
            raise DecodeError(
                "This assistant reads the keys and values that its target's layers share. This one has none."
            )
        mask, cached, length = fetch_all([state.cache.mask, state.cache.cached_length, state.length])
        kept = cached.minimum(length - 1)
        back, width = (mask.sum(1) - kept).tolist(), max(1, int(kept.max()))
        widths = {"full_attention": width, "sliding_attention": min(width, config.sliding_window + 1)}
        shared = {
            kind: tuple(each.to(bound.like_head) for each in kv.crop(back, mask.shape[1], widths[kind]).layer(index))
            for kind, index in layers.items()
        }
        inputs = {
            "attention_mask": send(torch.arange(width, device="cpu") >= width - kept.clamp(min=1)[:, None], device),
            "position_ids": state.length.to(device)[:, None] - 1,
        }
        hidden, token = request.hidden_states[0][:, -1:].to(bound.like_head), last_tokens(state, 1)
        for _ in range(request.count):
            embeds = torch.cat([bound.embed(token), hidden], dim=2)
            outputs = bound.module(inputs_embeds=embeds, shared_kv_states=shared, use_cache=False, **inputs)
            hidden, token = outputs.last_hidden_state, guesses.add(outputs.logits[:, 0])


def _shared_layers(bound: Bound) -> dict[str, int]:
    """For each kind of attention, the layer whose cache others read."""
    attentions = (getattr(layer, "self_attn", None) for layer in getattr(bound.target.get_decoder(), "layers", ()))
    return {
        each.layer_type: each.layer_idx for each in attentions if each and getattr(each, "store_full_length_kv", False)
    }
