"""Copy a module for inference, putting faster layers in place of those that a rule knows."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from functools import partial
from typing import TypeAlias

import torch
from torch import nn

from fdecode.core.base.torch_internals import own_forward_hooks
from fdecode.core.model.code import reads_weight_of
from fdecode.core.model.deferred import Deferred
from fdecode.core.model.rebinding import rebind
from fdecode.tuning.layers.adapters import deep_copy, merged_lora, only_calls_its_base
from fdecode.tuning.layers.linear import Layout, lay_out_linear
from fdecode.tuning.layers.merged import merge

TuningRule: TypeAlias = Callable[[nn.Module], nn.Module | None]
"""Gives a layer's faster equivalent, which shares no tensor with it, or None if it has none."""


def snapshot(
    module: nn.Module,
    layout: Layout,
    rules: Sequence[TuningRule] = (),
    siblings: Iterable[Sequence[nn.Module]] = (),
    *,
    spared: Iterable[nn.Module] = (),
    consume: bool = False,
) -> nn.Module:
    """A deep copy in eval mode. Replaced layers are never copied first, so the weights are not held three times.

    Linear layers get `layout`, unless they are `spared`. Each group of `siblings` is expected to read one input. With
    `consume`, the module loses each layer's parameters as that is replaced, so they are not held twice either.
    """
    # deepcopy looks each object up here before it copies it.
    replacements: dict[int, nn.Module] = {}
    owners = module.modules() if consume else ()
    users = Counter(id(parameter) for layer in owners for parameter in layer.parameters(recurse=False))

    def replace(layer: nn.Module, replacement: nn.Module) -> None:
        replacements[id(layer)] = replacement
        for parameter in layer.parameters() if consume else ():
            users[id(parameter)] -= 1
            if not users[id(parameter)] and not isinstance(parameter, Deferred):  # a tied one is still needed
                parameter.data = parameter.new_empty(0)

    with torch.no_grad():
        for layer in filter(_is_plain, spared):
            replacements[id(layer)] = deep_copy(_without_lora(layer))
        for layers in siblings:
            is_new = not any(id(layer) in replacements for layer in layers)
            if is_new and all(map(_is_plain, layers)) and (parts := merge([*map(_without_lora, layers)], layout)):
                for layer, part in zip(layers, parts, strict=True):
                    replace(layer, part)
        for layer, replacement in _replacements(module, [partial(lay_out_linear, layout), *rules], replacements):
            replace(layer, replacement)
    taken = {id(each): each for each in module.parameters() if consume and not each.is_cpu}  # a CPU's may map a file
    copy = deep_copy(module, replacements | taken).eval().requires_grad_(False)
    copies = dict(copy.named_modules())
    rebind(copies.values(), {id(layer): copies[path] for path, layer in module.named_modules() if path in copies})
    return copy


def _replacements(
    layer: nn.Module, rules: Sequence[TuningRule], replaced: Container[int], *, may_merge: bool = True
) -> Iterator[tuple[nn.Module, nn.Module]]:
    if id(layer) in replaced:
        return
    if _is_plain(layer):
        plain = _without_lora(layer) if may_merge else layer
        replacement = next((each for rule in rules if _is_plain(plain) and (each := rule(plain)) is not None), None)
        if replacement is not None or plain is not layer:
            yield layer, deep_copy(plain) if replacement is None else replacement
            return
    # An adapter's own matrices stay as they were trained, and some adapters read or edit the layer that they adapt.
    adapted = [("base_layer", layer.get_submodule("base_layer"))] if only_calls_its_base(layer) else []
    for name, child in adapted if hasattr(layer, "base_layer") else layer.named_children():
        # Code that takes a layer's weight for itself does not see its adapter, and must not in the snapshot either.
        yield from _replacements(child, rules, replaced, may_merge=not reads_weight_of(type(layer), name))


def _without_lora(layer: nn.Module) -> nn.Module:
    merged = merged_lora(layer) if hasattr(layer, "base_layer") and all(map(_is_plain, layer.modules())) else None
    return layer if merged is None else merged


def _is_plain(layer: nn.Module) -> bool:
    """Nothing was added to it that a replacement would lose."""
    return not (any(own_forward_hooks(vars(layer))) or "forward" in vars(layer))
