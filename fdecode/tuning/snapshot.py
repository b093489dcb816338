"""Copy a module for inference, putting faster layers in place of those that a rule knows."""

import copy
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeAlias

import torch
from torch import nn

from fdecode.core.base.torch_internals import forward_hooks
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
            if all(map(_is_plain, layers)) and (parts := merge(layers, layout)):
                replacements |= dict(zip(map(id, layers), parts, strict=True))
        _find_replacements(module, [partial(lay_out_linear, layout), *rules], replacements)
    return copy.deepcopy(module, replacements).eval().requires_grad_(False)


def _find_replacements(layer: nn.Module, rules: Sequence[TuningRule], found: dict[int, nn.Module]) -> None:
    if id(layer) in found or hasattr(layer, "base_layer"):  # an adapter reads and edits the layers inside it
        return
    if _is_plain(layer):
        for rule in rules:
            if (replacement := rule(layer)) is not None:
                found[id(layer)] = replacement
                return
    for child in layer.children():
        _find_replacements(child, rules, found)


def _is_plain(layer: nn.Module) -> bool:
    """Nothing was added to it that a replacement would lose."""
    return not (forward_hooks(layer) or "forward" in vars(layer))
