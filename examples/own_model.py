"""A nanoGPT-style model with its own cache. transformers only supplies the weights and the tokenizer."""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import fdecode as fd

MODEL = "distilbert/distilgpt2"
KeysValues = tuple[Float[Tensor, "batch heads length dim"], Float[Tensor, "batch heads length dim"]]


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.ln_1, self.ln_2 = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn = nn.ModuleDict({"c_attn": nn.Linear(width, 3 * width), "c_proj": nn.Linear(width, width)})
        self.mlp = nn.ModuleDict({"c_fc": nn.Linear(width, 4 * width), "c_proj": nn.Linear(4 * width, width)})

    def forward(
        self, x: Float[Tensor, "batch new width"], visible: Bool[Tensor, "batch 1 new length"], past: KeysValues | None
    ) -> tuple[Float[Tensor, "batch new width"], KeysValues]:
        queries, keys, values = self.attn.c_attn(self.ln_1(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if past is not None:  # make new tensors: the old ones belong to an earlier state
            keys, values = torch.cat([past[0], keys], dim=2), torch.cat([past[1], values], dim=2)
        mixed = functional.scaled_dot_product_attention(queries, keys, values, visible)
        x = x + self.attn.c_proj(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp.c_proj(functional.gelu(self.mlp.c_fc(self.ln_2(x)), approximate="tanh")), (keys, values)


class GPT(nn.Module):
    def __init__(self, vocab_size: int, positions: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.wte, self.wpe = nn.Embedding(vocab_size, width), nn.Embedding(positions, width)
        self.h, self.ln_f = nn.ModuleList(Block(width, heads) for _ in range(layers)), nn.LayerNorm(width)

    def forward(
        self,
        input_ids: Int[Tensor, "batch new"],
        position_ids: Int[Tensor, "batch new"],
        attention_mask: Bool[Tensor, "batch length"],
        cache: list[KeysValues] | None,
    ) -> tuple[Float[Tensor, "batch new vocab"], list[KeysValues]]:
        """The ids and positions are those of the new tokens. The mask covers the cached ones too."""
        columns = torch.arange(attention_mask.shape[1], device=input_ids.device)
        visible = (columns <= columns[-input_ids.shape[1] :, None]) & attention_mask[:, None, None]
        x, new_cache = self.wte(input_ids) + self.wpe(position_ids), []
        for block, past in zip(self.h, cache or [None] * len(self.h), strict=True):
            x, present = block(x, visible, past)
            new_cache.append(present)
        return self.ln_f(x) @ self.wte.weight.T, new_cache


def from_gpt2(pretrained: PreTrainedModel) -> fd.Model:
    config, weights = pretrained.config, pretrained.transformer.state_dict()
    gpt = GPT(config.vocab_size, config.n_positions, config.n_embd, config.n_head, config.n_layer)
    gpt.load_state_dict({name: w.T if ".c_" in name and w.ndim == 2 else w for name, w in weights.items()})
    return fd.Model(
        gpt.eval(),
        vocab_size=config.vocab_size,
        special_tokens=fd.SpecialTokens(eos=config.eos_token_id),
        max_positions=config.n_positions,
        cache_length_axis=2,  # so that a rewind crops the cache
    )


if __name__ == "__main__":
    model, tokenizer = from_gpt2(AutoModelForCausalLM.from_pretrained(MODEL)), AutoTokenizer.from_pretrained(MODEL)
    ids = fd.generate(model, tokenizer.encode("The meaning of life is"), num_beams=3, max_new_tokens=16)
    print(tokenizer.decode(ids[0]))
