"""A model's weights in another type, as if it had been loaded in that."""

import re
from functools import partial
from typing import NamedTuple, cast

import torch
from jaxtyping import Float
from torch import Tensor, nn

from fdecode.api.wrap import pretrained_in, with_module
from fdecode.core.base.torch_internals import PyTree, own_forward_hooks, persistent_buffers, uncompiled
from fdecode.core.model.params import can_run_apart, with_params
from fdecode.core.model.rebinding import drop_trainers
from fdecode.core.model.steering import Hook, is_idle
from fdecode.core.public import DecodeError, Model

_TYPES = (torch.float32, torch.bfloat16, torch.float16)


class Cast(NamedTuple):
    original: Float[Tensor, "*shape"]
    copy: Float[Tensor, "*shape"]


def checked_dtype(model: Model, dtype: object, *, live: bool) -> torch.dtype | None:
    """The `dtype` that the user gave, or None if it would change nothing. A `live` model's module may yet be cast."""
    if dtype is None:
        return None
    if not isinstance(dtype, torch.dtype) or dtype not in _TYPES:
        raise DecodeError(f"`dtype` must be `torch.bfloat16`, `torch.float16` or `torch.float32`, got {dtype!r:.60}.")
    module, method = cast(nn.Module, model.parts.module), model.parts.method
    if method is not None and method.dtype is dtype:
        return dtype
    refusal = _refusal(model, module)
    if not _new_types(module, dtype) and not (method and (method.bits or method.dtype)):
        return dtype if live and refusal is None and not model.differentiable else None
    if refusal is not None:
        raise DecodeError(refusal)
    return dtype


def _refusal(model: Model, module: nn.Module) -> str | None:
    if model.parts.method is not None:
        return "This model is optimized or quantized already. Give `dtype` with `fd.wrap(module)` instead."
    if not can_run_apart(module):
        return "`dtype` needs a copy of the weights, and these are sharded or offloaded. Leave it out."
    is_rounded = any(each.itemsize < 2 or not each.is_floating_point() for each in module.parameters())
    if is_rounded or getattr(pretrained_in(module), "is_quantized", False):
        return "`dtype` cannot cast quantized weights. Load the module in that type instead."
    return None


def twin_in(
    model: Model, dtype: torch.dtype | None, *, owns: bool = False, calls_hooks: bool = False
) -> tuple[Model, list[Cast]]:
    """The model on a shallow copy in eval mode, and its casts.

    If it `owns` its parameters, all of them are copied. If it `calls_hooks`, those are given the module's own layers.
    """
    module = cast(nn.Module, uncompiled(model.parts.module))
    tensors = dict([*module.named_parameters(), *module.named_buffers()])
    types = {name: each.dtype for name, each in module.named_parameters() if owns}
    types |= {} if dtype is None else _new_types(module, dtype)
    copies = {name: tensors[name].detach().to(kind, copy=True) for name, kind in types.items()}
    copies |= {
        name: nn.Parameter(each, False) for name, each in copies.items() if isinstance(tensors[name], nn.Parameter)
    }
    try:
        twin = with_params(module, copies).eval()
    except DecodeError as error:
        raise DecodeError(f"`dtype` cannot be used: {str(error).partition('cannot be used: ')[2]}") from None
    for layer, copy in zip(module.modules(), twin.modules(), strict=True) if calls_hooks else ():
        for hooks, copied in zip(own_forward_hooks(vars(layer)), own_forward_hooks(vars(copy)), strict=True):
            copied.update({key: partial(_call_hook, layer, hooks, key) for key in hooks if not is_idle(hooks[key])})
    if dtype is not None:  # their mixed precision would choose the type again
        drop_trainers(twin)
    return with_module(model, twin), [Cast(tensors[name], each) for name, each in copies.items()]


def _call_hook(layer: nn.Module, hooks: dict[int, Hook], key: int, _: nn.Module, *arguments: PyTree) -> PyTree:
    """It is looked up now, since a model call wraps the module's hooks to see whether they steer."""
    return hooks[key](layer, *arguments) if key in hooks else None


def _new_types(module: nn.Module, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """By name. Short buffers that no checkpoint holds, such as a RoPE's frequencies, need their precision."""
    module, inner = cast(nn.Module, uncompiled(module)), pretrained_in(module)
    saved = {id(each) for layer in module.modules() for each in persistent_buffers(layer).values()}
    buffers = [(name, each) for name, each in module.named_buffers() if each.ndim > 1 or id(each) in saved]
    lists = ["_keep_in_fp32_modules_strict", *["_keep_in_fp32_modules"] * (dtype is torch.float16)]
    wide = [pattern.replace("*", ".*") for each in lists for pattern in getattr(inner, each, None) or ()]
    types = (
        (name, each, torch.float32 if any(re.search(pattern, name) for pattern in wide) else dtype)
        for name, each in (*module.named_parameters(), *buffers)
    )
    return {name: kind for name, each, kind in types if each.is_floating_point() and each.dtype is not kind}
