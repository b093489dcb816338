"""Quantize linear layers. Where our own kernels cannot run, torch's serve a CPU, and torchao's a GPU."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor, nn

from fdecode.core.base.torch_internals import packed_integers
from fdecode.core.public import DecodeError
from fdecode.tuning.layers.linear import LaidOutLinear, is_plain_weight
from fdecode.tuning.layers.rounding import input_scales, rotated, round_groups
from fdecode.tuning.native.kernels import GROUP


@dataclass
class Quantizing:
    """The `Layout` at so many bits. A layer that gives logits keeps 8, since its errors are never averaged away."""

    lay_out: Callable[[Float[Tensor, "outputs inputs"], Float[Tensor, "outputs"] | None, int], nn.Module | None]
    bits: int
    vocab_size: int
    count: int = 0  # of the layers that it has made

    def __call__(
        self, weight: Float[Tensor, "outputs inputs"], bias: Float[Tensor, "outputs"] | None
    ) -> nn.Module | None:
        layer = self.lay_out(weight, bias, 8 if len(weight) == self.vocab_size else self.bits)
        self.count += layer is not None
        return layer


class TorchQuantizedLinear(LaidOutLinear):
    """torch's kernels are fast only on bfloat16 inputs, and at 8 bits they take one scale for each output."""

    def __init__(
        self, weight: Float[Tensor, "outputs inputs"], bias: Float[Tensor, "outputs"] | None, bits: int
    ) -> None:
        (outputs, inputs), dtype = weight.shape, weight.dtype
        # The kernels read whole vectors, and do not check the sizes.
        whole, columns = (
            nn.functional.pad(weight.detach(), (0, -inputs % GROUP, 0, -outputs % GROUP)),
            input_scales(weight, bits),
        )
        whole = rotated(whole.contiguous().unflatten(1, (-1, GROUP)) / columns, bits, backwards=True)
        if bits == 8:
            codes, scales = round_groups(whole.flatten(1), bits)
            arguments = (codes ^ 128).view(torch.int8), scales[:, 0].contiguous()
        else:
            codes, scales = round_groups(whole, bits)
            with_offsets = torch.cat([scales, torch.zeros_like(scales)], 2).transpose(0, 1).contiguous()
            arguments = packed_integers.pack_int4(codes.flatten(1).int()), GROUP, with_offsets
        kernel = packed_integers.int8_matmul if bits == 8 else packed_integers.int4_matmul

        def multiply(rows: Float[Tensor, "rows inputs"]) -> Float[Tensor, "rows outputs"]:
            groups = nn.functional.pad(rows, (0, -inputs % GROUP)).unflatten(1, (-1, GROUP)) * columns
            return kernel(rotated(groups, bits).flatten(1).bfloat16().contiguous(), *arguments)[:, :outputs]

        super().__init__(weight, bias, lambda: multiply(torch.eye(inputs)).T.to(dtype))
        self.multiply, self.stored_bytes = multiply, whole.numel() * bits // 8 + scales.nbytes

    def forward(self, inputs: Float[Tensor, "*rows inputs"]) -> Float[Tensor, "*rows outputs"]:
        sums = self.multiply(inputs.reshape(-1, self.in_features)).to(inputs.dtype).contiguous()
        return (sums if self.bias is None else sums + self.bias).view(*inputs.shape[:-1], self.out_features)


def quantize_with_torch(
    weight: Float[Tensor, "outputs inputs"], bias: Float[Tensor, "outputs"] | None, bits: int
) -> TorchQuantizedLinear | None:
    return TorchQuantizedLinear(weight, bias, bits) if is_plain_weight(weight) else None


def quantize_with_torchao(
    weight: Float[Tensor, "outputs inputs"], bias: Float[Tensor, "outputs"] | None, bits: int
) -> nn.Module | None:
    try:
        from torchao import quantization  # pyright: ignore[reportMissingImports]
    except ImportError as error:
        raise DecodeError("On a GPU, `quantize` needs torchao. Install fdecode with its `gpu` extra.") from error
    if type(weight) not in (Tensor, nn.Parameter):
        return None
    layer = nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    layer.weight = nn.Parameter(weight.detach().clone(memory_format=torch.contiguous_format), requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias.detach().clone(), requires_grad=False)
    if bits == 8 or weight.shape[1] % GROUP:
        config = quantization.Int8WeightOnlyConfig(set_inductor_config=False)  # which would change global settings
    elif _reads_4_bits(weight):
        options = {"int4_packing_format": "tile_packed_to_4d", "set_inductor_config": False}
        config = quantization.Int4WeightOnlyConfig(group_size=GROUP, **options)
    else:
        config = quantization.IntxWeightOnlyConfig(torch.int4, quantization.PerGroup(GROUP))  # pyright: ignore
    quantization.quantize_(layer, config)
    return layer


def _reads_4_bits(weight: Float[Tensor, "outputs inputs"]) -> bool:
    """Whether torch has a kernel that reads such a weight at 4 bits. Elsewhere it is widened for each call."""
    has_kernel = weight.is_cuda and torch.cuda.get_device_capability(weight.device) >= (8, 0)
    return has_kernel and weight.dtype is torch.bfloat16
