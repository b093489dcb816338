"""What the stand-ins for linear layers share."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple, NoReturn, Self, TypeAlias

import torch
from jaxtyping import Float, Shaped
from torch import Tensor, nn

from fdecode.core.base.torch_internals import PyTree, make_wrapper_subclass, no_torch_function, tree_map_only
from fdecode.core.model.deferred import Deferred
from fdecode.core.public import DecodeError

Restore: TypeAlias = Callable[[], Float[Tensor, "outputs inputs"]]

SMALLEST = 2**16  # under this many weights, the call costs more than a kernel saves


def refuse_pickling(self: object) -> NoReturn:
    raise DecodeError("A snapshot cannot be pickled. Send the module, and make the snapshot in each process.")


class LaidOutLinear(nn.Module):
    """`nn.Linear` for inference, with its weight in the order in which one kernel reads it."""

    def __init__(
        self, weight: Float[Tensor, "outputs inputs"], bias: Float[Tensor, "outputs"] | None, restore: Restore
    ) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.weight = LazyWeight(weight.shape, weight.dtype, restore)
        self.bias = None if bias is None else bias.detach().clone()

    def __deepcopy__(self, memo: dict[int, object]) -> LaidOutLinear:
        return self  # it never changes, and oneDNN's tensors cannot be copied

    __reduce__ = refuse_pickling


Layout: TypeAlias = Callable[[Float[Tensor, "outputs inputs"], Float[Tensor, "outputs"] | None], nn.Module | None]
"""Makes a layer of a weight and a bias, or gives None where the default kernel should stay."""


class Layouts(NamedTuple):
    linear: Layout
    expert: Layout | None = None  # without one, experts stay as they are


class LazyWeight(Tensor):
    """Some models ask a layer's weight for its type, and a few compute with it. Only those pay for a plain copy."""

    restore: Restore
    __torch_function__ = no_torch_function  # pyright: ignore[reportAssignmentType]

    def __new__(cls, shape: tuple[int, ...], dtype: torch.dtype, restore: Restore) -> Self:
        weight = make_wrapper_subclass(cls, shape, dtype=dtype)
        weight.restore = restore
        return weight

    @functools.cached_property
    def dense(self) -> Float[Tensor, "outputs inputs"]:
        return self.restore()

    @classmethod
    def __torch_dispatch__(
        cls, func: Callable[..., PyTree], types: object, args: PyTree = (), kwargs: PyTree = None
    ) -> PyTree:  # pyright: ignore
        args, kwargs = tree_map_only(LazyWeight, lambda weight: weight.dense, (args, kwargs or {}))
        return func(*args, **kwargs)


def is_plain_weight(weight: Shaped[Tensor, "..."]) -> bool:
    plain = type(weight) in (Tensor, nn.Parameter, Deferred) and weight.layout == torch.strided
    return plain and weight.is_cpu and weight.is_floating_point() and weight.numel() > 0


def is_worth_laying_out(weight: Float[Tensor, "outputs inputs"]) -> bool:
    return is_plain_weight(weight) and weight.numel() >= SMALLEST


def lay_out_linear(layout: Layout, layer: nn.Module) -> nn.Module | None:
    """The tuning rule for linear layers. A subclass of `nn.Linear` may compute anything, so it is left alone."""
    if isinstance(layer, LaidOutLinear):
        return layout(layer.weight.restore(), layer.bias)
    return layout(layer.weight, layer.bias) if type(layer) is nn.Linear else None
