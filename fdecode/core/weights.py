"""Tell one set of weights from another, so that a cache is never read by the wrong model."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._C import _functorch  # pyright: ignore[reportAttributeAccessIssue]
from torch.utils.weak import WeakIdKeyDictionary

_serials = WeakIdKeyDictionary()  # unlike `id`, a serial number is never used twice
_counter = itertools.count()
_lock = threading.Lock()


class Stamp(NamedTuple):
    """Which tensors, and how many in-place updates they have had (None while compiling, which cannot tell)."""

    identity: str
    version: int | None

    def matches(self, other: Stamp) -> bool:
        if self.identity != other.identity:
            return False
        return self.version is None or other.version is None or self.version == other.version


@dataclass(frozen=True, eq=False)
class Weights:
    identity: str
    watched: tuple[Any, ...] = ()
    base_version: int = 0
    size: int = 0  # in bytes

    def stamp(self) -> Stamp:
        if torch.compiler.is_compiling():
            return Stamp(self.identity, None)
        return Stamp(self.identity, self.base_version + sum([tensor._version for tensor in self.watched]))

    def frozen(self) -> Weights:
        """For a snapshot: the same weights as now, whatever happens to the originals."""
        return Weights(self.identity, base_version=self.stamp().version or 0, size=self.size)


def weights_of(owner: object) -> Weights:
    """The weights of a module, of a module's method, or of any other callable (which stands for its own)."""
    owner = getattr(owner, "__self__", owner)
    parameters = list(owner.parameters()) if isinstance(owner, nn.Module) else []
    return weights_from(parameters or [owner])


def weights_from(parts: Iterable[object]) -> Weights:
    parts = [_outside_vmap(part) for part in parts]
    watched = tuple(part for part in parts if isinstance(part, Tensor) and not part.is_inference())
    size = sum(part.numel() * part.element_size() for part in parts if isinstance(part, Tensor))
    with _lock:
        return Weights(f"{hash(tuple(_identity(part) for part in parts)):x}", watched, size=size)


def _outside_vmap(part: object) -> object:
    """Each call of `vmap` wraps the same stacked weights anew."""
    while isinstance(part, Tensor) and _functorch.is_batchedtensor(part):
        part = _functorch.get_unwrapped(part)
    return part


def _identity(part: object) -> object:
    """Views of the same memory are the same weights."""
    if (
        isinstance(part, Tensor)
        and type(part) in (Tensor, nn.Parameter)
        and not _functorch.is_functorch_wrapped_tensor(part)
    ):
        return _serial(part.untyped_storage()), part.storage_offset(), part.shape, part.stride()
    return _serial(part)


def _serial(part: object) -> int:
    try:
        return _serials.setdefault(part, next(_counter))  # pyright: ignore[reportReturnType]
    except TypeError:  # it takes no weak reference
        return next(_counter)
