"""Move ids and counts between the host and an accelerator, waiting for it as seldom as may be.

Each read makes the host wait until the device is idle. So tensors are read together, and the copies are remembered for
as long as the tensors live. That is safe because a state's tensors never change.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from jaxtyping import Shaped
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fdecode.core.base.cuda import cuda_of
from fdecode.core.base.tracing import is_traced

CPU = torch.device("cpu")

_MOST_PAGEABLE = 2**16  # bytes. For more, CUDA may wait until the device is idle, unless they are pinned
_copies = WeakIdKeyDictionary()  # on the host, by the tensor on the device


def send(values: Shaped[Tensor | np.ndarray, "*shape"], device: torch.device) -> Shaped[Tensor, "*shape"]:
    """The values on that device, without waiting for the work that is queued there."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
    if tensor.device == device:
        return tensor
    # Pinned memory would be read later, when it may have changed. So would any memory by MPS.
    is_safe = not is_traced() and tensor.is_cpu and device.type != "mps" and not tensor.is_pinned()
    if is_safe and device.type == "cuda" and tensor.nbytes > _MOST_PAGEABLE:
        tensor = tensor.contiguous().pin_memory()  # a copy, which nobody can change
    return tensor.to(device, non_blocking=is_safe)


def mirrored(values: Shaped[Tensor | np.ndarray, "*shape"], device: torch.device) -> Shaped[Tensor, "*shape"]:
    """`send` for values that will be read back, which then needs no wait. Nothing may write into them."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
    moved = send(tensor, device)
    if moved is not tensor and tensor.is_cpu and not is_traced():
        _copies[moved] = tensor
    return moved


def is_known(tensor: Shaped[Tensor, "..."]) -> bool:
    """Whether `fetch` would need no wait."""
    return not is_traced() and (tensor.is_cpu or tensor in _copies)


def fetch(tensor: Shaped[Tensor, "*shape"]) -> Shaped[Tensor, "*shape"]:
    """The integers or bools on the CPU. Nothing may write into either tensor afterwards."""
    return tensor if tensor.is_cpu else fetch_all([tensor])[0]


def fetch_all(
    tensors: Sequence[Shaped[Tensor, "..."]], once: Sequence[Shaped[Tensor, "..."]] = ()
) -> list[Shaped[Tensor, "..."]]:
    """`fetch` for all, with one wait at most. Those that are read `once` come last, and are not remembered."""
    found = {id(each): each if each.is_cpu else _copies.get(each) for each in (*tensors, *once)}
    if missing := {id(each): each for each in (*tensors, *once) if found[id(each)] is None}:
        own = list(missing.values())
        found |= zip(missing, _parts(_joined(own).cpu(), own), strict=True)
        _copies.update({each: found[id(each)] for each in tensors if id(each) in missing})
    return [found[id(each)] for each in (*tensors, *once)]  # pyright: ignore[reportReturnType]


@contextmanager
def fetching(tensors: Sequence[Shaped[Tensor, "..."]]) -> Iterator[None]:
    """`fetch_all` on CUDA, around a block. It waits for what was queued before the block, and not for the block."""
    missing = [each for each in tensors if not is_known(each)] or tensors  # another thread may just have read them
    cuda = cuda_of(device := missing[0].device)
    assert cuda is not None
    joined = _joined(missing).to(CPU, non_blocking=True)
    arrived = cuda.current_stream(device).record_event()
    yield
    arrived.synchronize()
    _copies.update(zip(missing, _parts(joined, missing), strict=True))


def _joined(tensors: Sequence[Shaped[Tensor, "..."]]) -> Shaped[Tensor, "_"]:
    return torch.cat([each.flatten().to(tensors[0].device) for each in tensors])


def _parts(joined: Shaped[Tensor, "_"], tensors: Sequence[Shaped[Tensor, "..."]]) -> list[Shaped[Tensor, "..."]]:
    parts = joined.split([each.numel() for each in tensors])
    return [part.to(each.dtype, copy=True).view(each.shape) for part, each in zip(parts, tensors, strict=True)]
