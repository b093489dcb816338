"""Linear layers for our own kernels. `native/weights.h` describes how a weight is laid out."""

import ctypes
import sys
from typing import TypeAlias

import torch
from jaxtyping import Float, Float32, Int32
from torch import Tensor, nn

from fdecode.tuning.layers.linear import LaidOutLinear, is_plain_weight, is_worth_laying_out
from fdecode.tuning.layers.rounding import input_scales, rotated, round_groups
from fdecode.tuning.native.arena import Arena
from fdecode.tuning.native.kernels import FORMATS, GROUP, Format, Kernels, Matrix, check_memory

_Scales: TypeAlias = Float32[Tensor, "groups size"] | None

_PIECE = 2**18  # weights that are converted at a time, which stay in the processor's cache
_MANY_ROWS = 256  # with this many in bfloat16, torch's use of AMX repays making it a plain copy of the weight
_INTEGERS = {8: Format.INT8, 4: Format.INT4}
_BITS = {Format.FLOAT32: 32, Format.BFLOAT16: 16, Format.FLOAT16: 16, Format.INT8: 8, Format.INT4: 4}
_DTYPES = {stored: dtype for dtype, stored in FORMATS.items()}


class BlockedLinear(LaidOutLinear):
    """It sums in float32, however its weight is stored: at `bits`, or else in the fewest bytes that lose nothing."""

    def __init__(
        self,
        weight: Float[Tensor, "outputs inputs"],
        bias: Float[Tensor, "outputs"] | None,
        kernels: Kernels,
        arena: Arena | None = None,
        bits: int | None = None,
    ) -> None:
        weight, block = weight.detach(), kernels.block
        (outputs, inputs), dtype = weight.shape, weight.dtype
        stored = FORMATS[lossless_type(weight)] if bits is None else _INTEGERS[bits]
        words = GROUP * _BITS[stored] // 32 * block + (0 if bits is None else block // 2)
        blocks = (arena or Arena()).words(-(-outputs // block), -(-inputs // GROUP), words)
        count, scales = max(1, _PIECE // inputs // block), None if bits is None else input_scales(weight, bits)
        for into, piece in zip(blocks.split(count), weight.split(count * block), strict=True):
            _lay_out(into, piece, stored, block, scales)
        super().__init__(weight, bias, lambda: _restored(blocks, stored, block, scales)[:outputs, :inputs].to(dtype))
        start = None if bias is None else nn.functional.pad(bias.detach().float(), (0, block))
        self.tensors, self.kernels = (blocks, start, scales), kernels
        addresses = (None if each is None else each.data_ptr() for each in self.tensors)
        in_bfloat16 = bits is None and dtype is torch.bfloat16
        self.matrix = Matrix(*addresses, outputs, inputs, stored, in_bfloat16)
        self.most_rows = _MANY_ROWS - 1 if in_bfloat16 and torch.cpu.get_capabilities().get("amx_bf16") else sys.maxsize

    @property
    def stored_bytes(self) -> int:
        return self.tensors[0].nbytes

    def use_integers(self) -> None:
        """If the weight is quantized, round each group of inputs to 8 bits too. Several rows then run much faster."""
        self.matrix.rounds_inputs |= self.matrix.format in _INTEGERS.values()

    def forward(self, inputs: Float[Tensor, "*rows inputs"]) -> Float[Tensor, "*rows outputs"]:
        *shape, width = inputs.shape
        if width != self.in_features or not inputs.is_cpu:  # the kernel would read beyond them
            raise RuntimeError(f"A layer of {self.in_features} inputs on the CPU got {width} on {inputs.device}.")
        if (rows := inputs.numel() // width) > self.most_rows:
            return nn.functional.linear(inputs, self.weight.restore(), self.bias)
        given = inputs.float().contiguous()
        sums, matrix = given.new_empty(*shape, self.out_features), ctypes.addressof(self.matrix)
        if status := self.kernels.linear(matrix, given.data_ptr(), sums.data_ptr(), rows):
            check_memory(status)
        return sums if given is inputs else sums.to(inputs.dtype)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, stored as {Format(self.matrix.format).name.lower()}"


class Blocking:
    """The `Layout` for our kernels, for one snapshot."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels, self.arena = kernels, Arena()

    def __call__(
        self, weight: Float[Tensor, "outputs inputs"], bias: Float[Tensor, "outputs"] | None
    ) -> BlockedLinear | None:
        return self.at_any_size(weight, bias) if is_worth_laying_out(weight) else None

    def at_any_size(
        self, weight: Float[Tensor, "outputs inputs"], bias: Float[Tensor, "outputs"] | None, bits: int | None = None
    ) -> BlockedLinear | None:
        fits = is_plain_weight(weight) and (bits is not None or weight.dtype in FORMATS)
        return BlockedLinear(weight, bias, self.kernels, self.arena, bits) if fits else None


def lossless_type(weight: Float[Tensor, "outputs inputs"]) -> torch.dtype:
    """Most checkpoints were published in 16 bits, whatever they are loaded as."""
    pieces = weight.split(max(1, _PIECE // weight.shape[1]))
    for dtype in (torch.bfloat16, torch.float16) if weight.dtype is torch.float32 else ():
        words = (piece.view(torch.int32) for piece in pieces)
        if not any(
            (each.view(torch.float32).to(dtype).float().view(torch.int32) ^ each).count_nonzero() for each in words
        ):
            return dtype
    return weight.dtype


def _lay_out(
    into: Int32[Tensor, "blocks groups words"],
    weight: Float[Tensor, "_ _"],
    stored: Format,
    block: int,
    columns: _Scales,
) -> None:
    blocks, groups, _ = into.shape
    if weight.shape != (blocks * block, groups * GROUP):
        weight = nn.functional.pad(weight, (0, -weight.shape[1] % GROUP, 0, -len(weight) % block))
    values = weight.contiguous().view(blocks, block, groups, GROUP)
    if columns is None:
        values = values.to(_DTYPES[stored])
    else:
        values, scales = round_groups(rotated(values / columns, _BITS[stored], backwards=True), _BITS[stored])
        into, tail = into.split([into.shape[2] - block // 2, block // 2], 2)
        tail.view(torch.bfloat16).copy_(scales[..., 0].mT)
    words = values.view(torch.int32)
    if stored is Format.INT4:
        words = words[..., 0::2] | words[..., 1::2] << 4
    into.unflatten(2, (-1, block)).copy_(words.permute(0, 2, 3, 1))


def _restored(
    blocks: Int32[Tensor, "blocks groups words"], stored: Format, block: int, columns: _Scales
) -> Float[Tensor, "_ _"]:
    count = GROUP * _BITS[stored] // 32
    words = blocks[..., : count * block].unflatten(2, (count, block)).permute(0, 3, 1, 2).contiguous()
    if stored is Format.INT4:
        words = torch.stack([words, words >> 4], -1).flatten(3) & 0x0F0F0F0F
    if columns is None:
        values = words.view(_DTYPES[stored])
    else:
        scales = blocks[..., count * block :].view(torch.bfloat16).mT[..., None]
        values = rotated((words.view(torch.uint8).float() - 2 ** (_BITS[stored] - 1)) * scales, _BITS[stored]) * columns
    return values.reshape(len(blocks) * block, -1)
