"""Linear layers for our own kernels. `native/weights.h` describes how a weight is laid out."""

import ctypes

import torch
from jaxtyping import Float, Int32
from torch import Tensor, nn

from fdecode.tuning.layers.linear import LaidOutLinear, is_plain_weight, is_worth_laying_out
from fdecode.tuning.layers.rounding import round_groups
from fdecode.tuning.native.arena import Arena
from fdecode.tuning.native.kernels import FORMATS, GROUP, Format, Kernels, Matrix, check_memory

_PIECE = 2**18  # weights that are converted at a time, which stay in the processor's cache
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
        stored = _lossless_format(weight) if bits is None else _INTEGERS[bits]
        words = GROUP * _BITS[stored] // 32 * block + (0 if bits is None else block // 2)
        blocks = (arena or Arena()).words(-(-outputs // block), -(-inputs // GROUP), words)
        count = max(1, _PIECE // inputs // block)
        for into, piece in zip(blocks.split(count), weight.split(count * block), strict=True):
            _lay_out(into, piece, stored, block)
        super().__init__(weight, bias, lambda: _restored(blocks, stored, block)[:outputs, :inputs].to(dtype))
        self.blocks, self.kernels, self.stored_bytes = blocks, kernels, blocks.nbytes
        self.start = None if bias is None else nn.functional.pad(bias.detach().float(), (0, block))
        addresses = blocks.data_ptr(), None if self.start is None else self.start.data_ptr()
        self.matrix = Matrix(*addresses, outputs, inputs, stored, bits is None and dtype is torch.bfloat16)

    def use_integers(self) -> None:
        """If the weight is quantized, round each group of inputs to 8 bits too. Several rows then run much faster."""
        self.matrix.rounds_inputs |= self.matrix.format in _INTEGERS.values()

    def forward(self, inputs: Float[Tensor, "*rows inputs"]) -> Float[Tensor, "*rows outputs"]:
        *shape, width = inputs.shape
        if width != self.in_features or not inputs.is_cpu:  # the kernel would read beyond them
            raise RuntimeError(f"A layer of {self.in_features} inputs on the CPU got {width} on {inputs.device}.")
        given = inputs.float().contiguous()
        sums, matrix = given.new_empty(*shape, self.out_features), ctypes.addressof(self.matrix)
        if status := self.kernels.linear(matrix, given.data_ptr(), sums.data_ptr(), inputs.numel() // width):
            check_memory(status)
        return sums if given is inputs else sums.to(inputs.dtype)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, stored as {Format(self.matrix.format).name.lower()}"


class Blocking:
    """The `Layout` for our kernels, for one snapshot."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels, self.arena = kernels, Arena()

    def __call__(
        self, weight: Float[Tensor, "outputs inputs"], bias: Float[Tensor, "outputs"] | None, bits: int | None = None
    ) -> BlockedLinear | None:
        fits = is_worth_laying_out(weight) and weight.dtype in FORMATS if bits is None else is_plain_weight(weight)
        return BlockedLinear(weight, bias, self.kernels, self.arena, bits) if fits else None


def _lossless_format(weight: Float[Tensor, "outputs inputs"]) -> Format:
    """Most checkpoints were published in 16 bits, whatever they are loaded as."""
    pieces = weight.split(max(1, _PIECE // weight.shape[1]))
    for dtype in (torch.bfloat16, torch.float16) if weight.dtype is torch.float32 else ():
        if all(
            not (piece.to(dtype).float().view(torch.int32) ^ piece.view(torch.int32)).count_nonzero()
            for piece in pieces
        ):
            return FORMATS[dtype]
    return FORMATS[weight.dtype]


def _lay_out(
    into: Int32[Tensor, "blocks groups words"], weight: Float[Tensor, "_ _"], stored: Format, block: int
) -> None:
    blocks, groups, _ = into.shape
    if weight.shape != (blocks * block, groups * GROUP):
        weight = nn.functional.pad(weight, (0, -weight.shape[1] % GROUP, 0, -len(weight) % block))
    values = weight.contiguous().view(blocks, block, groups, GROUP)
    if stored in _DTYPES:
        values = values.to(_DTYPES[stored])
    else:
        values, scales = round_groups(values, _BITS[stored])
        into, tail = into.split([into.shape[2] - block // 2, block // 2], 2)
        tail.view(torch.bfloat16).copy_(scales[..., 0].mT)
    words = values.view(torch.int32)
    if stored is Format.INT4:
        words = words[..., 0::2] | words[..., 1::2] << 4
    into.unflatten(2, (-1, block)).copy_(words.permute(0, 2, 3, 1))


def _restored(blocks: Int32[Tensor, "blocks groups words"], stored: Format, block: int) -> Float[Tensor, "_ _"]:
    count = GROUP * _BITS[stored] // 32
    words = blocks[..., : count * block].unflatten(2, (count, block)).permute(0, 3, 1, 2).contiguous()
    if stored is Format.INT4:
        words = torch.stack([words, words >> 4], -1).flatten(3) & 0x0F0F0F0F
    if stored in _DTYPES:
        values = words.view(_DTYPES[stored])
    else:
        scales = blocks[..., count * block :].view(torch.bfloat16).mT[..., None]
        values = (words.view(torch.uint8).float() - 2 ** (_BITS[stored] - 1)) * scales
    return values.reshape(len(blocks) * block, -1)
