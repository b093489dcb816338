"""Tell what kind of head a module or a checkpoint is, by what it has."""

from typing import Any

import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, modeling_layers

from fdecode.core.base.errors import summary
from fdecode.core.public import DecodeError
from fdecode.hf.checkpoints import LENIENT, check_complete
from fdecode.hf.heads.block import BlockHead
from fdecode.hf.heads.eagle import Eagle3, EagleHead, is_eagle, load_eagle
from fdecode.hf.heads.head import Head
from fdecode.hf.heads.multi_token import MultiTokenHead, has_multi_token_layers, load_multi_token_layers
from fdecode.hf.heads.sharing import SharingHead
from fdecode.hf.wrappers import inner_model

# By a setting that only their configs have.
_ASSISTANTS: dict[str, tuple[type[Head], Any]] = {
    "target_layer_ids": (BlockHead, transformers.AutoModel),
    "backbone_hidden_size": (SharingHead, transformers.AutoModelForCausalLM),
}


def kind_of(module: object) -> type[Head] | None:
    """None if it is no head."""
    if isinstance(module, Eagle3 | modeling_layers.MtpModel):
        return EagleHead if isinstance(module, Eagle3) else MultiTokenHead
    config = module.config if isinstance(module, PreTrainedModel) else None
    return next((kind for setting, (kind, _) in _ASSISTANTS.items() if hasattr(config, setting)), None)


def is_head_checkpoint(name: str, target: str) -> bool:
    """The target's own is, if it has multi-token layers. One whose config cannot be read is not."""
    try:
        stored = PreTrainedConfig.get_config_dict(name)[0]
        is_own = name == target and has_multi_token_layers(_config_of(name))
    except (OSError, ValueError):
        return False
    return is_own or is_eagle(stored) or not _ASSISTANTS.keys().isdisjoint(stored)


def _config_of(name: str) -> PreTrainedConfig:
    return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def head_of(source: str | nn.Module | None) -> Head:
    if (kind := kind_of(source)) is not None:
        return kind(source, follows=False)
    inner = inner_model(source)
    if inner is None and not isinstance(source, str):
        raise DecodeError(
            "`source` is neither a head nor a model of transformers, which may have one in its checkpoint."
        )
    try:
        module = _loaded(str(source)) if inner is None else load_multi_token_layers(inner.config)
    except Exception as error:  # the hub's client, JSON, safetensors and transformers each raise their own kinds
        name = repr(source) if inner is None else f"this {type(inner).__name__}"
        cause = str(error) if isinstance(error, DecodeError) else summary(error)
        raise DecodeError(f"Cannot load a head from {name}: {cause}") from error
    kind = kind_of(module)
    assert kind is not None
    return kind(module, follows=True)


def _loaded(name: str) -> nn.Module:
    stored = PreTrainedConfig.get_config_dict(name)[0]
    if is_eagle(stored):
        return load_eagle(name, stored)
    for setting, (_, loader) in _ASSISTANTS.items():
        if setting in stored:
            module, report = loader.from_pretrained(name, trust_remote_code=False, **LENIENT)
            check_complete(module, report)
            return module
    return load_multi_token_layers(_config_of(name))
