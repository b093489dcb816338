"""Whether tensors have values that Python may look at."""

from typing import Any

import torch
from jaxtyping import Shaped
from torch import Tensor
from torch._C import _functorch  # pyright: ignore[reportAttributeAccessIssue]

from fdecode.core.errors import DecodeError

_SHARED_TYPES = frozenset({torch.int64, torch.float32, torch.float64})


def is_traced() -> bool:
    """Inside `torch.compile` or a `torch.func` transform, where buffers are not ours to write into."""
    return torch.compiler.is_compiling() or _functorch.peek_interpreter_stack() is not None


def transforms() -> set[str]:
    """The `torch.func` transforms that are active: "Vmap", "Grad", "Jvp"."""
    if torch.compiler.is_compiling():
        return set()
    return {level.key().name for level in _functorch.get_interpreter_stack() or ()}


def is_readable(tensor: Shaped[Tensor, "..."]) -> bool:
    """Its values can be brought to the host, perhaps by waiting for the device."""
    if torch.compiler.is_compiling():
        return False
    while _functorch.is_functorch_wrapped_tensor(tensor):
        if _functorch.is_batchedtensor(tensor):
            return False
        tensor = _functorch.get_unwrapped(tensor)
    return not tensor.is_meta


def require_values(tensor: Shaped[Tensor, "..."], what: str) -> None:
    if not is_readable(tensor):
        raise DecodeError(
            f"{what} reads tokens in Python, so it cannot run under `vmap` or inside a compiled graph. "
            "Use it in an eager loop."
        )


def on_host(tensor: Shaped[Tensor, "..."]) -> bool:
    """Reading it costs nothing, so a step may take a shortcut that depends on its values."""
    return not is_traced() and tensor.is_cpu


def host_array(tensor: Shaped[Tensor, "..."]) -> Any:
    """The same memory as a NumPy array, if there is one. NumPy's calls cost less, and it scans a vocabulary faster."""
    if type(tensor) is not Tensor or not on_host(tensor) or tensor.dtype not in _SHARED_TYPES:
        return None
    return (tensor.detach() if tensor.requires_grad else tensor).numpy()
