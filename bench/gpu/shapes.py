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
    "Llama 3.1 8B": {
        "model_type": "llama",
        **dict(zip(_SIZES, (128256, 4096, 14336, 32, 32, 8, 128), strict=True)),
        "max_position_embeddings": 8192,
    },
    "Qwen3 30B-A3B": {
        "model_type": "qwen3_moe",
        **dict(zip(_SIZES, (151936, 2048, 6144, 48, 32, 4, 128), strict=True)),
        **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    },
    "Qwen3.5 0.8B": {
        "model_type": "qwen3_5_text",
        **dict(zip(_SIZES, (248320, 1024, 3584, 24, 8, 2, 256), strict=True)),
        **{"linear_num_key_heads": 16, "linear_num_value_heads": 16, "tie_word_embeddings": True},
    },
    "Gemma 3 270M": {
        "model_type": "gemma3_text",
        **dict(zip(_SIZES, (262144, 640, 2048, 18, 4, 1, 256), strict=True)),
        "sliding_window": 512,
    },
    "GPT-2": {"model_type": "gpt2"},  # these two are transformers' defaults
    "t5-small": {"model_type": "t5", "decoder_start_token_id": 0},
}


def build(name: str, device: torch.device, dtype: torch.dtype, *, is_tiny: bool, is_shallow: bool = False) -> Any:
    """A shallow one has two layers. A tiny one has one, and keeps only the size of its heads, for the stand-in."""
    settings = SHAPES[name] | _TOKENS
    if depth := 1 if is_tiny else 2 if is_shallow else None:
        settings |= {"num_hidden_layers": depth, "num_decoder_layers": depth}
        kinds = ["sliding_attention", "full_attention"][:depth]
        settings |= {"layer_types": kinds} if "sliding_window" in settings else {}
    if depth and "linear_num_key_heads" in settings:
        settings |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    if is_tiny:
        settings |= dict.fromkeys(settings.keys() & {"linear_num_key_heads", "linear_num_value_heads"}, 1)
        settings |= {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
        settings |= {"num_key_value_heads": 1} if "head_dim" in settings else {}
        settings |= (
            {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
            if "num_experts" in settings
            else {}
        )
    config = hf.AutoConfig.for_model(**settings)
    kind = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
    torch.manual_seed(0)
    with torch.device("cpu" if is_tiny else device):
        return kind.from_config(config, dtype=dtype).eval().to(device)


def prompts(batch: int, length: int, device: torch.device, seed: int = 0) -> Int[Tensor, "batch length"]:
    return torch.randint(3, 500, (batch, length), generator=torch.Generator().manual_seed(seed)).to(device)
