"""Checkpoints on disk, for a peer to convert: published ones, and random weights in the shapes of published ones."""

import shutil
from pathlib import Path

import torch
import transformers as hf
from huggingface_hub import snapshot_download
from transformers.initialization import no_init_weights

from bench.gpu.shapes import SHAPES
from bench.models import NAMES

DEPTHS = {"Qwen3.5 0.8B": 24, "Qwen3 30B-A3B": 4}  # the latter has 48, which would not fit in memory beside a peer's


def folder_of(name: str) -> Path:
    """It is kept in `build/`, as llama.cpp's files of it are. Delete those after a change to its shape."""
    if name in NAMES:
        return Path(snapshot_download(NAMES[name], allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    if not (folder := Path("build", "checkpoints", name.replace(" ", "-")).absolute()).exists():
        module = with_random_weights(SHAPES[name] | {"num_hidden_layers": DEPTHS[name]}, torch.bfloat16)
        module.save_pretrained(unfinished := folder.with_name("unfinished"), max_shard_size="1GB")
        hf.AutoTokenizer.from_pretrained(NAMES["SmolLM2-135M"]).save_pretrained(unfinished)  # any would do
        shutil.move(unfinished, folder)
    return folder


def with_random_weights(settings: dict[str, object], dtype: torch.dtype) -> hf.PreTrainedModel:
    """They fit in 16 bits. Its embeddings are large, so that each token, and not their mean, chooses its experts."""
    with no_init_weights():
        module = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(**settings), dtype=dtype).eval()
    module.tie_weights()
    generator, has_experts = torch.Generator().manual_seed(0), "num_experts" in settings
    noise = torch.randn(2**24 + 1, generator=generator).bfloat16()  # drawing billions would take minutes
    for name, weight in module.requires_grad_(False).named_parameters():
        scale = 4 if has_experts and "embed" in name else 2**-6
        for piece in weight.view(-1).split(2**23) if weight.ndim > 1 else ():
            piece.copy_(noise[int(torch.randint(2**23, (), generator=generator)) :][: len(piece)] * scale)
    return module
