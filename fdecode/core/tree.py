"""Frozen dataclasses as pytrees."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from jaxtyping import Int
from torch import Tensor
from torch.utils import _pytree

from fdecode.core import checking

T = TypeVar("T")


def static(default: Any = dataclasses.MISSING) -> Any:
    """Declare a field that holds no tensors, and so belongs to the tree's structure."""
    return dataclasses.field(default=default, metadata={"static": True})


def pytree(cls: type[T]) -> type[T]:
    """Register a dataclass. Fields that are None join the static ones, since `vmap` takes only tensors as leaves."""
    fields = dataclasses.fields(cls)  # pyright: ignore[reportArgumentType]

    def flatten(node: Any) -> tuple[list[Any], Any]:
        values = {field.name: getattr(node, field.name) for field in fields}
        fixed = [field.name for field in fields if field.metadata.get("static") or values[field.name] is None]
        constants = tuple((name, values.pop(name)) for name in fixed)
        return list(values.values()), (tuple(values), constants)

    def flatten_with_keys(node: Any) -> tuple[list[Any], Any]:
        children, context = flatten(node)
        return list(zip(map(_pytree.GetAttrKey, context[0]), children, strict=True)), context

    def unflatten(children: Iterable[Any], context: Any) -> Any:
        node = object.__new__(cls)  # past `__init__`: a transform may put anything in place of the tensors
        for name, value in (*zip(context[0], children, strict=True), *context[1]):
            object.__setattr__(node, name, value)
        return node

    cls._tensor_fields = tuple(field.name for field in fields if not field.metadata.get("static"))  # pyright: ignore
    _pytree.register_pytree_node(cls, flatten, unflatten, flatten_with_keys_fn=flatten_with_keys)
    return cls


def evolve(node: T, /, **changes: Any) -> T:
    """`dataclasses.replace`, ten times as fast: a step makes several."""
    if checking.ENABLED or torch.compiler.is_compiling():
        return dataclasses.replace(node, **changes)  # pyright: ignore[reportArgumentType]
    copy = object.__new__(type(node))
    copy.__dict__.update(node.__dict__, **changes)
    return copy


def take_rows(tree: T, rows: Int[Tensor, "rows"]) -> T:
    """The given rows of every tensor in a tree."""
    return _map_tensors(
        lambda leaf: leaf.index_select(0, rows if leaf.device == rows.device else rows.to(leaf.device)), tree
    )


def _map_tensors(change: Callable[[Any], Any], tree: Any) -> Any:
    """`tree_map_only`, with short cuts for the nodes that a beam step meets by the hundred."""
    if isinstance(tree, Tensor):
        return change(tree)
    if tree is None:
        return None
    if type(tree) is dict:
        return {name: _map_tensors(change, child) for name, child in tree.items()}
    if names := getattr(tree, "_tensor_fields", None):
        return evolve(tree, **{name: _map_tensors(change, getattr(tree, name)) for name in names})
    return _pytree.tree_map_only(Tensor, change, tree)


def mark_varying(tree: Any, length_axis: int = 1) -> None:
    """Tell `torch.compile` that the batch and the lengths of a tree's tensors vary, before it has seen them do so.

    Otherwise it builds graphs for the first sizes too, and a few new shapes use up its limit of eight.
    """
    for tensor in tensors_in(tree):
        length = 2 if tensor.ndim == 4 else length_axis  # keys and values have their heads first
        tensor._dynamo_propagated_dynamic_indices = {0, length}  # `maybe_mark_dynamic` cannot be called in a graph


def tensors_in(tree: Any) -> list[Any]:
    return [leaf for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]
