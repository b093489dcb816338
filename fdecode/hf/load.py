"""Load a text model and its tokenizer by name."""

from typing import Any

import torch
import transformers
from torch import nn

from fdecode.core.public import DecodeError
from fdecode.text.tokenizer import FastTokenizer


def load(name: str) -> tuple[nn.Module, FastTokenizer]:
    """The model at a hub name or in a folder, on the GPU if there is one, and its tokenizer."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    on_gpu = torch.cuda.is_available()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        loader = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
        # Half precision is slow on most CPUs, and rounds differently from batch to batch.
        module: Any = loader.from_pretrained(name, dtype="auto" if on_gpu else torch.float32, trust_remote_code=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the hub's client, JSON, safetensors and transformers each raise their own kinds
        cause = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
        raise DecodeError(f"Cannot load the model {name!r} from a folder or the hub: {cause}") from error
    return module.to("cuda" if on_gpu else "cpu"), tokenizer
