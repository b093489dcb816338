"""Load a text model and its tokenizer by name."""

import importlib.util
import re
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from jaxtyping import Shaped
from torch import Tensor, nn
from transformers.utils import GENERATION_CONFIG_NAME
from transformers.utils.hub import cached_file
from transformers.utils.peft_utils import ADAPTER_CONFIG_NAME

from fdecode.core.public import DecodeError
from fdecode.text.tokenizer import FastTokenizer


def load(name: str, device: torch.device, dtype: str) -> tuple[nn.Module, FastTokenizer]:
    """The model or PEFT adapter at a hub name or in a folder, and its tokenizer."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        module, tokenizer = (_adapted if _has(name, ADAPTER_CONFIG_NAME) else _whole)(name, dtype)
        return module.to(device), tokenizer
    except Exception as error:  # the hub's client, JSON, safetensors and transformers each raise their own kinds
        lines = [line for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
        cause = " ".join(lines[: 2 if lines[0].endswith(":") else 1])
        raise DecodeError(f"Cannot load the model {name!r} from a folder or the hub: {cause}") from error


def trained_positions(module: Any) -> int | None:
    return getattr(module.config.get_text_config(decoder=True), "max_position_embeddings", None)


def _whole(name: str, dtype: str) -> tuple[Any, Any]:
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    loader = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    return loader.from_pretrained(name, dtype=dtype, trust_remote_code=False), _tokenizer(name)


def _adapted(name: str, dtype: str) -> tuple[Any, Any]:
    """The adapter on its base model. A tokenizer or generation config that was saved with it replaces the base's."""
    if importlib.util.find_spec("peft") is None:
        raise DecodeError("It is a PEFT adapter, which needs `pip install peft`.")
    import peft

    base_name = peft.PeftConfig.from_pretrained(name).base_model_name_or_path
    if not base_name:
        raise DecodeError(f"Its {ADAPTER_CONFIG_NAME} has no `base_model_name_or_path`.")
    try:
        base, tokenizer = _whole(base_name, dtype)
    except OSError as error:
        raise DecodeError(f"It is an adapter for {base_name!r}: {error}") from error
    if _has(name, "tokenizer_config.json"):
        tokenizer = _tokenizer(name)
    if (size := _saved_vocab_size(base, peft.load_peft_weights(name, device="cpu"))) is not None:
        base.resize_token_embeddings(size, mean_resizing=False)
    if _has(name, GENERATION_CONFIG_NAME):
        base.generation_config = transformers.GenerationConfig.from_pretrained(name)
    return peft.PeftModel.from_pretrained(base, name, torch_device="cpu"), tokenizer


def _saved_vocab_size(base: Any, weights: Mapping[str, Shaped[Tensor, "..."]]) -> int | None:
    """An adapter that was trained with more tokens holds its whole embedding."""
    path = next(path for path, layer in base.named_modules() if layer is base.get_input_embeddings())
    pattern = re.compile(rf"\.{re.escape(path)}(\.token_adapter)?(\.base_layer)?\.weight$")
    return next((len(tensor) for key, tensor in weights.items() if pattern.search(key)), None)


def _tokenizer(name: str) -> Any:
    return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def _has(name: str, file: str) -> bool:
    quietly = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    return cached_file(name, file, **quietly) is not None
