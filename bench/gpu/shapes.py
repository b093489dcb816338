"""Models with random weights, in the shapes of published ones, so that nothing is downloaded."""

from typing import Any

import torch
import transformers as hf
from jaxtyping import Int
from torch import Tensor

_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_SIZES += ("num_key_value_heads", "head_dim")
SHAPES: dict[str, dict[str, Any]] = {
    "Llama 3.2 1B": {
        "model_type": "llama",
        **dict(zip(_SIZES, (128256, 2048, 8192, 16, 32, 8, 64), strict=True)),
        **{"tie_word_embeddings": True, "max_position_embeddings": 8192},
    },
    "Gemma 3 270M": {
        "model_type": "gemma3_text",
        **dict(zip(_SIZES, (262144, 640, 2048, 18, 4, 1, 256), strict=True)),
        "sliding_window": 512,
    },
    "GPT-2": {"model_type": "gpt2"},  # these two are transformers' defaults
    "t5-small": {"model_type": "t5", "decoder_start_token_id": 0},
}


def build(name: str, device: torch.device, dtype: torch.dtype, *, shallow: bool, narrow: bool) -> Any:
    """A `shallow` one has two layers. A `narrow` one keeps only the size of its heads, so a CPU runs it quickly."""
    settings = SHAPES[name] | _TOKENS
    if shallow:
        settings |= {"num_hidden_layers": 2, "num_decoder_layers": 2}
        settings |= {"layer_types": ["sliding_attention", "full_attention"]} if "sliding_window" in settings else {}
    if narrow:
        settings |= {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 128}
        settings |= (
            {"num_attention_heads": 4, "num_key_value_heads": 1}
            if "head_dim" in settings
            else {"num_attention_heads": 2}
        )
    config = hf.AutoConfig.for_model(**settings)
    kind = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
    torch.manual_seed(0)
    with torch.device("cpu" if narrow else device):
        return kind.from_config(config, dtype=dtype).eval().to(device)


def prompts(batch: int, length: int, device: torch.device) -> Int[Tensor, "batch length"]:
    return torch.randint(3, 40, (batch, length), generator=torch.Generator().manual_seed(0)).to(device)
