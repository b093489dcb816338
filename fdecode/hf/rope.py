"""Dynamic and long RoPEs, which choose their frequencies anew in every call and keep them on the module."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from transformers import PreTrainedConfig

from fdecode.core.base.locks import fork_safe_lock
from fdecode.core.base.torch_internals import registries
from fdecode.core.model.layers import is_rescaling
from fdecode.core.model.model import Rescaling

_lock = fork_safe_lock()


def rescaling_of(config: PreTrainedConfig, virtual_tokens: int) -> Rescaling | None:
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if each.get("rope_type") == "longrope":
            after = each.get("original_max_position_embeddings", config.max_position_embeddings)
            return Rescaling(after - virtual_tokens, by_length=False)
        if "dynamic" in str(each.get("rope_type")):
            return Rescaling(config.max_position_embeddings - virtual_tokens, by_length=True)
    return None


def rescaling_layers(module: nn.Module) -> tuple[nn.Module, ...]:
    return tuple(filter(is_rescaling, module.modules()))


@contextmanager
def own_frequencies(layers: tuple[nn.Module, ...]) -> Iterator[None]:
    """A call in this context gets the frequencies of its own length, not another thread's or an earlier call's."""
    with _lock:
        for layer in layers:
            for name, length in list(vars(layer).items()):
                if name.endswith("max_seq_len_cached") and length > (original := vars(layer)["original_max_seq_len"]):
                    prefix = name.removesuffix("max_seq_len_cached")
                    setattr(layer, f"{prefix}inv_freq", getattr(layer, f"{prefix}original_inv_freq"))
                    setattr(layer, name, original)
        yield


def unscaled(layer: nn.Module) -> None:
    """Have a copy of such a layer keep the frequencies of a short row, and no longer look at the positions."""
    own, buffers = vars(layer), registries(layer)[1]
    own["rope_type"] = dict.fromkeys(kind, "default") if isinstance(kind := own["rope_type"], dict) else "default"
    for name, original in (own | buffers).items():
        if name.endswith("original_inv_freq"):
            buffers[name.replace("original_", "")] = original
