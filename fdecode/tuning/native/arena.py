"""Memory for weights, in huge pages. A step reads every weight once, so small pages would each miss the TLB."""

import contextlib
import mmap

import torch
from jaxtyping import Int32
from torch import Tensor

_CHUNK, _LINE = 2**25, 64  # bytes


def huge_pages(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):  # only Linux has them, and not every Linux
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


class Arena:
    """Hands out room in order, from chunks that are each freed with the last tensor in them."""

    def __init__(self) -> None:
        self.left, self.used = torch.empty(0, dtype=torch.uint8, device="cpu"), 0

    def words(self, *shape: int) -> Int32[Tensor, "..."]:
        size = 4 * torch.Size(shape).numel()
        if size > len(self.left):
            # Chunks grow with the model, so that a small one is not charged for a huge page that it barely uses.
            self.left = torch.frombuffer(huge_pages(max(size, min(self.used, _CHUNK))), dtype=torch.uint8)
        taken, self.left, self.used = self.left[:size], self.left[size + -size % _LINE :], self.used + size
        return taken.view(torch.int32).view(shape)
