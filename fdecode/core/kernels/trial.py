"""Try a kernel against plain torch before its first use, since it depends on the GPU, its driver and Triton."""

import functools
import importlib.util
from collections.abc import Callable, Hashable

import torch
from jaxtyping import Shaped
from torch import Tensor

from fdecode.core.base.cuda import cuda_of
from fdecode.core.base.errors import summary
from fdecode.core.base.memory import is_out_of_memory
from fdecode.core.base.torch_internals import inference_mode
from fdecode.core.base.tracing import is_traced


@functools.cache
def fault_of(check: Callable[..., None], device: torch.device, *form: Hashable) -> str | None:
    """Why a kernel cannot be used, or None if it can. `check(device, *form)` raises if it is wrong."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    try:
        with inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False), torch.device("cpu"):
            check(device, *form)
    except Exception as error:  # Triton's compiler has errors of many kinds
        if is_out_of_memory(error):
            raise
        return f"its trial failed with {summary(error)}"
    return None


def serves(check: Callable[..., None], scores: Shaped[Tensor, "..."]) -> bool:
    """Whether the kernel that `check` tries can take these scores."""
    if scores.is_cpu or is_traced() or cuda_of(scores.device) is None:
        return False
    return scores.dtype is torch.float32 and scores.numel() > 0 and fault_of(check, scores.device) is None
