"""All that decides what a module computes, but for the values of its weights."""

import functools
import hashlib
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from fdecode.core.base.pytrees import Tensors

_BOOKKEEPING = frozenset(vars(nn.Module()))


def facts_of(module: nn.Module, ignored: frozenset[str]) -> Iterator[object]:
    """The code and the settings of each layer, less the `ignored` names. They are the same in every process."""
    ignored |= _BOOKKEEPING
    for path, layer in module.named_modules():
        yield path, [(kind.__qualname__, source_digest(kind.__module__)) for kind in type(layer).__mro__]
        yield _plain(vars(layer), ignored)
    yield [
        (name, _plain(tensor, ignored), tensor.is_contiguous() or tensor.stride())
        for name, tensor in tensors_of(module).items()
    ]


def tensors_of(module: nn.Module) -> Tensors:
    return dict([*module.named_parameters(), *module.named_buffers()])


@functools.cache
def source_digest(module_name: str) -> str | None:
    file = getattr(sys.modules.get(module_name), "__file__", None)
    return hashlib.sha256(Path(file).read_bytes()).hexdigest() if file and Path(file).is_file() else None


def _plain(value: object, ignored: frozenset[str]) -> object:
    """The value without what differs between processes: addresses, and the order of sets."""
    if value is None or isinstance(value, bool | int | float | str | slice | torch.dtype):
        return value
    if isinstance(value, Tensor):
        return tuple(value.shape), value.dtype, value.device.type
    if isinstance(value, dict):
        return {str(name): _plain(value[name], ignored) for name in sorted(value.keys() - ignored, key=str)}
    if isinstance(value, list | tuple):
        return [_plain(each, ignored) for each in value]
    if isinstance(value, set | frozenset):
        return sorted(repr(_plain(each, ignored)) for each in value)
    if hasattr(value, "to_dict"):  # a configuration
        return _plain(vars(value), ignored)
    return value.__qualname__ if inspect.isroutine(value) else type(value).__qualname__
