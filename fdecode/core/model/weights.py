"""What "the same weights" means within a process, so that a cache is never read by the wrong model."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import starmap
from typing import Any, NamedTuple, Protocol, cast, runtime_checkable

import torch
from torch import nn

from fdecode.core.base.errors import DecodeError
from fdecode.core.base.torch_internals import uncompiled
from fdecode.core.base.tracing import is_traced
from fdecode.core.model import steering
from fdecode.core.model.adapted import adapted_layers, adapts_a_parameter
from fdecode.core.model.code import library_of
from fdecode.core.model.layers import Layers, are_same
from fdecode.core.model.mixing import mixing_layer
from fdecode.core.model.params import is_on_several_ranks
from fdecode.core.model.skeleton import identity_of, outside_vmap, shapes_of, skeleton_of, tensors_among
from fdecode.core.model.updates import Updates, checksum_of
from fdecode.core.model.watcher import NO_READINGS, Readings, Watcher, place_of


class AdapterVersion(NamedTuple):
    tensors: str  # their identity
    updates: Hashable
    scales: int  # a hash


class WeightsVersion(NamedTuple):
    """A model's weights at one moment."""

    identity: str  # which tensors, in which layers. Adapters come and go, so they are not part of it.
    updates: Hashable | None = ()  # of those tensors. None while compiling.
    held: tuple[tuple[str, AdapterVersion], ...] = ()
    adapters: tuple[str, ...] = ()  # those that are on
    switches: int = 0  # a hash of where they act
    hooks: frozenset[steering.HookKey] = frozenset()
    captured: Readings = NO_READINGS  # of what those hooks hold
    settings: Readings = NO_READINGS  # of its buffers, config, attributes and code
    random: str | None = None  # a layer that train mode now makes random
    mixing: str | None = None  # a layer that mixes the tokens of a call
    contents: str | None = None  # a hash of all weights and settings, which only a snapshot can afford
    members: tuple[WeightsVersion, ...] = ()  # of a combined model
    rules: tuple[str, ...] = ()  # which bear on its logits, and not on its cache
    shapes: int | None = None  # a hash of the kinds of its layers, and of its tensors' shapes and devices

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
        if steering.any_steers(self.hooks ^ other.hooks):
            return "a hook that changes activations has been added or removed"
        for hook, name in self.captured.changed(other.captured):
            if steering.any_steers({hook}):
                return f"`{name}` has changed, which a hook that changes activations reads"
        if changed := self.settings.changed(other.settings):
            return f"`{changed[0][1].removesuffix('.keys()')}` has changed"
        is_updated = self.updates != other.updates or len({self.contents, other.contents} - {None}) > 1
        return "they have been updated" if is_updated else None

    def rounded(self, kind: str) -> WeightsVersion:
        """That of a copy whose weights are rounded in some way, which makes it another model."""
        return self._replace(identity=f"{self.identity} at {kind}")

    @property
    def origin(self) -> str:
        """The identity of the weights that it has, or is a rounded copy of."""
        return self.identity.partition(" at ")[0]

    def has_same_code(self, other: WeightsVersion) -> bool:
        """Whether the same operators run on the same tensors, whose values may have been updated."""
        mine, theirs = (
            (each.identity, each.switches, each.hooks, [(name, own.tensors, own.scales) for name, own in each.held])
            for each in (self, other)
        )
        return mine == theirs and (self.settings is other.settings or self.settings.values == other.settings.values)

    def has_shape_of(self, other: WeightsVersion) -> bool:
        """Whether the one's cache has the form that the other reads, whatever their values."""
        if self.members or other.members:
            pairs = zip(self.members, other.members, strict=False)
            return len(self.members) == len(other.members) and all(starmap(WeightsVersion.has_shape_of, pairs))
        return self.identity == other.identity if self.shapes is None else self.shapes == other.shapes

    def matches(self, other: WeightsVersion) -> bool:
        return self.difference(other) is None

    def still_holds(self, now: WeightsVersion) -> bool:
        """Whether a call would give the same `now`. A hook that is new may steer, which only a call can show."""
        if self is now:
            return True
        same_members = all(map(WeightsVersion.still_holds, self.members, now.members))
        return same_members and not self.random and not self.lacks_hooks_of(now) and self.matches(now)

    def gives_same_logits(self, now: WeightsVersion) -> bool:
        return self.rules == now.rules and self.still_holds(now)

    def lacks_hooks_of(self, now: WeightsVersion) -> bool:
        """Whether a hook that could steer is new, or holds other values than it did."""
        changed = {hook for hook, _ in self.captured.changed(now.captured)}
        return steering.any_may_steer({key for key in now.hooks if key in changed or key not in self.hooks})

    def check_lawful(self, *, may_drop_out: bool = False) -> None:
        """Raise if the logits of a row would not follow from its own tokens."""
        if self.mixing is not None:
            remedy = "Set `llm_int8_threshold=0`" if "bitsandbytes" in self.mixing else "Use a layer of another kind"
            raise DecodeError(
                f"The layer {self.mixing} mixes the tokens of a call, so a row's logits would move with its batch and "
                f"its cache. {remedy}."
            )
        if self.random is not None and not may_drop_out:
            raise DecodeError(
                f"The module is in train mode, in which its layer `{self.random}` makes the logits random or dependent "
                "on the batch. Call `.eval()` on it to decode, or set its dropout to 0."
            )


