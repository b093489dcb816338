"""Frozen dataclasses as pytrees."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeVar, dataclass_transform

import torch
from jaxtyping import Int, Shaped
from torch import Tensor

from fdecode.core.base import shape_checks, torch_internals
from fdecode.core.base.torch_internals import PyTree, tree_leaves, tree_map_only
from fdecode.core.base.transfers import send

T = TypeVar("T")
Tensors: TypeAlias = dict[str, Shaped[Tensor, "..."]]
TensorMap: TypeAlias = Callable[[Shaped[Tensor, "..."]], Shaped[Tensor, "..."]]


def static(default: object = dataclasses.MISSING) -> Any:
    """Declare a field of a `state_dataclass` that holds no tensors, so that transforms treat it as a constant.

    >>> @fd.extend.state_dataclass
    ... class Search:
    ...     width: int = fd.extend.static(4)
    >>> Search().width
    4
    """
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, eq_default=False)
def state_dataclass(cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass and a pytree, as `State` is, so that `vmap` and `torch.compile` can take it.

    >>> @fd.extend.state_dataclass
    ... class Search:
    ...     score: torch.Tensor
    >>> torch.vmap(lambda search: Search(search.score + 1))(Search(torch.zeros(2)))
    Search(score=tensor([1., 1.]))
    """
    fields = dataclasses.fields(dataclasses.dataclass(cls, frozen=True, eq=False))  # pyright: ignore

    def flatten(node: object) -> tuple[list[PyTree], PyTree]:
        values = {field.name: getattr(node, field.name) for field in fields}
        # Fields that are None join the static ones, since `vmap` takes only tensors as leaves.
        fixed = [field.name for field in fields if field.metadata.get("static") or values[field.name] is None]
        constants = tuple((name, values.pop(name)) for name in fixed)
        return list(values.values()), (tuple(values), constants)

    def flatten_with_keys(node: object) -> tuple[list[PyTree], PyTree]:
        children, context = flatten(node)
        return list(zip(map(torch_internals.AttributeKey, context[0]), children, strict=True)), context

    def unflatten(children: Iterable[PyTree], context: PyTree) -> object:
        node = object.__new__(cls)  # skip `__init__`: a transform may put anything in place of the tensors
        for name, value in (*zip(context[0], children, strict=True), *context[1]):
            object.__setattr__(node, name, value)
        return node

    cls._tensor_fields = tuple(field.name for field in fields if not field.metadata.get("static"))  # pyright: ignore
    if "__getstate__" not in vars(cls):
        cls.__getstate__ = own_fields  # pyright: ignore[reportAttributeAccessIssue]
    torch_internals.register_pytree_node(cls, flatten, unflatten, flatten_with_keys_fn=flatten_with_keys)
    return cls


def own_fields(node: object) -> dict[str, object]:
    """A node's fields for a pickle or a deep copy, which would otherwise take all that a view is a part of."""

    def own(value: object) -> object:
        if type(value) is Tensor and value.untyped_storage().nbytes() > value.nbytes:
            return value.detach().clone().requires_grad_(value.requires_grad)
        if isinstance(value, dict) and type(value) is dict:
            return {name: own(each) for name, each in value.items()}
        if isinstance(value, list | tuple) and type(value) in (list, tuple):
            return type(value)(map(own, value))
        return value

    return {name: own(value) for name, value in vars(node).items()}


def evolve(node: T, /, **changes: object) -> T:
    """`dataclasses.replace`, without the call of `__init__`, which would be most of a step's overhead."""
    if shape_checks.ENABLED or torch.compiler.is_compiling():
        return dataclasses.replace(node, **changes)  # pyright: ignore[reportArgumentType]
    copy = object.__new__(type(node))
    copy.__dict__.update(node.__dict__, **changes)
    return copy


def take_rows(tree: T, rows: Int[Tensor, "rows"]) -> T:
    """The given rows of every tensor in a tree."""
    return map_tensors(lambda x: x.index_select(0, send(rows, x.device)), tree)


def map_tensors(change: TensorMap, tree: PyTree) -> PyTree:
    """`tree_map_only`, with short cuts for the nodes that a beam step meets by the hundred."""
    if isinstance(tree, Tensor):
        return change(tree)
    if tree is None:
        return None
    if type(tree) is dict:
        return {name: map_tensors(change, child) for name, child in tree.items()}
    if names := getattr(tree, "_tensor_fields", None):
        return evolve(tree, **{name: map_tensors(change, getattr(tree, name)) for name in names})
    return tree_map_only(Tensor, change, tree)


def mark_dynamic(tree: object, length_axis: int = 1) -> None:
    """Tell `torch.compile` that the batch and the lengths of a tree's tensors vary, before it has seen them do so.

    Otherwise it builds graphs for the first sizes too, and a few new shapes use up its limit of eight. A tensor
    with four axes is taken for keys or values, whose length is axis 2 whatever `length_axis` says.

    >>> fd.extend.mark_dynamic({"scores": torch.zeros(2, 5)})
    """
    for tensor in tensors_in(tree):
        length = 2 if tensor.ndim == 4 else length_axis
        torch_internals.mark_dynamic_axes(tensor, {0, length})


def tensors_in(tree: PyTree) -> list[Shaped[Tensor, "..."]]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
