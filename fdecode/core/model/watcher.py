"""Notice changes to what a model reads besides its parameters: buffers, settings, code, and what its hooks hold.

A walk lists the places where those are kept, and takes a reading of each. Until something changes, a step only checks
that each place holds the same object as before, which needs no Python loop.
"""

from __future__ import annotations

import re
import zlib
from argparse import Namespace
from collections.abc import Callable, Collection, Hashable, Mapping
from enum import Enum
from functools import partial
from itertools import chain
from operator import call, is_
from types import BuiltinFunctionType, FunctionType, MethodType, SimpleNamespace
from typing import Any, TypeAlias

import torch
from jaxtyping import Shaped
from torch import Tensor, nn

from fdecode.core.base.torch_internals import registries
from fdecode.core.model.code import contents_of, library_of, names_in
from fdecode.core.model.dropout import is_random_in_training
from fdecode.core.model.layers import Layers
from fdecode.core.model.serials import serial
from fdecode.core.model.skeleton import identity_of, tensors_among
from fdecode.core.model.updates import Updates, is_plain

Place: TypeAlias = tuple[Hashable, str]
"""The hook that holds a value, or None if the model itself does; and the way to it, such as `config.rope_theta`."""

_Holder: TypeAlias = dict[Any, Any]  # a `__dict__`, or any dict that was found in one

_DEEPEST, _MOST_ITEMS = 5, 256  # how far a walk goes into a value
_SMALL = 4096  # a tensor of so many values is known by all of them

# Attributes that bear on no logit, or that echo the shape of a weight.
IDLE_SETTING = re.compile(
    r"training|use_cache|return_dict|output_(attentions|hidden_states|router_logits)|generate|generation_config"
    r"|(bos|eos|pad|decoder_start)_token_id|architectures|(torch_)?dtype|transformers_version|name_or_path|model_tags"
    r"|id2label|label2id|task_specific_params|tie_word_embeddings|(all_)?tied_weights_keys|initializer_range"
    r"|\w*loss\w*|\w*gradient_checkpointing\w*|peft_config|warnings_issued|(in|out)_features|num_embeddings|embedding_dim"
    r"|_hf_\w+|_old_forward|rope_deltas|\w*max_seq_len_cached"
)
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) | {"forward"}
_RESCALED = re.compile(r"(?!.*original_)\w*(inv_freq|attention_scaling)")  # a dynamic or long RoPE sets these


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


class Holdings:
    """Which object each of many places held. They are kept in flat lists, since a step finds the CPU's caches cold."""

    def __init__(self) -> None:
        self.dicts: list[_Holder] = []
        self.keys: list[object] = []
        self.entries: list[object] = []
        self.instances: list[object] = []
        self.classes: list[type] = []
        self.getters: list[Callable[[], object]] = []
        self.results: list[object] = []

    def entry(self, holder: _Holder, key: object) -> object:
        self.dicts.append(holder)
        self.keys.append(key)
        self.entries.append(holder.get(key))
        return self.entries[-1]

    def class_of(self, instance: object) -> None:
        self.instances.append(instance)
        self.classes.append(type(instance))

    def result(self, getter: Callable[[], object]) -> object:
        self.getters.append(getter)
        self.results.append(getter())
        return self.results[-1]

    def are_unchanged(self) -> bool:
        now = chain(map(dict.get, self.dicts, self.keys), map(type, self.instances), map(call, self.getters))
        return all(map(is_, now, chain(self.entries, self.classes, self.results)))


