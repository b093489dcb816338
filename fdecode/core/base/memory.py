"""Running out of memory, and giving it back."""

import contextlib
import ctypes
import mmap
import os
import sys
import traceback
from types import TracebackType

import torch
from jaxtyping import Shaped
from torch import Tensor

from fdecode.core.base.cuda import CAPTURING, cuda_of
from fdecode.core.base.errors import OutOfMemory
from fdecode.core.base.torch_internals import dispatch_modes
from fdecode.core.base.tracing import is_traced

WORTH_MAPPING = 2**18  # bytes
_WORTH_RETURNING = 2**25  # bytes


def is_out_of_memory(error: Exception) -> bool:
    """Only CUDA's allocator has an error class of its own."""
    return isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error) or "out of memory" in str(error)


class clear_if_out_of_memory:
    """Around model calls. It says what can be done, in an error that is still torch's own kind."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if isinstance(error, RuntimeError) and not isinstance(error, OutOfMemory) and is_out_of_memory(error):
            traceback.clear_frames(trace)  # they hold the call's activations, which a second try needs the room of
            raise OutOfMemory(
                "A model call ran out of memory. Every state is still good. Drop those that you no longer need, run "
                "fewer rows, or run fewer tokens at a time, with `fd.forward(model, state, chunk=...)` or the engine's "
                f"`max_tokens`. torch said: {error}"
            ) from error


def free_bytes(device: torch.device) -> int:
    """What tensors could still take there, or 0 if that is not known."""
    if device.type == "cuda":
        return (
            torch.cuda.mem_get_info(device)[0]
            + torch.cuda.memory_reserved(device)
            - torch.cuda.memory_allocated(device)
        )
    is_known = device.type == "cpu" and "SC_AVPHYS_PAGES" in getattr(os, "sysconf_names", ())
    return os.sysconf("SC_AVPHYS_PAGES") * mmap.PAGESIZE if is_known else 0


def return_to_system(freed: int) -> None:
    """After so many bytes were freed, have glibc give them back. It would keep most of them."""
    if freed >= _WORTH_RETURNING:
        with contextlib.suppress(AttributeError, OSError, TypeError):  # there is no glibc
            ctypes.CDLL(None).malloc_trim(0)


def is_worth_mapping(tensor: Shaped[Tensor, "..."]) -> bool:
    return type(tensor) is Tensor and tensor.is_cpu and tensor.nbytes >= WORTH_MAPPING and not tensor.requires_grad


def lasting_copy(tensor: Shaped[Tensor, "*shape"]) -> Shaped[Tensor, "*shape"]:
    """A large one gets pages of its own. In glibc's heap it would leave a hole that no tensor of its size fits."""
    if not is_worth_mapping(tensor):
        return tensor.clone()
    pages = mmap.mmap(-1, tensor.nbytes, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)


def return_to_gpu(device: torch.device) -> None:
    """Have torch give back the blocks that it keeps for later. That waits for the device."""
    if (cuda := cuda_of(device)) is not None:
        with CAPTURING:
            cuda.empty_cache()


def may_run_operators() -> bool:
    """Whether a finalizer may use tensors now. The code that it has interrupted may be tracing or capturing them."""
    if sys.is_finalizing() or is_traced() or dispatch_modes():
        return False
    return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
