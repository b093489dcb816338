"""Notice changes to what a model reads besides its parameters.

A walk lists the places where that is kept, and takes a reading of each. Until something changes, a step only checks
that each place holds the same object as before, which needs no Python loop.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping

from torch import nn

from fdecode.core.model.layers import Layers
from fdecode.core.model.places import Place, Walk
from fdecode.core.model.updates import Updates


class Readings:
    """The value of each place at one moment. A place that only one of two readings has is no difference."""

    def __init__(self, values: dict[Place, Hashable]) -> None:
        self.values = values

    def changed(self, other: Readings) -> list[Place]:
        theirs = other.values
        if self is other:
            return []
        return [
            place for place, own in self.values.items() if (new := theirs.get(place, own)) is not own and new != own
        ]

    def __deepcopy__(self, memo: object) -> Readings:
        return self


NO_READINGS = Readings({})


class Watcher:
    """Reads a module's `layers` and some other `values`, such as hooks, again and again.

    What a model call changes is no change to the model. If it does so twice, or adds to a counter or a list, that
    place is its scratch space, and is left out from then on.
    """

    def __init__(self, layers: Layers | None, values: Mapping[Place, object], own: Collection[nn.Module] = ()) -> None:
        self.layers, self.values, self.own = layers, values, own
        self.written: set[Place] = set()
        self.scratch: set[Place] = set()
        self.readings = Readings(self._walk())

    def __reduce__(self) -> tuple[object, ...]:
        return Watcher, (self.layers, self.values, self.own)

    def read(self) -> Readings:
        if not self._is_current():
            self.readings = Readings(self._walk())
        return self.readings

    def random_layer(self) -> str | None:
        """One that train mode now makes random."""
        return next((path for path, layer in self.random_layers.items() if layer.training), None)

    def __enter__(self) -> None:
        """A model call begins."""

    def __exit__(self, *_: object) -> None:
        if not self._is_current():
            before, after = self.readings, Readings(self._walk())
            for place in before.changed(after):
                is_scratch = place in self.written or _is_tally(before.values[place], after.values[place])
                (self.scratch if is_scratch else self.written).add(place)
            self.readings.values = self._walk()  # in place, since the cache of that call has these readings

    def _is_current(self) -> bool:
        held, updates, reading = self.latest
        return held.are_unchanged() and (updates is None or updates.read() == reading)

    def _walk(self) -> dict[Place, Hashable]:
        walk = Walk(self.own, self.scratch)
        if self.layers is not None:
            walk.layers(self.layers)
        for place, value in self.values.items():
            walk.visit(place, value)
        walk.finish()
        updates = Updates(walk.tensors, spot_checks=True) if walk.tensors else None
        self.latest = walk.held, updates, updates and updates.read()
        sets_mode = self.layers is None and "eval" in walk.named  # a function that calls `module.eval()` itself
        self.random_layers, self.tensors = {} if sets_mode else walk.random_layers, walk.tensors
        return walk.values


def _is_tally(before: Hashable, after: Hashable) -> bool:
    """Whether the readings are those of a number, a list's length or a dict's keys, which a call has added to."""
    return type(before) is type(after) and type(after) in (int, float, frozenset)


def place_of(function: object, owner: Hashable = None) -> Place:
    return owner, getattr(function, "__name__", type(function).__name__)