def without_readings(identity: str, **fields: Any) -> WeightsVersion:
    """A version that can be made in a compiled step, where torch 2.11 cannot trace these two as defaults."""
    return WeightsVersion(identity, captured=NO_READINGS, settings=NO_READINGS, **fields)


@runtime_checkable
class Weights(Protocol):
    @property
    def size(self) -> int:
        """In bytes."""
        ...

    def version(self) -> WeightsVersion: ...

    def placement(self) -> Hashable:
        """Their type and device."""

    def checksum(self) -> Hashable | None:
        """Of every value, at about the cost of a decode step. None if the model may read what nobody can check."""

    def watching(self) -> AbstractContextManager[object]:
        """The context for a model call. Afterwards `version` knows which hooks steer, and what is scratch space."""
        ...


@dataclass(frozen=True)
class FixedWeights:
    """Those of a snapshot. Only its hooks can change what it does, since it shares those with the user."""

    fixed: WeightsVersion
    size: int = 0
    placed: Hashable = None
    hooks: steering.Hooks = field(default_factory=steering.Hooks)

    def version(self) -> WeightsVersion:
        keys, captured = self.hooks.read()
        return self.fixed._replace(hooks=keys, captured=captured) if keys else self.fixed

    def placement(self) -> Hashable:
        return self.placed

    def checksum(self) -> Hashable | None:
        return None if self.hooks.read()[0] else ()

    def watching(self) -> AbstractContextManager[object]:
        return self.hooks.watching()


@dataclass(frozen=True)
class CastWeights:
    """Live weights, as a model that computes in another type has them."""

    own: Weights
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return self.own.size

    def version(self) -> WeightsVersion:
        return self.own.version().rounded(name_of(self.dtype))

    def placement(self) -> Hashable:
        return placed_in(self.dtype, self.own.placement())

    def checksum(self) -> Hashable | None:
        return self.own.checksum()

    def watching(self) -> AbstractContextManager[object]:
        return self.own.watching()


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def placed_in(dtype: torch.dtype, placement: Hashable) -> Hashable:
    return tuple((dtype, device) for _, device in cast(tuple[tuple[object, object], ...], placement))


class FunctionWeights:
    """Those of a bare function, as far as its closure and the globals that it names show them."""

    size = 0

    def __init__(self, function: object) -> None:
        self.function, self.watcher = function, Watcher(None, {place_of(function): function})
        self.identity = identity_of([getattr(function, "__self__", function)])
        self.latest = WeightsVersion(self.identity, settings=self.watcher.readings)

    def __reduce__(self) -> tuple[object, ...]:
        return FunctionWeights, (self.function,)

    def version(self) -> WeightsVersion:
        if torch.compiler.is_compiling():
            return without_readings(self.identity, updates=None)
        settings, random = self.watcher.read(), self.watcher.random_layer()
        if settings is not self.latest.settings or random != self.latest.random:
            self.latest = WeightsVersion(self.identity, settings=settings, random=random)
        return self.latest

    def placement(self) -> Hashable:
        return None

    def checksum(self) -> Hashable | None:
        return None

    def watching(self) -> AbstractContextManager[object]:
        return nullcontext() if torch.compiler.is_compiling() else self.watcher


