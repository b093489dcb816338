"""Tell one set of weights from another, so that a cache is never read by the wrong model."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Shaped
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fdecode.core.base.torch_internals import is_transformed, is_vmapped, unwrap, update_count

_serials = WeakIdKeyDictionary()  # unlike `id`, a serial number is never used twice
_counter = itertools.count()
_lock = threading.Lock()


class WeightsVersion(NamedTuple):
    """Which tensors, how many in-place updates they have had, and which adapters are on."""

    identity: str
    updates: int | None  # None while compiling, which cannot tell
    adapters: str = ""

    def matches(self, other: WeightsVersion) -> bool:
        return self.identity == other.identity if self.updates is None or other.updates is None else self == other


@dataclass(frozen=True, eq=False)
class Weights:
    identity: str
    watched: tuple[Shaped[Tensor, "..."], ...] = ()
    earlier_updates: int = 0
    size: int = 0  # in bytes
    adapters: Callable[[], str] = str

    def version(self) -> WeightsVersion:
        if torch.compiler.is_compiling():
            return WeightsVersion(self.identity, None)
        updates = self.earlier_updates + sum(map(update_count, self.watched))
        return WeightsVersion(self.identity, updates, self.adapters())

    def frozen(self) -> Weights:
        """The identity for a snapshot: it keeps today's version when the original tensors are updated."""
        _, updates, adapters = self.version()
        return Weights(self.identity, earlier_updates=updates or 0, size=self.size, adapters=partial(str, adapters))


def weights_of(owner: object) -> Weights:
    """The weights of a module, of a module's method, or of any other callable (which stands for its own)."""
    owner = getattr(owner, "__self__", owner)
    parts = [_outside_vmap(each) for each in owner.parameters()] if isinstance(owner, nn.Module) else []
    watched = tuple(part for part in parts if isinstance(part, Tensor) and not part.is_inference())
    size = sum(part.numel() * part.element_size() for part in parts if isinstance(part, Tensor))
    with _lock:
        return Weights(f"{hash(tuple(_identity(part) for part in parts or [owner])):x}", watched, size=size)


def _outside_vmap(part: object) -> object:
    """The tensor inside `vmap`'s wrappers, which are new in each call although the weights are the same."""
    while isinstance(part, Tensor) and is_vmapped(part):
        part = unwrap(part)
    return part


def _identity(part: object) -> object:
    """A key that is equal for two views of the same memory, and differs for all else."""
    if isinstance(part, Tensor) and type(part) in (Tensor, nn.Parameter) and not is_transformed(part):
        return _serial(part.untyped_storage()), part.storage_offset(), part.shape, part.stride()
    return _serial(part)


def _serial(part: object) -> int:
    try:
        return _serials.setdefault(part, next(_counter))  # pyright: ignore[reportReturnType]
    except TypeError:  # it takes no weak reference
        return next(_counter)
