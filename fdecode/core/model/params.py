"""A module as a function of its parameters.

`torch.func.functional_call` swaps tensors into the module while it runs, which two threads cannot share. This binds
them into a shallow copy of the module tree instead.
"""

import copy
import types
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from fdecode.core.base.errors import DecodeError, check_names
from fdecode.core.base.torch_internals import registries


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
    return _shallow_copy(module, replacements)


def _shallow_copy(layer: nn.Module, replacements: dict[int, Any]) -> nn.Module:
    if id(layer) in replacements:  # a layer that is used in two places
        return replacements[id(layer)]
    replacements[id(layer)] = clone = object.__new__(type(layer))
    for name, value in vars(layer).items():
        if isinstance(value, types.MethodType) and value.__self__ is layer:
            value = types.MethodType(value.__func__, clone)
        vars(clone)[name] = copy.copy(value) if isinstance(value, dict | set | list) else value
    parameters, buffers, children = registries(clone)
    for tensors in (parameters, buffers):
        tensors.update({name: replacements.get(id(tensor), tensor) for name, tensor in tensors.items()})
    children.update({name: _shallow_copy(child, replacements) for name, child in children.items() if child is not None})
    return clone
