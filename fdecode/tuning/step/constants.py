"""The tensors of a step that are the same for every token, as recipes that any weights of the same model can follow."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from enum import Enum
from functools import partial
from types import ModuleType
from typing import NamedTuple, TypeAlias

import torch
from jaxtyping import Shaped
from torch import Tensor, nn

from fdecode.core.base.torch_internals import PyTree, registries, tree_leaves, tree_map
from fdecode.tuning.layers.linear import LazyWeight

_DEEPEST = 6  # how far into a layer's attributes its settings are looked for

Parts: TypeAlias = Mapping[str, Shaped[Tensor, "..."] | nn.Module]
"""A module's layers and tensors, by path."""


class Named:
    def __init__(self, path: str) -> None:
        self.path = path


class Derived:
    """Result number `index` of an operator, which is `given` arguments and options that may hold recipes too."""

    def __init__(self, operator: Callable[..., PyTree], given: PyTree, index: int) -> None:
        self.operator, self.given, self.index = operator, given, index


Recipe: TypeAlias = Named | Derived | Shaped[Tensor, "..."]
"""A tensor stands for itself: it follows from the model's code and settings alone."""


class Weight(NamedTuple):
    """An embedding's table, or the `[inputs, outputs]` operand of a matmul that is in no layer of ours, or a stack
    of those.
    """

    recipe: Recipe
    is_table: bool


def follow(recipe: PyTree, parts: Parts) -> PyTree:
    if isinstance(recipe, Derived):
        arguments, options = tree_map(lambda each: follow(each, parts), recipe.given)
        return tree_leaves(recipe.operator(*arguments, **options))[recipe.index]
    return parts[recipe.path] if isinstance(recipe, Named) else recipe


def parts_of(module: nn.Module) -> Parts:
    parts: dict[str, Shaped[Tensor, "..."] | nn.Module] = {}
    for path, layer in module.named_modules(remove_duplicate=False):
        parameters, buffers, _ = registries(layer)
        parts[path] = layer
        for name, each in (vars(layer) | parameters | buffers).items():
            if isinstance(each, Tensor) and type(each) is not LazyWeight:
                parts[f"{path}.{name}"] = each
    return parts


def outline(parts: Parts) -> list[object]:
    """All that a recording depends on, but for the weights: classes, settings, shapes, and which parts are one."""
    first, seen = dict[int, str](), dict[int, object]()

    def describe(part: Shaped[Tensor, "..."] | nn.Module) -> object:
        if isinstance(part, Tensor):
            return part.shape, part.dtype
        return type(part), _settings(vars(part) | {"training": None}, seen)

    return [(path, first.setdefault(id(part), path), describe(part)) for path, part in parts.items()]


def _settings(value: object, seen: dict[int, object], depth: int = 0) -> object:
    """A plain copy, to compare. `seen` has the objects that it has met, such as a config that every layer holds."""
    if isinstance(value, bool | int | float | str | Enum | torch.dtype):
        return value
    if value is None or isinstance(value, Tensor | nn.Module | ModuleType) or depth > _DEEPEST:
        return None
    if isinstance(value, dict):
        return {name: _settings(each, seen, depth + 1) for name, each in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        items = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
        return [_settings(each, seen, depth + 1) for each in items]
    if isinstance(value, partial):
        return _settings([value.func, value.args, value.keywords], seen, depth)
    if id(value) not in seen:
        name = getattr(value, "__qualname__", None)  # of a function, such as an activation
        seen[id(value)] = name or _settings(getattr(value, "__dict__", None), seen, depth + 1)
    return seen[id(value)]
