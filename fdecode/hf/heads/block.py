"""DFlash, which drafts a whole block in one call. Its layers attend to the target's hidden states, and to the block."""

import torch

from fdecode.core.public import DecodeError, last_tokens
from fdecode.hf.heads.cache import Entries, HeadCache, additive
from fdecode.hf.heads.head import Bound, Head, longest
from fdecode.hf.structure import cache_keyword_of
from fdecode.steps.assisted.models import Guesses
from fdecode.steps.assisted.protocol import DraftRequest

_USUAL_LENGTH = 4  # of a draft, among whose tokens the call's cost is shared


class BlockHead(Head):
    def layers_among(self, count: int) -> list[int]:
        return [layer + 1 for layer in self.module.config.target_layer_ids]

    def sizes(self) -> tuple[int, None]:
        return self.module.config.hidden_size, None

    def numbers_per_token(self, vocab_size: int) -> float:
        return (self.size + vocab_size * self.sizes()[0]) / _USUAL_LENGTH

    def guess(self, bound: Bound, request: DraftRequest, guesses: Guesses, memo: Entries | None) -> Entries:
        assert request.positions is not None
        state, config, device = request.state, bound.module.config, bound.like_head.device
        if config.mask_token_id >= state.limits.prompt_vocab_size:
            raise DecodeError(
                f"This head masks with the id {config.mask_token_id}, which the target lacks. Use its own head."
            )
        ids = torch.constant_pad_nd(last_tokens(state, 1), (0, config.block_size - 1), config.mask_token_id)
        block = state.length.to(device)[:, None] - 1 + torch.arange(config.block_size, device=device)
        index = torch.cat([request.positions.to(device), block], dim=1)
        cache = HeadCache(memo or {}, longest(state) + config.block_size).at(index)
        seen = (cache.distances(block[:, -1:]) >= 0).expand(-1, -1, config.block_size, -1)
        is_near = cache.distances(block).abs() <= (config.sliding_window or cache.width)
        masks = {"full_attention": seen, "sliding_attention": seen & is_near}
        outputs = bound.module(
            noise_embeds=bound.embed(ids),
            context_hidden_states=torch.cat(request.hidden_states, dim=2).to(bound.like_head),
            position_ids=index,
            attention_mask={kind: additive(each, bound.like_head.dtype) for kind, each in masks.items()},
            **{str(cache_keyword_of(type(bound.module))): cache},
        )
        for logits in bound.logits(outputs.last_hidden_state[:, 1 : 1 + request.count]).unbind(1):
            guesses.add(logits)
        return cache.entries
