"""Look over a module's layers before a call, and call it with other settings, without changing it.

A twin is a shallow copy of some layers and of those that hold them. It is made for one call, so it is never stale.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from itertools import chain, compress, repeat
from operator import contains
from typing import TypeVar

from torch import nn

from fdecode.core.base.torch_internals import hooks_in, registries
from fdecode.core.model.layers import Layers
from fdecode.core.model.steering import is_idle

T = TypeVar("T")


def shallow(original: T, changes: Mapping[str, object]) -> T:
    copy = object.__new__(type(original))
    object.__setattr__(copy, "__dict__", {**vars(original), **changes})
    return copy


class Survey(Layers):
    """A module's layers as they were, and the ways to those that twins change."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.kinds = tuple(map(type, self.layers))
        self.ways: dict[object, list[tuple[nn.Module, bool, dict[str, nn.Module]]]] = {}

    def is_watched(self) -> bool:
        """Whether a layer has a hook, a replaced `forward` or `torch.compile`."""
        replaced = compress(self.attributes, map(contains, self.attributes, repeat("forward")))
        if self.is_compiled() or not all(_is_tensor_parallel(each["forward"]) for each in replaced):
            return True
        kinds = list(chain.from_iterable(map(hooks_in, self.attributes)))
        return not all(is_idle(hook) for hooks in compress(kinds, kinds) for hook in hooks.values())

    def twin(
        self, chosen: Callable[[nn.Module], bool], changes: Callable[[nn.Module], Mapping[str, object]]
    ) -> nn.Module:
        """The module, with `changes` to the attributes of the `chosen` layers. The choice is made once."""
        if chosen not in self.ways:
            self.ways[chosen] = list(_ways_to(self.layers[0], chosen))
        twins: dict[nn.Module, nn.Module] = {}
        for layer, is_chosen, children in self.ways[chosen]:
            own = dict(changes(layer)) if is_chosen else {}
            if children:
                own["_modules"] = registries(layer)[2] | {name: twins[child] for name, child in children.items()}
            twins[layer] = shallow(layer, own)
        return twins.get(self.layers[0], self.layers[0])


class Surveyor:
    """Keeps a module's survey, and makes it anew when a layer has been replaced."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.latest = module, Survey(module)

    def is_watched(self) -> bool:
        """Whether anyone could see how the module is called. This is asked before each call, and renews `latest`."""
        if not self.latest.is_current():
            self.latest = Survey(self.module)
        return self.latest.is_watched()

    def __reduce__(self) -> tuple[object, ...]:
        return Surveyor, (self.module,)


def _is_tensor_parallel(forward: object) -> bool:
    """transformers' own wrapper only splits and gathers each token's features, so the layout is nothing to it."""
    return getattr(forward, "__module__", None) == "transformers.distributed.tensor_parallel"


def _ways_to(
    layer: nn.Module, chosen: Callable[[nn.Module], bool]
) -> Iterable[tuple[nn.Module, bool, dict[str, nn.Module]]]:
    """Each layer that is chosen or holds one that is, after those that it holds."""
    children = {}
    for name, child in registries(layer)[2].items():
        if child is not None and (ways := list(_ways_to(child, chosen))):
            children[name] = child
            yield from ways
    if children or chosen(layer):
        yield layer, chosen(layer), children
