"""Make a transformers model's forward fit for `torch.func`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fdecode.core.tracing import is_readable


class UnderTransforms(TorchFunctionMode):
    """Replaces the two things that `vmap` and `grad` cannot go through. A mode acts on its own thread alone."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.scaled_dot_product_attention:
            return _attention(*args, **kwargs or {})
        if func is torch.Tensor.__bool__ and not is_readable(args[0]) and _asked_by_mask_builder():
            return False  # it only ever asks whether it may leave a mask out
        return func(*args, **kwargs or {})


def _attention(query: Any, key: Any, value: Any, attn_mask: Any = None, *args: Any, **kwargs: Any) -> Any:
    """The fused kernel has no batching rule, and no gradient for a mask that holds a learned bias."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()), -torch.inf)
    return torch.ops.aten._scaled_dot_product_attention_math(query, key, value, attn_mask, *args, **kwargs)[0]


def _asked_by_mask_builder() -> bool:
    frame = inspect.currentframe()
    while frame is not None and not frame.f_globals.get("__name__", "").startswith("transformers."):
        frame = frame.f_back
    return frame is not None and frame.f_globals["__name__"] == "transformers.masking_utils"
