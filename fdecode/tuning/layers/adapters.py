"""Merge PEFT's LoRA layers into the layers that they adapt."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from fdecode.core.base.torch_internals import tree_leaves


def deep_copy(module: nn.Module, replacements: dict[int, Any] | None = None) -> Any:
    """`copy.deepcopy`, which by itself refuses a tensor that is derived from a parameter, as a tied adapter holds."""
    held = tree_leaves([vars(layer) for layer in module.modules()])
    derived = {id(each): each.detach().clone() for each in held if type(each) is Tensor and not each.is_leaf}
    return copy.deepcopy(module, derived | (replacements or {}))


def merged_lora(layer: Any) -> nn.Module | None:
    """A plain layer that computes what a LoRA layer now does, or None if none would up to float rounding."""
    if not hasattr(layer, "lora_A") or not hasattr(layer, "base_layer"):
        return None
    base, weight = layer.base_layer, getattr(layer.base_layer, "weight", None)
    if type(weight) is not nn.Parameter or list(base.children()) or hasattr(layer, "parameter_name"):
        return None
    if layer.merged != layer.disable_adapters:  # either way, it runs the base layer alone
        return base
    # In 16 bits, most of a small update would be rounded away. Activated LoRA applies only after certain tokens.
    variants = [type(layer.lora_variant.get(name)).__name__ for name in layer.active_adapters]
    if weight.dtype not in (torch.float32, torch.float64) or any("ALora" in variant for variant in variants):
        return None
    merged = deep_copy(layer)
    try:
        merged.unmerge() if layer.merged else merged.merge()
    except (NotImplementedError, RuntimeError, ValueError):  # PEFT refuses the variants that it cannot merge
        return None
    return merged.base_layer


def only_calls_its_base(layer: Any) -> bool:
    """Whether it is a plain LoRA layer, which needs nothing of the layer that it adapts but its results."""
    is_lora = hasattr(layer, "lora_A") and hasattr(layer, "base_layer")
    return is_lora and not layer.merged and not getattr(layer, "lora_variant", None)
