"""Put operators that a CUDA graph can hold in place of some in transformers' models that may read on the host."""

from collections.abc import Callable

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.integrations import moe  # noqa: F401 (it defines the fallback)

from fdecode.core.base.torch_internals import PyTree, grouped_matmul
from fdecode.core.kernels.trial import fault_of
from fdecode.tuning.graphs.host_reads import NotCapturable


class CapturableOperators(TorchFunctionMode):
    """`mask` is the call's attention mask, which is all ones."""

    def __init__(self, mask: Bool[Tensor, "1 tokens"]) -> None:
        super().__init__()
        self.mask = mask

    def __torch_function__(
        self, func: Callable[..., PyTree], types: object, args: PyTree = (), kwargs: PyTree = None
    ) -> PyTree:
        if func is grouped_matmul or func is torch.ops.transformers.grouped_mm_fallback:
            return _grouped(*args, **kwargs)
        if func is Tensor.__setitem__ and _is_masked_fill(*args):
            return args[0].masked_fill_(*args[1:])
        if func in (Tensor.__eq__, Tensor.eq) and args[0] is self.mask and isinstance(args[1], int):
            return torch.tensor(args[1] == 1, device="cpu")  # recurrent layers ask whether there is padding
        return func(*args, **kwargs or {})


def _is_masked_fill(tensor: Shaped[Tensor, "..."], index: object, value: object) -> bool:
    is_mask = isinstance(index, Tensor) and index.dtype is torch.bool and index.shape == tensor.shape
    return is_mask and isinstance(value, int | float)


def _grouped(
    inputs: Float[Tensor, "rows inputs"],
    weights: Float[Tensor, "experts inputs outputs"],
    offs: Int[Tensor, "experts"],
    **unused: None,
) -> Float[Tensor, "rows outputs"]:
    # The code has run uncompiled before.
    if not torch.compiler.is_compiling() and (fault := fault_of(_check, weights.device, weights.dtype)) is not None:
        raise NotCapturable(f"its experts need our grouped matmul, but {fault}")
    return torch.ops.fdecode.grouped_matmul(inputs, weights, offs)


def _check(device: torch.device, dtype: torch.dtype) -> None:
    from fdecode.core.kernels.triton.experts import grouped_matmul

    generator, counts = torch.Generator().manual_seed(0), [17, 0, 2]
    inputs, weights = (torch.randn(shape, generator=generator).to(dtype) for shape in ((19, 80), (3, 80, 80)))
    expected = torch.cat(
        [rows.float() @ own.float().T for rows, own in zip(inputs.split(counts), weights, strict=True)]
    )
    ends = torch.tensor(counts).cumsum(0, dtype=torch.int32)
    found = grouped_matmul(inputs.to(device), weights.to(device).mT, ends.to(device))
    torch.testing.assert_close(found.cpu().float(), expected, atol=1e-3, rtol=max(1e-4, 2 * torch.finfo(dtype).eps))
