"""Merge PEFT's LoRA layers into the layers that they adapt."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from fdecode.core.base.torch_internals import tree_leaves
from fdecode.core.model.adapted import adapts_a_parameter


def deep_copy(module: nn.Module, replacements: dict[int, Any] | None = None) -> Any:
    """`copy.deepcopy`, which by itself refuses a tensor that is derived from a parameter, as a tied adapter holds."""
    held = tree_leaves([vars(layer) for layer in module.modules()])
    derived = {id(each): each.detach().clone() for each in held if type(each) is Tensor and not each.is_leaf}
    return copy.deepcopy(module, derived | (replacements or {}))


def merged_lora(layer: Any) -> nn.Module | None:
    """A plain layer that computes what a LoRA layer now does, or None if none would up to float rounding."""
    if not _is_lora(layer):
        return None
    if adapts_a_parameter(layer):
        return _merged_into_parameters(layer)
    base, weight = layer.base_layer, getattr(layer.base_layer, "weight", None)
    if type(weight) is not nn.Parameter or list(base.children()):
        return None
    if layer.merged != layer.disable_adapters:  # either way, it runs the base layer alone
        return base
    # In 16 bits, most of a small update would be rounded away. Activated LoRA applies only after certain tokens.
    variants = [type(layer.lora_variant.get(name)).__name__ for name in layer.active_adapters]
    if weight.dtype not in (torch.float32, torch.float64) or any("ALora" in variant for variant in variants):
        return None
    return _merged([deep_copy(layer)])


def _merged_into_parameters(layer: Any) -> nn.Module | None:
    """Such LoRA, as on experts, has a wrapper for each parameter. It adds its update to the weight in any type."""
    wrappers = [deep_copy(layer)]
    while _is_lora(base := wrappers[-1].base_layer):
        wrappers.append(base)
    return _merged(wrappers) if all(map(adapts_a_parameter, wrappers)) else None


def _merged(wrappers: list[Any]) -> nn.Module | None:
    """The layer inside these copies, the outermost first."""
    try:
        for each in (each for each in wrappers if each.merged == each.disable_adapters):
            each.unmerge() if each.merged else each.merge()
    except (NotImplementedError, RuntimeError, ValueError):  # PEFT refuses the variants that it cannot merge
        return None
    return wrappers[-1].base_layer


def only_calls_its_base(layer: Any) -> bool:
    """Whether it is a plain LoRA layer, which needs nothing of the layer that it adapts but its results."""
    is_plain = _is_lora(layer) and not adapts_a_parameter(layer)
    return is_plain and not layer.merged and not getattr(layer, "lora_variant", None)


def _is_lora(layer: nn.Module) -> bool:
    return hasattr(layer, "lora_A") and hasattr(layer, "base_layer")
