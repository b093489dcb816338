"""Make a transformers model's forward fit for `torch.func`."""

import inspect
from collections.abc import Callable

import torch
from jaxtyping import Float, Shaped
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fdecode.core.base.torch_internals import PyTree, unfused_attention
from fdecode.core.base.tracing import is_readable


class UnderTransforms(TorchFunctionMode):
    """Replaces the two things that `vmap` and `grad` cannot go through. A mode acts on its own thread alone."""

    def __torch_function__(
        self, func: Callable[..., PyTree], types: object, args: PyTree = (), kwargs: PyTree = None
    ) -> PyTree:
        if func is torch.nn.functional.scaled_dot_product_attention:
            return _attention(*args, **kwargs or {})
        if func is torch.Tensor.__bool__ and not is_readable(args[0]) and _asked_by_mask_builder():
            return False  # it only ever asks whether it may leave a mask out
        return func(*args, **kwargs or {})


def _attention(
    query: Float[Tensor, "..."],
    key: Float[Tensor, "..."],
    value: Float[Tensor, "..."],
    attn_mask: Shaped[Tensor, "..."] | None = None,
    *args: object,
    **kwargs: object,
) -> Float[Tensor, "..."]:
    """Unfused SDPA. The fused kernel has no batching rule, and no gradient for a mask that holds a learned bias."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()), -torch.inf)
    return unfused_attention(query, key, value, attn_mask, *args, **kwargs)


def _asked_by_mask_builder() -> bool:
    frame = inspect.currentframe()
    while frame is not None and not frame.f_globals.get("__name__", "").startswith("transformers."):
        frame = frame.f_back
    return frame is not None and frame.f_globals["__name__"] == "transformers.masking_utils"