class _Survey:
    """All that needs a walk over the module. It is made anew when a layer or a parameter has been replaced."""

    def __init__(self, module: nn.Module, method: object, *, spot_checks: bool) -> None:
        self.layers, skeleton = Layers(module), list(skeleton_of(module))
        self.parameters, self.adapted = self.layers.parameters(), list(adapted_layers(self.layers.layers))
        self.identity = identity_of(skeleton if self.parameters else [module, *skeleton])
        self.shapes = shapes_of(skeleton) if self.parameters else None
        # A LoRA on a parameter sets that to itself in each call, which torch counts.
        reset = {id(cast(Any, each).get_param()) for each in self.layers.layers if adapts_a_parameter(each)}
        self.updates = Updates(tensors_among(skeleton), spot_checks=spot_checks, uncounted=reset)
        self.hooks = steering.Hooks(self.layers)
        self.settings = Watcher(self.layers, {place_of(method): method} if method else {}, self.layers.layers)
        self.mixing: dict[Hashable, str | None] = {}  # the latest verdicts, since adapters are switched to and fro
        self.adapters: dict[str, tuple[str, Updates]] = {}
        for name in sorted({name for layer in self.adapted for name in layer.held}):
            tensors = tensors_among(each for layer in self.adapted for each in layer.held.get(name, ()))
            self.adapters[name] = identity_of(tensors), Updates(tensors, spot_checks=spot_checks)

    def version(self) -> WeightsVersion:
        held = tuple((name, self._reading_of(name)) for name in self.adapters)
        acting = tuple(how for layer in self.adapted for how in layer.acting())
        on, hooks, settings = tuple(sorted(dict(acting))), self.hooks.read(), self.settings.read()
        updates, switches = self.updates.read(), hash(acting)
        if (switches, settings) not in self.mixing and not is_traced():
            self.mixing = dict(list(self.mixing.items())[-7:]) | {(switches, settings): mixing_layer(self.layers)}
        random, mixing = self.settings.random_layer(), self.mixing.get((switches, settings))
        return WeightsVersion(
            self.identity, updates, held, on, switches, *hooks, settings, random, mixing, shapes=self.shapes
        )

    def _reading_of(self, adapter: str) -> AdapterVersion:
        identity, updates = self.adapters[adapter]
        scales = tuple(layer.scale(adapter) for layer in self.adapted if adapter in layer.held)
        return AdapterVersion(identity, updates.read(), hash(scales))


class LiveWeights:
    """Those of a module, which may be trained or rebuilt at any time. `method` is called in place of its `forward`."""

    def __init__(self, module: nn.Module, method: object = None) -> None:
        self.module, self.method = module, method
        self.size = sum(each.numel() * each.element_size() for each in map(outside_vmap, module.parameters()))
        # Sharding puts other tensors in the parameters' places around every call.
        self.is_sharded = is_on_several_ranks(module)
        self.survey = _Survey(module, method, spot_checks=not self.is_sharded)

    def __reduce__(self) -> tuple[object, ...]:
        return LiveWeights, (self.module, self.method)

    def version(self) -> WeightsVersion:
        survey = self.survey
        if torch.compiler.is_compiling():
            return without_readings(survey.identity, updates=None, random=survey.settings.random_layer())
        layers = survey.layers
        if not layers.is_current() or not (self.is_sharded or are_same(layers.parameters(), survey.parameters)):
            self.survey = survey = _Survey(self.module, self.method, spot_checks=not self.is_sharded)
        return survey.version()

    def placement(self) -> Hashable:
        return tuple((each.dtype, each.device) for each in self.survey.updates.parameters[:1])

    def checksum(self) -> Hashable | None:
        layers = self.survey.layers
        forwards = (own["forward"] for own in layers.attributes if "forward" in own)
        is_patched = not all(library_of(getattr(each, "func", getattr(each, "__func__", each))) for each in forwards)
        if self.is_sharded or is_patched or self.survey.hooks.read()[0]:
            return None
        return checksum_of([*self.module.parameters(), *self.survey.settings.tensors])

    def watching(self) -> AbstractContextManager[object]:
        if torch.compiler.is_compiling():
            return nullcontext()
        survey = self.survey
        return _both(survey.settings, survey.hooks.watching()) if survey.hooks.keys else survey.settings


@contextmanager
def _both(outer: AbstractContextManager[object], inner: AbstractContextManager[object]) -> Iterator[None]:
    with outer, inner:
        yield


def weights_of(owner: object) -> Weights:
    """The weights of a module, of a module's method, or of any other callable."""
    module, method = uncompiled(getattr(owner, "__self__", owner)), getattr(owner, "__func__", None)
    return LiveWeights(module, method) if isinstance(module, nn.Module) else FunctionWeights(owner)
