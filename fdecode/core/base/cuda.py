"""The little that fdecode asks of CUDA itself, through the device's own module, so that a test can stand in for it."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Protocol, runtime_checkable

import torch
from jaxtyping import Shaped
from torch import Tensor

from fdecode.core.base.locks import fork_safe_lock

CAPTURING = fork_safe_lock()  # held during a capture, and by whatever would break one by waiting for the whole device


@runtime_checkable
class Cuda(Protocol):
    """What is used of `torch.cuda`."""

    def CUDAGraph(self) -> torch.cuda.CUDAGraph: ...
    def Stream(self, device: torch.device, priority: int) -> torch.cuda.Stream: ...
    def current_stream(self, device: torch.device) -> torch.cuda.Stream: ...
    def stream(self, stream: torch.cuda.Stream) -> AbstractContextManager[None]: ...
    def device(self, device: torch.device) -> AbstractContextManager[None]: ...
    def empty_cache(self) -> None: ...
    def graph_pool_handle(self) -> object: ...
    def graph(
        self, graph: object, pool: object, stream: torch.cuda.Stream, *, capture_error_mode: str
    ) -> AbstractContextManager[None]: ...


def cuda_of(device: torch.device) -> Cuda | None:
    """`torch.cuda`, if the device has graphs and runs Triton."""
    module = getattr(torch, device.type, None)
    return module if hasattr(module, "CUDAGraph") else None


class Streams:
    """Orders the work on memory that several streams share without knowing of each other. Its owner holds a lock."""

    def __init__(self) -> None:
        self.seen: dict[torch.device, set[torch.cuda.Stream]] = {}

    def join(self, device: torch.device, tensors: Iterable[Shaped[Tensor, "..."]]) -> None:
        """Have the current stream wait for the others, and keep the tensors' memory until it is done with them."""
        if (cuda := cuda_of(device)) is None:
            return
        stream, seen = cuda.current_stream(device), self.seen.setdefault(device, set())
        seen.add(stream)
        if len(seen) > 1:
            for other in seen - {stream}:
                stream.wait_stream(other)
            for tensor in (each for each in tensors if each.device == device):
                tensor.record_stream(stream)
