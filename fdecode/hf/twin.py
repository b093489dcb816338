"""Look over a module's layers before a call, and call it with other settings, without changing it.

A twin is a shallow copy of some layers and of those that hold them. It is made for one call, so it is never stale.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from itertools import chain, repeat
from operator import contains
from typing import NamedTuple, TypeAlias, TypeVar

from torch import nn

from fdecode.core.base.torch_internals import HOOKS, PyTree, hooks_in, is_sharding_hook, registries, uncompiled
from fdecode.core.model.layers import Layers
from fdecode.core.model.params import with_params
from fdecode.core.model.rebinding import is_trainers, rebind, rebound
from fdecode.core.model.steering import Hook, is_idle

T = TypeVar("T")

_INTERCEPT = "fdecode_intercept"
_Way: TypeAlias = tuple[nn.Module, bool, dict[str, nn.Module]]  # a layer, whether it is chosen, and the ways below it


def shallow(original: T, changes: Mapping[str, object]) -> T:
    own = {**vars(original), **changes}
    copy = object.__new__(own.pop("__class__", type(original)))
    object.__setattr__(copy, "__dict__", own)
    return copy


def intercepted(layer: nn.Module, intercept: Callable[..., PyTree]) -> dict[str, object]:
    """The changes that make a twin's calls go to `intercept(layer, call, *arguments, **named)`.

    `call` runs the layer with its hooks and any replaced `forward`.
    """
    return {"__class__": _intercepting(type(layer)), _INTERCEPT: intercept}


@functools.cache
def _intercepting(kind: type[nn.Module]) -> type[nn.Module]:
    def call(layer: nn.Module, /, *arguments: PyTree, **named: PyTree) -> PyTree:
        return getattr(layer, _INTERCEPT)(layer, functools.partial(kind.__call__, layer), *arguments, **named)

    return type(kind.__name__, (kind,), {"__call__": call, "__module__": kind.__module__})


def change(layer: nn.Module, changes: Mapping[str, object]) -> None:
    """Make the changes in a layer that is a copy already."""
    for name, value in changes.items():
        object.__setattr__(layer, name, value)


class Addition(NamedTuple):
    """A hook or a replaced `forward`, which can see how its layer is called."""

    path: str
    layer: nn.Module
    forward: object  # None for a hook

    def is_trainers(self) -> bool:
        if self.forward is not None:
            return is_trainers(self.forward, self.layer)
        return all(
            is_idle(each) or is_sharding_hook(each) for kind in hooks_in(vars(self.layer)) for each in kind.values()
        )

    def __str__(self) -> str:
        what = "a hook" if self.forward is None else "a replaced `forward`"
        return f"{what} on {f'`{self.path}`' if self.path else 'the module itself'}"


class Survey(Layers):
    """A module's layers as they were, and the ways to those that twins change."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.kinds = tuple(map(type, self.layers))
        self.ways: dict[object, list[_Way]] = {}

    def additions(self) -> list[Addition]:
        """Those that its layers have now. Mostly there are none, which is quick to see."""
        hooks = chain.from_iterable(map(hooks_in, self.attributes))
        if not any(map(contains, self.attributes, repeat("forward"))) and not any(hooks):
            return []
        found = []
        for path, layer, own in zip(self.paths, self.layers, self.attributes, strict=True):
            if "forward" in own and not is_tensor_parallel(own["forward"]):
                found.append(Addition(path, layer, own["forward"]))
            if any(kinds := hooks_in(own)) and not all(is_idle(hook) for kind in kinds for hook in kind.values()):
                found.append(Addition(path, layer, None))
        return found

    def twin(
        self, chosen: Callable[[nn.Module], bool], changes: Callable[[nn.Module], Mapping[str, object]]
    ) -> nn.Module:
        """The module, with `changes` to the attributes of the `chosen` layers. The choice is made once."""
        return self._twin(self._ways_to(chosen), changes)

    def changed(self, changes: Mapping[nn.Module, Mapping[str, object]]) -> nn.Module:
        """The module, with these changes to some of its layers."""
        return self._twin(_ways_to(self.layers[0], changes.__contains__), changes.__getitem__)

    def _twin(self, ways: Iterable[_Way], changes: Callable[[nn.Module], Mapping[str, object]]) -> nn.Module:
        twins: dict[int, nn.Module] = {}
        replaced = []
        for layer, is_chosen, children in ways:
            old, own = vars(layer), dict(changes(layer)) if is_chosen else {}
            if children:
                own["_modules"] = registries(layer)[2] | {name: twins[id(child)] for name, child in children.items()}
            if any(hooks_in(old)):
                own |= {kind: {key: _given(layer, hook) for key, hook in old[kind].items()} for kind in HOOKS}
            twins[id(layer)] = shallow(layer, own)
            if "forward" in old and "forward" not in own:
                replaced.append(twins[id(layer)])
        rebind(replaced, twins)
        return twins.get(id(self.layers[0]), self.layers[0])

    def bypasses_twin(self, addition: Addition, chosen: Callable[[nn.Module], bool]) -> bool:
        """Whether it is a `forward` that would call the original layer, in a way that cannot be redirected."""
        _, layer, forward = addition
        is_twinned = forward is not None and any(each is layer for each, *_ in self._ways_to(chosen))
        return is_twinned and rebound(forward, {id(layer): nn.Module()}) is forward

    def _ways_to(self, chosen: Callable[[nn.Module], bool]) -> list[_Way]:
        if chosen not in self.ways:
            self.ways[chosen] = list(_ways_to(self.layers[0], chosen))
        return self.ways[chosen]


class Surveyor:
    """Keeps a module's survey, and makes it anew when a layer has been replaced."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.latest = module, Survey(module)

    def renewed(self) -> Survey:
        """This is asked before each call."""
        if not self.latest.is_current():
            self.latest = Survey(self.module)
        return self.latest

    def __reduce__(self) -> tuple[object, ...]:
        return Surveyor, (self.module,)


def without_additions(module: nn.Module, *, keeps_trainers: bool = False) -> nn.Module:
    """A copy in eval mode for a trial, which no hook or replaced `forward` of the user's may see."""
    copy = with_params(uncompiled(module), {}).eval()
    for addition in Survey(copy).additions():
        own = vars(addition.layer)
        if addition.forward is None:
            own.update({kind: {key: hook for key, hook in own[kind].items() if is_idle(hook)} for kind in HOOKS})
        elif "_hf_hook" not in own and not (keeps_trainers and addition.is_trainers()):  # that one fetches weights
            del own["forward"]
    return copy


def _given(layer: nn.Module, hook: Hook) -> Hook:
    """The hook for a twin. It is given the layer that it was put on, by which it may look things up."""

    def on_twin(_: nn.Module, *arguments: PyTree) -> PyTree:
        return hook(layer, *arguments)

    on_twin.__module__ = getattr(hook, "__module__", __name__)  # by which FSDP's are known
    return hook if is_idle(hook) else on_twin


def is_tensor_parallel(forward: object) -> bool:
    """transformers' own wrapper only splits and gathers each token's features, so the layout is nothing to it."""
    return getattr(forward, "__module__", None) == "transformers.distributed.tensor_parallel"


def _ways_to(layer: nn.Module, chosen: Callable[[nn.Module], bool]) -> Iterable[_Way]:
    """Each layer that is chosen or holds one that is, after those that it holds."""
    children = {}
    for name, child in registries(layer)[2].items():
        if child is not None and (ways := list(_ways_to(child, chosen))):
            children[name] = child
            yield from ways
    if children or chosen(layer):
        yield layer, chosen(layer), children