class Walk:
    """Visits values, and notes how to tell quickly that they are still the same."""

    def __init__(self, own: Collection[nn.Module], scratch: Collection[Place]) -> None:
        self.own, self.scratch = set(map(id, own)), scratch
        self.values: dict[Place, Hashable] = {}
        self.held = Holdings()
        self.tensors: list[Shaped[Tensor, "..."]] = []
        self.random_layers: dict[str, nn.Module] = {}
        self.seen: set[int] = set()

    def layers(self, layers: Layers) -> None:
        forwards: dict[type, object] = {}
        for path, layer in zip(layers.paths, layers.layers, strict=True):
            prefix, kind = f"{path}." if path else "", type(layer)
            if is_random_in_training(layer):
                self.random_layers[path or kind.__name__] = layer
            forward = self.held.entry(vars(layer), "forward")
            if library_of(kind) == "peft":  # what it holds and how it is switched are part of the weights' version
                continue
            if not isinstance(layer, nn.Embedding):  # subclassing that is the usual way to count tokens
                self.held.class_of(layer)
                if kind not in forwards:
                    forwards[kind] = self.held.result(partial(getattr, kind, "forward"))
            own = getattr(forward, "__self__", None) is layer and forward.__func__ is kind.forward  # pyright: ignore
            self.visit((None, f"{prefix}forward"), forwards.get(kind) if own or forward is None else forward)
            self._attributes(None, prefix, layer, 0)

    def visit(self, place: Place, value: object, depth: int = 0) -> None:
        if place in self.scratch:
            return
        if value is None or isinstance(value, bool | int | float | str):
            self.values[place] = value
        elif isinstance(value, Tensor):
            self.values[place] = self._reading_of([value])
        elif isinstance(value, Enum | torch.dtype):
            self.values[place] = (repr(value),)
        else:
            self.values[place] = (_identity(value),)
            if depth < _DEEPEST and id(value) not in self.own:
                self._inside(place, value, depth + 1)

    def _inside(self, place: Place, value: object, depth: int) -> None:
        owner, name = place
        if isinstance(value, list | tuple):
            self._items(place, value, depth)
        elif isinstance(value, dict):
            self._entries(place, value, list(value), depth)
        elif isinstance(value, partial):
            self._items(place, (value.func, value.args, value.keywords), depth)
        elif isinstance(value, MethodType):
            self._items(place, (value.__func__, value.__self__), depth)
        elif id(value) in self.seen or isinstance(value, type):
            return
        elif isinstance(value, FunctionType):
            self.seen.add(id(value))
            self._captured(place, value, depth)
        elif isinstance(value, nn.Module):
            self.seen.add(id(value))
            self.values[place] = self._reading_of([*value.parameters(), *value.buffers()])
            self._attributes(owner, f"{name}.", value, depth)
        elif _has_settings(value):
            self.seen.add(id(value))
            self._entries(place, vars(value), _settings_of(value), depth)

    def _attributes(self, owner: Hashable, prefix: str, layer: nn.Module, depth: int) -> None:
        rescales = re.search("dynamic|longrope", str(vars(layer).get("rope_type")))
        buffers = registries(layer)[1]
        for holder, names in ((vars(layer), _settings_of(layer)), (buffers, list(buffers))):
            for name in names:
                if not (rescales and _RESCALED.fullmatch(name)):
                    self._follow_entry((owner, prefix + name), holder, name, depth)

    def _entries(self, place: Place, holder: _Holder, names: Collection[object], depth: int) -> None:
        if len(holder) <= _MOST_ITEMS:
            if (keys := (place[0], f"{place[1]}.keys()")) not in self.scratch:
                self.held.result(holder.__len__)
                self.values[keys] = frozenset(map(str, names))
            for name in names:
                self._follow_entry((place[0], f"{place[1]}.{name}"), holder, name, depth)

    def _items(self, place: Place, items: list[object] | tuple[object, ...], depth: int) -> None:
        if len(items) <= _MOST_ITEMS:
            if isinstance(items, list):
                self.held.result(items.__len__)  # first, so that no item is asked for once it has gone
            self.values[place] = (len(items),)
            for index, item in enumerate(items):
                if isinstance(items, list):
                    self._follow((place[0], f"{place[1]}.{index}"), partial(items.__getitem__, index), depth)
                else:
                    self.visit((place[0], f"{place[1]}.{index}"), item, depth)

    def _captured(self, place: Place, function: FunctionType, depth: int) -> None:
        """The variables of a function's closure, the globals that it names, and its defaults."""
        if library_of(function) is not None:
            return
        code, scope = function.__code__, function.__globals__
        getters = {name: partial(scope.get, name) for name in names_in(code) if name in scope}
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        getters |= {name: partial(contents_of, cell) for name, cell in cells}
        for name, getter in getters.items():
            self._follow((place[0], f"{place[1]}.{name}"), getter, depth)
        self.visit((place[0], f"{place[1]}.defaults"), (function.__defaults__, function.__kwdefaults__), depth - 1)

    def _follow(self, place: Place, getter: Callable[[], object], depth: int) -> None:
        if place not in self.scratch:
            self.visit(place, self.held.result(getter), depth)

    def _follow_entry(self, place: Place, holder: _Holder, key: object, depth: int) -> None:
        if place not in self.scratch:
            self.visit(place, self.held.entry(holder, key), depth)

    def _reading_of(self, tensors: list[Shaped[Tensor, "..."]]) -> Hashable:
        self.tensors += (tensors := tensors_among(tensors))
        if len(tensors) == 1 and is_plain(small := tensors[0]) and small.is_cpu and small.numel() <= _SMALL:
            return small.dtype, small.shape, zlib.crc32(repr(small.tolist()).encode())
        return identity_of(tensors), Updates(tensors, spot_checks=True).read()


