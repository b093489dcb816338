"""A module as a function of its parameters.

`torch.func.functional_call` swaps tensors into the module while it runs, which two threads cannot share. This binds
them into a shallow copy of the module tree instead.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from jaxtyping import Shaped
from torch import Tensor, nn

from fdecode.core.base.errors import DecodeError, check_names
from fdecode.core.base.torch_internals import COMPILED, hooks_in, is_sharded, registries, uncompiled
from fdecode.core.model.rebinding import rebind, rebound
from fdecode.core.model.updates import is_plain


def with_params(module: object, params: Mapping[str, object]) -> nn.Module:
    """A shallow copy of `module` that shares all its tensors but the given ones. Tied weights stay tied."""
    if not isinstance(module, nn.Module):
        raise DecodeError(f"`params` needs an `nn.Module`, got a {type(module).__name__}.")
    own = dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])
    check_names(params, own, "a key of `params` that this module has")
    for name, tensor in params.items():
        if not isinstance(tensor, Tensor) or tensor.shape != own[name].shape:
            found = list(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
            raise DecodeError(f"`params[{name!r}]` must be a tensor of shape {list(own[name].shape)}, got {found}.")
    replacements: dict[int, Any] = {}
    for name, tensor in params.items():
        if replacements.setdefault(id(own[name]), tensor) is not tensor:
            raise DecodeError(f"`params[{name!r}]` is tied to another entry, but is given a different tensor.")
    if params:
        _check_bindable(module, own, params)
    clone = _shallow_copy(module, replacements)
    rebind(clone.modules(), replacements)
    return clone


def unwatched(module: nn.Module) -> nn.Module:
    """A shallow copy for a trial: in eval mode, with no hooks, and not compiled.

    Weights that are all 0, as a new adapter's are, get small values: once they are trained, their layer will act.
    """
    copy = with_params(uncompiled(module), {})
    for layer in copy.modules():  # which goes on into the children as they are by then
        parameters, _, children = registries(layer)
        parameters.update({name: _not_zero(each) for name, each in parameters.items()})
        children.update({name: uncompiled(child) for name, child in children.items()})
        vars(layer).pop(COMPILED, None)
        for hooks in hooks_in(vars(layer)):
            hooks.clear()
        layer.training = False
    return copy


def _not_zero(weight: Shaped[Tensor, "..."] | None) -> Shaped[Tensor, "..."] | None:
    if weight is None or not is_plain(weight) or not weight.is_floating_point() or weight.element_size() < 2:
        return weight
    if not weight.numel() or weight.flatten()[:64].any() or weight.any():  # the first few usually tell
        return weight
    values = torch.randn(weight.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return nn.Parameter((values / torch.atleast_2d(values).shape[-1] ** 0.5).to(weight), requires_grad=False)


def is_on_several_ranks(module: nn.Module) -> bool:
    """Whether its weights are sharded, or split for tensor parallelism."""
    return is_sharded(module) or any(hasattr(each, "device_mesh") for each in module.parameters())


def can_run_apart(module: nn.Module) -> bool:
    """Whether this process has all its weights at hand, so that a copy can run with no other rank and no hook."""
    return not is_on_several_ranks(module) and not any(each.is_meta for each in module.parameters())


def _check_bindable(module: nn.Module, own: Mapping[str, Shaped[Tensor, "..."]], params: Mapping[str, object]) -> None:
    for path, layer in module.named_modules():
        if "forward" not in vars(layer):
            continue
        inside = [name for name in params if not path or name.startswith(f"{path}.")]
        if "_hf_hook" in vars(layer) and (offloaded := [name for name in inside if own[name].is_meta]):
            raise DecodeError(f"`params[{offloaded[0]!r}]` cannot be used: accelerate loads that weight in each call.")
        forwards = [vars(layer)[name] for name in ("forward", "_old_forward") if name in vars(layer)]
        if inside and any(rebound(forward, {id(layer): nn.Module()}) is forward for forward in forwards):
            raise DecodeError(
                f"`params[{inside[0]!r}]` cannot be used: the `forward` of {path or 'the module'} has been replaced, "
                "and would still read the module's own weights. Make it a method, or use a hook."
            )


def _shallow_copy(layer: nn.Module, replacements: dict[int, Any]) -> nn.Module:
    if id(layer) in replacements:  # a layer that is used in two places
        return replacements[id(layer)]
    replacements[id(layer)] = clone = object.__new__(type(layer))
    for name, value in vars(layer).items():
        vars(clone)[name] = copy.copy(value) if isinstance(value, dict | set | list) else value
    parameters, buffers, children = registries(clone)
    for tensors in (parameters, buffers):
        tensors.update({name: replacements.get(id(tensor), tensor) for name, tensor in tensors.items()})
    children.update({name: _shallow_copy(child, replacements) for name, child in children.items() if child is not None})
    return clone
