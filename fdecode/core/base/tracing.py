"""Whether Python may look at a tensor's values, and what it costs."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from jaxtyping import Shaped
from torch import Tensor

from fdecode.core.base.errors import DecodeError
from fdecode.core.base.torch_internals import innermost_transform, is_transformed, is_vmapped, transform_stack, unwrap

T = TypeVar("T")

_NUMPY_TYPES = frozenset({torch.int64, torch.float32, torch.float64})


def is_traced() -> bool:
    """Whether this runs inside `torch.compile` or a `torch.func` transform."""
    return torch.compiler.is_compiling() or innermost_transform() is not None


def transforms() -> set[str]:
    """The `torch.func` transforms that are active: "Vmap", "Grad", "Jvp"."""
    return set() if torch.compiler.is_compiling() else {level.key().name for level in transform_stack() or ()}


def with_grad(allowed: bool, run: Callable[[], T]) -> T:
    """Call `run`, with grad mode off unless it is `allowed`."""
    before = torch.is_grad_enabled()
    try:
        with torch.set_grad_enabled(allowed and before):
            return run()
    except KeyboardInterrupt:  # it may have come while the context was being entered or left
        torch.set_grad_enabled(before)
        raise


def autocast_type(device: torch.device) -> torch.dtype | None:
    kind = device.type
    is_on = (kind == "cpu" or torch.amp.is_autocast_available(kind)) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


def is_readable(tensor: Shaped[Tensor, "..."]) -> bool:
    """Whether its values can be brought to the host, perhaps by waiting for the device."""
    if torch.compiler.is_compiling():
        return False
    while is_transformed(tensor):
        if is_vmapped(tensor):
            return False
        tensor = unwrap(tensor)
    return not tensor.is_meta


def require_values(tensor: Shaped[Tensor, "..."], what: str, remedy: str = "Use it in an eager loop.") -> None:
    """Raise a `DecodeError` that names `what`, if `vmap` or `torch.compile` hides the tensor's values.

    >>> torch.vmap(partial(fd.extend.require_values, what="My rule"))(torch.ones(2))
    Traceback (most recent call last):
    fdecode.DecodeError: My rule reads values in Python, ...
    """
    if not is_readable(tensor):
        raise DecodeError(f"{what} reads values in Python, which `vmap` and `torch.compile` hide. {remedy}")


def on_host(tensor: Shaped[Tensor, "..."]) -> bool:
    """Whether reading the tensor is free: it is on the CPU, and not traced. A helper may then branch on its values.

    >>> fd.extend.on_host(torch.ones(1))
    True
    """
    return not is_traced() and tensor.is_cpu


def host_array(tensor: Shaped[Tensor, "..."]) -> np.ndarray | None:
    """The tensor's own memory as a NumPy array, or None unless it is `on_host`, needs no gradient and has such a type.

    NumPy's calls cost less than torch's, and it scans a vocabulary faster. Do not write into the array.

    >>> fd.extend.host_array(torch.arange(3))
    array([0, 1, 2])
    """
    plain = type(tensor) is Tensor and tensor.dtype in _NUMPY_TYPES and not tensor.requires_grad
    return tensor.numpy() if plain and on_host(tensor) else None
