"""The weights of a mixture of experts: a stack of linear layers, of which each token chooses a few."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Sequence
from typing import cast

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from fdecode.tuning.layers.blocked import BlockedLinear
from fdecode.tuning.layers.linear import LaidOutLinear, Layout
from fdecode.tuning.native.kernels import Matrix, check_memory


class Stack(nn.Module):
    """Its layers are not its children, since there are thousands in a model, and every call looks those over."""

    def __init__(self, layers: Sequence[LaidOutLinear]) -> None:
        super().__init__()
        self.layers, self.in_features, self.out_features = tuple(layers), layers[0].in_features, layers[0].out_features
        self.stored_bytes = sum(cast(int, layer.stored_bytes) for layer in layers)

    def __deepcopy__(self, memo: dict[int, object]) -> Stack:
        return self  # it never changes

    def forward(
        self, inputs: Float[Tensor, "tokens #chosen inputs"], choices: Int[Tensor, "tokens chosen"]
    ) -> Float[Tensor, "tokens chosen outputs"]:
        inputs, results = inputs.expand(*choices.shape, -1), inputs.new_empty(*choices.shape, self.out_features)
        for expert in choices.unique().tolist():
            results[choices == expert] = self.layers[expert](inputs[choices == expert])
        return results

    def extra_repr(self) -> str:
        return f"{len(self.layers)} of {self.layers[0]}"


class BlockedStack(Stack):
    """On our kernels, all the chosen experts take one call."""

    def __init__(self, layers: Sequence[BlockedLinear]) -> None:
        super().__init__(layers)
        self.kernels, self.matrix = layers[0].kernels, (Matrix * len(layers))(*(layer.matrix for layer in layers))
        for layer, matrix in zip(layers, self.matrix, strict=True):
            layer.matrix = matrix  # a view, so that a change to the layer reaches the stack

    def use_integers(self) -> None:
        for layer in self.layers:
            cast(BlockedLinear, layer).use_integers()

    def forward(
        self, inputs: Float[Tensor, "tokens #chosen inputs"], choices: Int[Tensor, "tokens chosen"]
    ) -> Float[Tensor, "tokens chosen outputs"]:
        (tokens, chosen), is_common = choices.shape, inputs.shape[1] == 1
        if inputs.shape != (tokens, 1 if is_common else chosen, self.in_features) or not inputs.is_cpu:
            raise RuntimeError(f"Experts of {self.in_features} inputs got {list(inputs.shape)} on {inputs.device}.")
        given = [each.to("cpu", torch.float32).contiguous() for each in (inputs, choices)]
        sums = given[0].new_empty(tokens, chosen, self.out_features)
        addresses = ctypes.addressof(self.matrix), *(each.data_ptr() for each in (*given, sums))
        check_memory(self.kernels.route(*addresses, len(self.layers), tokens, chosen, is_common))
        return sums.to(inputs.dtype)


def stack_of(
    layout: Layout, experts: Iterable[tuple[Float[Tensor, "outputs inputs"], Float[Tensor, "outputs"] | None]]
) -> Stack | None:
    """From each expert's weight and bias."""
    layers = [layout(weight, bias) for weight, bias in experts]
    if not all(isinstance(layer, LaidOutLinear) for layer in layers):
        return None
    return (BlockedStack if isinstance(layers[0], BlockedLinear) else Stack)(cast(list[BlockedLinear], layers))


def lay_out_stack(layout: Layout, layer: nn.Module) -> nn.Module | None:
    """The tuning rule for the experts of a snapshot."""
    if not isinstance(layer, Stack):
        return None
    return stack_of(layout, ((each.weight.restore(), each.bias) for each in layer.layers))
