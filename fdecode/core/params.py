"""A module as a function of its parameters.

`torch.func.functional_call` swaps tensors into the module while it runs, which two threads cannot share. This binds
them into a shallow copy of the module tree instead.
"""

from __future__ import annotations

import copy
import types
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from fdecode.core.errors import DecodeError
from fdecode.core.start import check_names


def with_params(module: object, params: Mapping[str, Any]) -> nn.Module:
    """A twin of `module` that shares all its tensors but the given ones. Tied weights stay tied."""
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
    return _twin(module, replacements)


def _twin(layer: nn.Module, replacements: dict[int, Any]) -> nn.Module:
    if id(layer) in replacements:  # a layer that is used in two places
        return replacements[id(layer)]
    replacements[id(layer)] = twin = object.__new__(type(layer))
    for name, value in vars(layer).items():
        if isinstance(value, types.MethodType) and value.__self__ is layer:
            value = types.MethodType(value.__func__, twin)
        vars(twin)[name] = copy.copy(value) if isinstance(value, dict | set | list) else value
    for tensors in (twin._parameters, twin._buffers):
        tensors.update({name: replacements.get(id(tensor), tensor) for name, tensor in tensors.items()})
    twin._modules.update(
        {name: _twin(child, replacements) for name, child in layer._modules.items() if child is not None}
    )
    return twin
