"""What "the same weights" means within a process, so that a cache is never read by the wrong model."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import nn

from fdecode.core.base.torch_internals import is_sharded, uncompiled
from fdecode.core.model import steering
from fdecode.core.model.adapted import adapted_layers
from fdecode.core.model.layers import Layers, are_same
from fdecode.core.model.skeleton import identity_of, outside_vmap, skeleton_of, tensors_among
from fdecode.core.model.updates import Updates


class WeightsVersion(NamedTuple):
    """A model's weights at one moment."""

    identity: str  # which tensors, in which layers. Adapters come and go, so they are not part of it.
    updates: Hashable | None = ()  # of those tensors. None while compiling.
    held: tuple[tuple[str, Hashable], ...] = ()  # for each adapter, its tensors, their updates and its scales
    adapters: tuple[str, ...] = ()  # those that are on
    switches: int = 0  # a hash of where they act
    hooks: frozenset[steering.HookKey] = frozenset()
    contents: str | None = None  # a hash of all weights and settings, which only a snapshot can afford
    members: tuple[WeightsVersion, ...] = ()  # of a combined model
    rules: tuple[str, ...] = ()  # which bear on its logits, and not on its cache

    def difference(self, other: WeightsVersion) -> str | None:
        """Why what was computed under one version is not good under the other, or None if it is."""
        if self.identity != other.identity:
            return "they are other tensors or layers"
        if self.members:
            return next(filter(None, map(WeightsVersion.difference, self.members, other.members)), None)
        if self.updates is None or other.updates is None or self == other:
            return None
        if self.switches != other.switches:
            return "an adapter has been switched or merged"
        theirs = dict(other.held)
        if any(theirs[name] != own for name, own in self.held if name in theirs):
            return "an adapter has been updated, scaled or replaced"
        if self._steers_beyond(other) or other._steers_beyond(self):
            return "a hook that changes activations has been added or removed"
        is_updated = self.updates != other.updates or len({self.contents, other.contents} - {None}) > 1
        return "they have been updated" if is_updated else None

    def _steers_beyond(self, other: WeightsVersion) -> bool:
        """A snapshot's hooks run unwatched, so any of them may steer."""
        own = self.hooks - other.hooks
        return steering.any_steers(own) if self.contents is None else bool(own)

    def matches(self, other: WeightsVersion) -> bool:
        return self.difference(other) is None


@runtime_checkable
class Weights(Protocol):
    @property
    def size(self) -> int:
        """In bytes."""
        ...

    def version(self) -> WeightsVersion: ...

    def placement(self) -> Hashable:
        """Their type and device."""

    def watching_hooks(self) -> AbstractContextManager[object]:
        """The context for a model call, after which `version` knows which hooks steer."""
        ...


@dataclass(frozen=True)
class FixedWeights:
    """Those of a snapshot, or of a bare function, which stands for its own."""

    fixed: WeightsVersion
    size: int = 0
    placed: Hashable = None

    def version(self) -> WeightsVersion:
        return self.fixed

    def placement(self) -> Hashable:
        return self.placed

    def watching_hooks(self) -> AbstractContextManager[object]:
        return nullcontext()


class _Survey:
    """All that needs a walk over the module. It is made anew when a layer or a parameter has been replaced."""

    def __init__(self, module: nn.Module, *, spot_checks: bool) -> None:
        self.layers, skeleton = Layers(module), list(skeleton_of(module))
        self.parameters, self.adapted = self.layers.parameters(), list(adapted_layers(self.layers.layers))
        self.identity = identity_of(skeleton if self.parameters else [module, *skeleton])
        self.updates = Updates(tensors_among(skeleton), spot_checks=spot_checks)
        self.adapters: dict[str, tuple[str, Updates]] = {}
        for name in sorted({name for layer in self.adapted for name in layer.held}):
            tensors = tensors_among(each for layer in self.adapted for each in layer.held.get(name, ()))
            self.adapters[name] = identity_of(tensors), Updates(tensors, spot_checks=spot_checks)

    def version(self) -> WeightsVersion:
        held = tuple((name, self._reading_of(name)) for name in self.adapters)
        acting = tuple(how for layer in self.adapted for how in layer.acting())
        on, hooks = tuple(sorted(dict(acting))), steering.hooks_on(self.layers)
        return WeightsVersion(self.identity, self.updates.read(), held, on, hash(acting), hooks)

    def _reading_of(self, adapter: str) -> Hashable:
        identity, updates = self.adapters[adapter]
        scales = tuple(layer.scale(adapter) for layer in self.adapted if adapter in layer.held)
        return identity, updates.read(), hash(scales)


class LiveWeights:
    """Those of a module, which may be trained or rebuilt at any time."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.size = sum(each.numel() * each.element_size() for each in map(outside_vmap, module.parameters()))
        # Sharding puts other tensors in the parameters' places around every call.
        self.is_sharded = is_sharded(module) or any(hasattr(each, "device_mesh") for each in module.parameters())
        self.survey = _Survey(module, spot_checks=not self.is_sharded)

    def __reduce__(self) -> tuple[object, ...]:
        return LiveWeights, (self.module,)

    def version(self) -> WeightsVersion:
        survey = self.survey
        if torch.compiler.is_compiling():
            return WeightsVersion(survey.identity, None)
        layers = survey.layers
        if not layers.is_current() or not (self.is_sharded or are_same(layers.parameters(), survey.parameters)):
            self.survey = survey = _Survey(self.module, spot_checks=not self.is_sharded)
        return survey.version()

    def placement(self) -> Hashable:
        return tuple((each.dtype, each.device) for each in self.survey.updates.parameters[:1])

    def watching_hooks(self) -> AbstractContextManager[object]:
        layers = self.survey.layers
        return nullcontext() if torch.compiler.is_compiling() or layers.is_compiled() else steering.watching(layers)


def weights_of(owner: object) -> Weights:
    """The weights of a module, of a module's method, or of any other callable."""
    owner = uncompiled(getattr(owner, "__self__", owner))
    return LiveWeights(owner) if isinstance(owner, nn.Module) else FixedWeights(WeightsVersion(identity_of([owner])))
