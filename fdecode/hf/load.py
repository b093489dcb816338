"""Load a text model and its tokenizer by name."""

import importlib.util
import re
from collections.abc import Collection, Mapping
from typing import Any, cast

import torch
import transformers
from jaxtyping import Shaped
from torch import Tensor, nn
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME
from transformers.utils.peft_utils import ADAPTER_CONFIG_NAME

from fdecode.core.public import DecodeError
from fdecode.hf.checkpoints import LENIENT, check_complete, some_of
from fdecode.hf.weight_files import deferred_weights, file_of
from fdecode.text.tokenizer import FastTokenizer


def load(name: str, device: torch.device, dtype: str) -> tuple[nn.Module, FastTokenizer]:
    """The model or PEFT adapter at a hub name or in a folder, and its tokenizer.

    For a CPU, a model's matrices may still be in their files, from where a snapshot takes them one at a time.
    """
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        is_adapter, on_cpu = _has(name, ADAPTER_CONFIG_NAME), device.type == "cpu"
        module, tokenizer = _adapted(name, dtype) if is_adapter else _whole(name, dtype, defers=on_cpu)
        return module if on_cpu else module.to(device), tokenizer
    except Exception as error:  # the hub's client, JSON, safetensors and transformers each raise their own kinds
        lines = [line for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
        cause = " ".join(lines[: 2 if lines[0].endswith(":") else 1])
        if "`CONVERSION` entries" in str(error):  # of a report that is not shown
            cause = "Some tensors that are joined on loading, such as the experts', are missing or have another shape."
        raise DecodeError(f"Cannot load the model {name!r} from a folder or the hub: {cause}") from error


def trained_positions(module: Any) -> int | None:
    return getattr(module.config.get_text_config(decoder=True), "max_position_embeddings", None)


def stored_config(name: str) -> dict[str, object]:
    """The model's `config.json`, or that of an adapter's base. A loaded config gains keys as transformers grows."""
    name, revision = _base_of(name) if _has(name, ADAPTER_CONFIG_NAME) else (name, None)
    return transformers.PreTrainedConfig.get_config_dict(name, revision=revision)[0]


def _whole(
    name: str, dtype: str, revision: str | None = None, loader: Any = None, *, defers: bool = False
) -> tuple[Any, Any]:
    config = transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    usual = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    loader = loader or cast(Any, usual)
    is_special = any(getattr(config, each, None) for each in ("quantization_config", "transformers_weights"))
    if defers and not is_special and (weights := deferred_weights(name)) is not None:
        with torch.device("meta"):  # only to find the class, and its part of the config
            empty = loader.from_config(config, trust_remote_code=False)
        source = {"config": empty.config, "state_dict": weights, "generation_config": _generation_config(name)}
        module, report = type(empty).from_pretrained(None, dtype=dtype, **source, **LENIENT)
    else:
        module, report = loader.from_pretrained(
            name, revision=revision, dtype=dtype, trust_remote_code=False, **LENIENT
        )
    check_complete(module, report)
    return module, _tokenizer(name, revision)


def _generation_config(name: str) -> transformers.GenerationConfig:
    """Older models have their settings in `config.json`."""
    if _has(name, GENERATION_CONFIG_NAME):
        return transformers.GenerationConfig.from_pretrained(name)
    return transformers.GenerationConfig.from_pretrained(name, CONFIG_NAME, _from_model_config=True)


def _adapted(name: str, dtype: str) -> tuple[Any, Any]:
    """The adapter on its base model. A tokenizer or generation config that was saved with it replaces the base's."""
    base_name, revision = _base_of(name)
    import peft

    weights = peft.load_peft_weights(name, device="cpu")
    try:
        base, tokenizer = _whole(base_name, dtype, revision, _loader_for(weights, base_name, revision))
    except (OSError, DecodeError) as error:
        raise DecodeError(f"It is an adapter for {base_name!r}: {error}") from error
    if _has(name, "tokenizer_config.json"):
        tokenizer = _tokenizer(name)
    if (size := _saved_vocab_size(base, weights)) is not None:
        base.resize_token_embeddings(size, mean_resizing=False)
    if _has(name, GENERATION_CONFIG_NAME):
        base.generation_config = transformers.GenerationConfig.from_pretrained(name)
    adapted = peft.PeftModel.from_pretrained(base, name, torch_device="cpu", strict_adapter_check="ignore")
    report = adapted.load_adapter(name, "default", torch_device="cpu", strict_adapter_check="ignore")
    if strays := report.unexpected_keys or report.missing_keys:
        raise DecodeError(
            f"Its layers are not those of its base, a {type(base).__name__}, so it would not apply as trained: only "
            f"one of them has {some_of(strays)}. Save it from that class, with no wrapper, or merge it into its base."
        )
    return adapted, tokenizer


def _base_of(adapter: str) -> tuple[str, str | None]:
    """Its name and revision."""
    if importlib.util.find_spec("peft") is None:
        raise DecodeError("It is a PEFT adapter, which needs `pip install peft`.")
    import peft

    config = peft.PeftConfig.from_pretrained(adapter)
    if not config.base_model_name_or_path:
        raise DecodeError(f"Its {ADAPTER_CONFIG_NAME} has no `base_model_name_or_path`.")
    return config.base_model_name_or_path, config.revision


def _loader_for(weights: Collection[str], base_name: str, revision: str | None) -> Any:
    """An adapter that was trained with the image tower in place names its layers as that class does."""
    config = transformers.AutoConfig.from_pretrained(base_name, revision=revision, trust_remote_code=False)
    has_tower = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    is_nested = any(".language_model." in key for key in weights)
    return transformers.AutoModelForImageTextToText if has_tower and is_nested else None


def _saved_vocab_size(base: Any, weights: Mapping[str, Shaped[Tensor, "..."]]) -> int | None:
    """An adapter that was trained with more tokens holds its whole embedding."""
    path = next(path for path, layer in base.named_modules() if layer is base.get_input_embeddings())
    pattern = re.compile(rf"\.{re.escape(path)}(\.token_adapter)?(\.base_layer)?\.weight$")
    return next((len(tensor) for key, tensor in weights.items() if pattern.search(key)), None)


def _tokenizer(name: str, revision: str | None = None) -> Any:
    """Mistral's own class, which transformers prefers where it is installed, has no chat template."""
    source = {"revision": revision, "trust_remote_code": False}
    return transformers.AutoTokenizer.from_pretrained(name, mistral_format=False, **source)


def _has(name: str, file: str) -> bool:
    return file_of(name, file) is not None
