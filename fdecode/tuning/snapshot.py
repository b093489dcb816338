"""Copy a module for inference, putting faster layers in place of those that a rule knows."""

import copy
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeAlias

import torch
from torch import nn

from fdecode.core.base.torch_internals import own_forward_hooks
from fdecode.tuning.layers.adapters import merged_lora, only_calls_its_base
from fdecode.tuning.layers.linear import Layout, lay_out_linear
from fdecode.tuning.layers.merged import merge

TuningRule: TypeAlias = Callable[[nn.Module], nn.Module | None]
"""Gives a layer's faster equivalent, which shares no tensor with it, or None if it has none."""


def snapshot(
    module: nn.Module, layout: Layout, rules: Sequence[TuningRule] = (), siblings: Iterable[Sequence[nn.Module]] = ()
) -> nn.Module:
    """A deep copy in eval mode. Replaced layers are never copied first, so the weights are not held three times.

    Linear layers get `layout`. Each group of `siblings` is expected to read one input.
    """
    # deepcopy looks each object up here before it copies it.
    replacements: dict[int, nn.Module] = {}
    with torch.no_grad():
        for layers in siblings:
            if all(map(_is_plain, layers)) and (parts := merge([_without_lora(each) for each in layers], layout)):
                replacements |= dict(zip(map(id, layers), parts, strict=True))
        _find_replacements(module, [partial(lay_out_linear, layout), *rules], replacements)
    return copy.deepcopy(module, replacements).eval().requires_grad_(False)


def _find_replacements(layer: nn.Module, rules: Sequence[TuningRule], found: dict[int, nn.Module]) -> None:
    if id(layer) in found:
        return
    if _is_plain(layer):
        plain = _without_lora(layer)
        replacement = next((each for rule in rules if _is_plain(plain) and (each := rule(plain)) is not None), None)
        if replacement is not None or plain is not layer:
            found[id(layer)] = copy.deepcopy(plain) if replacement is None else replacement
            return
    # An adapter's own matrices stay as they were trained, and some adapters read or edit the layer that they adapt.
    adapted = [layer.get_submodule("base_layer")] if only_calls_its_base(layer) else []
    for child in adapted if hasattr(layer, "base_layer") else layer.children():
        _find_replacements(child, rules, found)


def _without_lora(layer: nn.Module) -> nn.Module:
    merged = merged_lora(layer) if hasattr(layer, "base_layer") and all(map(_is_plain, layer.modules())) else None
    return layer if merged is None else merged


def _is_plain(layer: nn.Module) -> bool:
    """Nothing was added to it that a replacement would lose."""
    return not (any(own_forward_hooks(vars(layer))) or "forward" in vars(layer))