def _identity(value: object) -> Hashable:
    """A function is known by which one it is. Any other object is known by its class, and by what it holds."""
    return serial(value) if isinstance(value, FunctionType | BuiltinFunctionType | type) else type(value).__name__


def _has_settings(value: object) -> bool:
    """Whether it is a config, a namespace, or an object of the user's own."""
    is_known = isinstance(value, SimpleNamespace | Namespace) or hasattr(type(value), "sub_configs")
    return isinstance(getattr(value, "__dict__", None), dict) and (is_known or library_of(type(value)) is None)


def _settings_of(owner: object) -> list[str]:
    """A library's private attributes are its own bookkeeping."""
    hidden = "_" if library_of(type(owner)) or hasattr(type(owner), "sub_configs") else "__"
    names = [name for name in vars(owner) if name not in _OF_EVERY_MODULE and not name.startswith(hidden)]
    return [name for name in names if not IDLE_SETTING.fullmatch(name)]


class Watcher:
    """Reads a module's `layers`, or some `functions` by their owners, again and again.

    What changes while the model runs is its scratch space, such as a counter or a list of captured activations. From
    then on that is left out.
    """

    def __init__(self, layers: Layers | None, functions: Mapping[Any, object], own: Collection[nn.Module] = ()) -> None:
        self.layers, self.functions, self.own = layers, functions, own
        self.scratch: set[Place] = set()
        self.readings = Readings(self._walk())

    def __reduce__(self) -> tuple[object, ...]:
        return Watcher, (self.layers, self.functions, self.own)

    def read(self) -> Readings:
        if not self._is_current():
            self.readings = Readings(self._walk())
        return self.readings

    def __enter__(self) -> None:
        """A model call begins."""

    def __exit__(self, *_: object) -> None:
        if not self._is_current():
            self.scratch.update(self.readings.changed(Readings(self._walk())))
            self.readings.values = self._walk()  # in place, since the cache of that call has these readings

    def _is_current(self) -> bool:
        held, updates, reading = self.latest
        return held.are_unchanged() and (updates is None or updates.read() == reading)

    def _walk(self) -> dict[Place, Hashable]:
        walk = Walk(self.own, self.scratch)
        if self.layers is not None:
            walk.layers(self.layers)
        for owner, function in self.functions.items():
            walk.visit((owner, getattr(function, "__name__", type(function).__name__)), function)
        updates = Updates(walk.tensors, spot_checks=True) if walk.tensors else None
        self.latest = walk.held, updates, updates and updates.read()
        self.random_layers, self.tensors = walk.random_layers, walk.tensors
        return walk.values
