"""All that decides what a module computes, but for the values of its weights."""

from __future__ import annotations

import functools
import hashlib
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn

_BOOKKEEPING = frozenset(vars(nn.Module()))


def facts_of(module: nn.Module) -> Iterator[object]:
    """The code and the settings of each layer. They are the same in every process."""
    for path, layer in module.named_modules():
        yield path, [(kind.__qualname__, source_digest(kind.__module__)) for kind in type(layer).__mro__]
        yield _plain({name: value for name, value in vars(layer).items() if name not in _BOOKKEEPING})
    yield [(name, _plain(tensor), tensor.stride()) for name, tensor in tensors_of(module).items()]


def tensors_of(module: nn.Module) -> dict[str, Any]:
    return dict([*module.named_parameters(), *module.named_buffers()])


@functools.cache
def source_digest(module_name: str) -> str | None:
    file = getattr(sys.modules.get(module_name), "__file__", None)
    return hashlib.sha256(Path(file).read_bytes()).hexdigest() if file and Path(file).is_file() else None


def _plain(value: Any) -> object:
    """The value without what differs between processes: addresses, and the order of sets."""
    if value is None or isinstance(value, bool | int | float | str | slice):
        return value
    if isinstance(value, Tensor):
        return tuple(value.shape), str(value.dtype), value.device.type
    if isinstance(value, dict):
        return {str(name): _plain(each) for name, each in sorted(value.items(), key=lambda item: str(item[0]))}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, set | frozenset):
        return sorted(repr(_plain(each)) for each in value)
    if hasattr(value, "to_dict"):  # a configuration
        return _plain(vars(value))
    return value.__qualname__ if inspect.isroutine(value) else type(value).__qualname__
