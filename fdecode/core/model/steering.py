"""Tell hooks that steer a model from those that only look on, by what they do when it runs."""

import functools
from collections.abc import Callable, Hashable, Iterator, Set
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain, compress
from typing import TypeAlias

import torch
from jaxtyping import Shaped
from torch import Tensor

from fdecode.core.base.torch_internals import (
    PyTree,
    global_forward_hooks,
    is_sharding_hook,
    own_forward_hooks,
    tree_leaves,
    update_count,
)
from fdecode.core.model.collecting import only_collects
from fdecode.core.model.layers import Layers, are_same
from fdecode.core.model.places import Place
from fdecode.core.model.serials import serial
from fdecode.core.model.updates import is_plain
from fdecode.core.model.watcher import NO_READINGS, Readings, Watcher, place_of

Hook: TypeAlias = Callable[..., PyTree]
HookKey: TypeAlias = tuple[Hashable, ...]
"""Where a hook is and which function it is, so that it is the same when registered again. Last, `only_collects`."""

_WATCHED = "fdecode_watched"
_steering: set[HookKey] = set()


def is_idle(hook: object) -> bool:
    """transformers' own hooks only collect outputs, or let gradient checkpointing reach an adapter."""
    name = f"{getattr(hook, '__module__', '')} {getattr(hook, '__name__', '')}"
    return name.startswith(("transformers.utils.output_capturing ", "transformers.modeling_utils make_inputs_require"))


def any_steers(keys: Set[Hashable]) -> bool:
    """Whether one of these hooks has ever changed what it was given."""
    return not _steering.isdisjoint(keys)


def any_may_steer(keys: Set[HookKey]) -> bool:
    """Whether one of them has, or has code that could."""
    return any_steers(keys) or not all(key[-1] for key in keys)


class Hooks:
    """The forward hooks on some layers, and those on all modules."""

    def __init__(self, layers: Layers | None = None) -> None:
        self.layers, self.keys = layers, frozenset[HookKey]()
        self.watcher = Watcher(None, {})

    def __reduce__(self) -> tuple[object, ...]:
        return Hooks, (self.layers,)

    def read(self) -> tuple[frozenset[HookKey], Readings]:
        """Which there are now, and what they hold."""
        if not (hooks := {key: hook for key, _, _, hook, _ in _hooks(self.layers)}) and not self.keys:
            return self.keys, NO_READINGS
        if hooks.keys() != self.keys:
            self.watcher, self.keys = self._watcher_of(hooks), frozenset(hooks)
        return self.keys, self.watcher.read()

    def _watcher_of(self, hooks: dict[HookKey, Hook]) -> Watcher:
        """It reads the hooks that could steer, and the layers that they are on."""
        layers = dict(zip(self.layers.paths, self.layers.layers, strict=True)) if self.layers else {}
        values: dict[Place, object] = {}
        for key in (key for key in hooks if any_may_steer({key})):
            values |= {place_of(hooks[key], key): hooks[key], (key, str(key[0])): layers.get(str(key[0]))}
        return Watcher(None, values, layers.values())

    def watching(self) -> AbstractContextManager[object]:
        """In this context each hook is called as ever, and noted if it changes anything."""
        return self._watching() if self.keys else nullcontext()

    @contextmanager
    def _watching(self) -> Iterator[None]:
        swapped, is_compiled = [], self.layers is not None and self.layers.is_compiled()
        try:
            for key, hooks, handle, hook, is_before in _hooks(self.layers):
                if is_compiled:  # wrapping it would compile the module anew, so its code must tell
                    _steering.update(() if key[-1] else [key])
                elif key not in _steering and hooks.get(handle) is hook:  # another thread may be watching it already
                    swapped.append((hooks, handle, hook))
                    hooks[handle] = _watched(key, hook, is_before)
            with self.watcher:
                yield
        finally:
            for hooks, handle, hook in swapped:
                if handle in hooks:  # it may have removed itself
                    hooks[handle] = hook


def _hooks(layers: Layers | None) -> Iterator[tuple[HookKey, dict[int, Hook], int, Hook, bool]]:
    kinds = [*global_forward_hooks(), *chain.from_iterable(map(own_forward_hooks, layers.attributes if layers else ()))]
    for place, hooks in compress(enumerate(kinds), kinds) if any(kinds) else ():
        is_before, seen = place % 2 == 0, []
        # PEFT moves a layer down to `base_layer` when it adds an adapter.
        path = layers.paths[place // 2 - 1].replace(".base_layer", "") if layers and place > 1 else None
        for handle, found in list(hooks.items()):
            hook = getattr(found, "__dict__", {}).get(_WATCHED, found)
            if not is_idle(hook) and not is_sharding_hook(hook):
                parts = map(serial, (getattr(hook, "__self__", hook), getattr(hook, "__func__", hook)))
                seen.append(key := (path, is_before, *(-handle if part is None else part for part in parts)))
                yield (*key, seen.count(key), only_collects(hook)), hooks, handle, hook, is_before


def _watched(key: HookKey, hook: Hook, is_before: bool) -> Hook:
    @functools.wraps(hook, updated=())
    def watched(layer: object, *given: PyTree) -> PyTree:
        seen = given if is_before else given[-1]  # the layer's arguments, or its output
        leaves = tree_leaves(seen)
        were_written = [_write_check(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
        result = hook(layer, *given)
        is_replaced = not are_same(tree_leaves(seen if result is None else result), leaves)
        sets_weights = type(hook).__module__.startswith("torch.nn.utils.")  # as pruning does
        if is_replaced or sets_weights or any(check() for check in were_written):
            _steering.add(key)
        return result

    setattr(watched, _WATCHED, hook)
    return watched


def _write_check(tensor: Shaped[Tensor, "..."]) -> Callable[[], bool]:
    """A function that tells whether it has been written into since. A copy shows a write through `.data` too."""
    if not is_plain(tensor):
        count = None if tensor.is_inference() else update_count(tensor)
        return lambda: count is not None and update_count(tensor) != count
    before = tensor.detach().clone()
    return lambda: not torch.allclose(tensor.detach(), before, rtol=0, atol=0, equal_nan=True)
