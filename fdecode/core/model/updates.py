"""Notice that parameters have changed, at a cost that every step can pay.

torch counts a tensor's in-place updates, but not those of a fused optimizer, nor any made through `.data`.
"""

import ctypes
import functools
import hashlib
import math
import zlib
from collections.abc import Container, Sequence

import numpy as np
import torch
from jaxtyping import Shaped
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from fdecode.core.base.torch_internals import is_transformed, update_count

_SAMPLES, _LEAST_SAMPLES = 4096, 8  # values that a spot check reads in all, and from each parameter


class _OptimizerSteps:
    """How many steps of any optimizer each parameter has taken, since the first `Model` was made."""

    def __init__(self) -> None:
        self.total, self.of = 0, WeakIdKeyDictionary()
        register_optimizer_step_post_hook(self._count)

    def _count(self, optimizer: Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling():
            for parameter in (each for group in optimizer.param_groups for each in group["params"]):
                if parameter.grad is not None:
                    self.of[parameter] = (self.of.get(parameter) or 0) + 1
            self.total += 1


_optimizer_steps = functools.cache(_OptimizerSteps)


class Updates:
    """Watches some parameters. Two readings differ if they changed in between.

    torch's count is not read for those whose ids are among the `uncounted`.
    """

    def __init__(
        self, parameters: Sequence[Shaped[Tensor, "..."]], *, spot_checks: bool, uncounted: Container[int] = ()
    ) -> None:
        self.parameters, self.optimizers = parameters, _optimizer_steps()
        self.counted = [each for each in parameters if not each.is_inference() and id(each) not in uncounted]
        self.sampled = [each for each in parameters if spot_checks and is_plain(each)]
        self.steps: tuple[int, int] = (-1, 0)
        self.samples: tuple[list[int], list[np.ndarray]] = ([], [])

    def read(self) -> tuple[int, int]:
        return sum(map(update_count, self.counted)) + self._steps(), self._spot_check()

    def _steps(self) -> int:
        if (total := self.optimizers.total) != self.steps[0]:
            self.steps = total, sum(self.optimizers.of.get(each) or 0 for each in self.parameters)
        return self.steps[1]

    def _spot_check(self) -> int:
        """A checksum of a few values of each parameter on the CPU. To read a GPU's, each step would have to wait."""
        addresses, (known, views) = list(map(Tensor.data_ptr, self.sampled)), self.samples
        if addresses != known:
            count = max(_LEAST_SAMPLES, _SAMPLES // len(addresses))
            views = [_spread_view(each, count) for each in self.sampled if each.is_cpu and each.data_ptr()]
            self.samples = addresses, views
        return zlib.crc32(b"".join(map(np.ndarray.tobytes, views)))


def checksum_of(tensors: Sequence[Shaped[Tensor, "..."]]) -> bytes | None:
    """Of all their values, read by a product with a fixed vector. None if one hides its values."""
    sums = []
    for tensor in (each.data for each in tensors):
        if not is_plain(tensor):
            return None
        rows = torch.atleast_2d(tensor).flatten(1)
        if rows.is_floating_point() and rows.element_size() > 1:
            with torch.autocast(rows.device.type, enabled=False):
                sums.append((rows @ _irregular(rows.shape[1], rows.dtype, rows.device)).view(torch.uint8))
            if rows.element_size() == 2:  # that product rounds a small change away
                sums.append(rows.view(torch.int16).sum(1, dtype=torch.int16).view(torch.uint8))
        else:
            sums.append(rows.contiguous().view(torch.uint8).sum(1).view(torch.uint8))
    if not sums:
        return b""
    return hashlib.sha256(torch.cat([each.to(sums[0].device) for each in sums]).cpu().numpy().data).digest()


@functools.lru_cache(64)
def _irregular(size: int, dtype: torch.dtype, device: torch.device) -> Shaped[Tensor, "size"]:
    return (torch.rand(size, generator=torch.Generator().manual_seed(0), device="cpu") + 0.5).to(device, dtype)


def is_plain(tensor: Shaped[Tensor, "..."]) -> bool:
    """Whether it has memory of its own, with its values in it."""
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_dense and not is_transformed(tensor) and not tensor.is_meta


def _spread_view(tensor: Shaped[Tensor, "..."], count: int) -> np.ndarray:
    """About `count` of its values, in as many rows and columns as may be. `.numpy()` would forbid resizing it."""
    size, storage = tensor.element_size(), tensor.untyped_storage()
    held = min(tensor.numel(), storage.nbytes() // size - int(tensor.storage_offset()))
    memory = (ctypes.c_char * (held * size)).from_address(tensor.data_ptr())
    memory.storage = storage  # pyright: ignore[reportAttributeAccessIssue]  # which keeps the memory alive
    stride = max(1, held // count)
    while stride > 1 and math.gcd(stride, tensor.shape[-1]) > 1:
        stride -= 1
    return np.frombuffer(memoryview(memory), f"V{size}")[::stride]
