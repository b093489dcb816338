"""List the places that a model reads besides its parameters: buffers, settings, code, and what that code holds."""

from __future__ import annotations

import copy
import inspect
import re
import zlib
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from enum import Enum
from functools import partial
from itertools import chain
from operator import call, eq, is_
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import torch
from jaxtyping import Shaped
from torch import Tensor, nn

from fdecode.core.base.torch_internals import registries
from fdecode.core.model.adapted import SWITCHES
from fdecode.core.model.code import contents_of, extends_library, forwards_of, library_of, names_in, names_in_forward
from fdecode.core.model.dropout import is_random_in_training
from fdecode.core.model.layers import Layers
from fdecode.core.model.serials import serial
from fdecode.core.model.skeleton import identity_of, tensors_among
from fdecode.core.model.updates import Updates, is_plain

Place: TypeAlias = tuple[Hashable, str]
"""The hook that holds a value, or None if the model itself does; and the way to it, such as `config.rope_theta`."""

_Holder: TypeAlias = dict[Any, Any]  # a `__dict__`, or any dict that was found in one

_DEEPEST, _MOST_ITEMS = 5, 256  # how far a walk goes into a value
_SMALL, _LARGEST_ARRAY = 4096, 2**17  # a tensor and a NumPy array of so many values are known by all of them
_SCALAR = bool | int | float | str | None

# Attributes that bear on no logit, or that echo the shape of a weight.
IDLE_SETTING = re.compile(
    r"training|use_cache|return_dict|output_(attentions|hidden_states|router_logits)|generate|generation_config"
    r"|(bos|eos|pad|decoder_start)_token_id|architectures|(torch_)?dtype|transformers_version|name_or_path|model_tags"
    r"|id2label|label2id|task_specific_params|tie_word_embeddings|(all_)?tied_weights_keys|initializer_range"
    r"|(\w+_)?loss(_\w+)?|\w*gradient_checkpointing\w*|peft_config|warnings_issued|(in|out)_features|num_embeddings|embedding_dim"
    r"|_hf_\w+|_old_forward|rope_deltas|\w*max_seq_len_cached"
)
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) | {"forward"}
_RESCALED = re.compile(r"(?!.*original_)\w*(inv_freq|attention_scaling)")  # a dynamic or long RoPE sets these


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
    """Visits values, and notes how to tell quickly that they are still the same.

    Of the user's own objects it visits only the attributes that the user's code names, as far as a call can reach that.
    """

    def __init__(self, own: Collection[nn.Module], scratch: Collection[Place]) -> None:
        self.own, self.scratch = set(map(id, own)), scratch
        self.values: dict[Place, Hashable] = {}
        self.held = Holdings()
        self.tensors: list[Shaped[Tensor, "..."]] = []
        self.random_layers: dict[str, nn.Module] = {}
        self.seen: set[int] = set()
        self.forwards: dict[type, object] = {}
        self.named = {"__call__", "__getitem__"}
        self.unnamed: dict[str, list[Callable[[], None]]] = defaultdict(list)  # the visits that wait for each name
        self.objects: dict[Place, _Holder] = {}  # the attributes of the user's own objects

    def finish(self) -> None:
        """Note which of the named attributes each object has, since code may ask `hasattr`."""
        for place, attributes in self.objects.items():
            if place not in self.scratch:
                self.held.result(attributes.__len__)
                self.values[place] = frozenset(attributes.keys() & self.named)

    def layers(self, layers: Layers) -> None:
        for path, layer in zip(layers.paths, layers.layers, strict=True):
            self._layer(None, path, layer, 0)

    def visit(self, place: Place, value: object, depth: int = 0) -> None:
        if place in self.scratch:
            return
        if isinstance(value, _SCALAR):
            self.values[place] = value
        elif isinstance(value, Tensor):
            self.values[place] = self._reading_of([value])
        elif isinstance(value, Enum | torch.dtype | np.generic | range | slice):
            self.values[place] = repr(value)
        elif isinstance(value, np.ndarray) and value.size <= _LARGEST_ARRAY:
            self.values[place] = contents = value.tobytes()
            self.held.result(lambda: value.tobytes() == contents)
        else:
            self.values[place] = (_identity(value),)
            if depth < _DEEPEST and id(value) not in self.own:
                self._inside(place, value, depth + 1)

    def _inside(self, place: Place, value: object, depth: int) -> None:
        if isinstance(value, set | frozenset) or (isinstance(value, list | tuple | dict) and len(value) > _MOST_ITEMS):
            self._as_a_whole(place, value)
        elif isinstance(value, list | tuple):
            self._items(place, value, depth)
        elif isinstance(value, dict):
            self._entries(place, value, list(value), depth)
        elif isinstance(value, partial):
            self._items(place, (value.func, value.args, value.keywords), depth)
        elif isinstance(value, MethodType):
            self._items(place, (value.__func__, value.__self__), depth)
        elif id(value) not in self.seen:
            self.seen.add(id(value))
            self._object(place, value, depth)

    def _object(self, place: Place, value: object, depth: int) -> None:
        owner, name = place
        if isinstance(value, FunctionType):
            self._captured(place, value, depth)
        elif isinstance(value, nn.Module):
            self.values[place] = self._reading_of(list(value.parameters()))
            for path, layer in value.named_modules(prefix=name):
                if id(layer) not in self.own:
                    self._layer(owner, path, layer, depth)
        elif hasattr(type(value), "sub_configs"):
            self._entries(place, vars(value), _settings_of(value), depth)
        elif isinstance(value, SimpleNamespace | Namespace) or not library_of(_class_of(value)):
            self._named_attributes(owner, f"{name}.", value, depth)

    def _layer(self, owner: Hashable, path: str, layer: nn.Module, depth: int) -> None:
        prefix, kind, attributes = f"{path}." if path else "", type(layer), vars(layer)
        if is_random_in_training(layer):
            self.random_layers[path or kind.__name__] = layer
        forward = self.held.entry(attributes, "forward")
        if library_of(kind) == "peft":  # in the model itself, what it holds and how it is switched are read elsewhere
            for name in () if id(layer) in self.own else SWITCHES:
                self._follow_entry((owner, prefix + name), attributes, name, depth)
            return
        if not isinstance(layer, nn.Embedding):  # subclassing that is the usual way to count tokens
            self.held.class_of(layer)
            self._code_of(kind)
        is_usual = forward is None or (isinstance(forward, MethodType) and forward == kind.forward.__get__(layer))
        self.visit((owner, f"{prefix}forward"), self.forwards.get(kind) if is_usual else forward, depth)

        rescales, buffers = re.search("dynamic|longrope", str(attributes.get("rope_type"))), registries(layer)[1]
        settings = _settings_of(layer) if extends_library(kind) else ()  # that code may read any of them
        for holder, names in ((attributes, settings), (buffers, list(buffers))):
            for name in names:
                if not (rescales and _RESCALED.fullmatch(name)):
                    self._follow_entry((owner, prefix + name), holder, name, depth)
        if not library_of(kind) and not rescales:
            self._note_names(names_in_forward(kind))
            self._named_attributes(owner, prefix, layer, depth)

    def _code_of(self, kind: type) -> None:
        """A class's `forward`, and the functions that it calls, which are often patched in their module."""
        if kind not in self.forwards:
            self.forwards[kind] = self.held.result(partial(getattr, kind, "forward"))
            called = ((each.__globals__, name) for each in forwards_of(kind) for name in names_in(each.__code__))
            for scope, name in called:
                if callable(scope.get(name)) and not isinstance(scope[name], type):
                    self._follow_entry((None, f"{scope.get('__name__')}.{name}"), scope, name, _DEEPEST)

    def _named_attributes(self, owner: Hashable, prefix: str, value: object, depth: int) -> None:
        """Its own and its class's, each as soon as some code names it."""
        classes = [base for base in _class_of(value).__mro__ if not library_of(base)]
        for name in dict.fromkeys(chain(getattr(value, "__dict__", ()), *map(vars, classes))):
            if name not in _OF_EVERY_MODULE or not isinstance(value, nn.Module):
                self.unnamed[name].append(partial(self._attribute, (owner, prefix + name), value, name, depth))
        self._note_names(())
        if isinstance(attributes := getattr(value, "__dict__", None), dict):
            self.objects[owner, f"{prefix}keys()"] = attributes

    def _note_names(self, names: Iterable[str]) -> None:
        self.named.update(names)
        for name in list(self.unnamed):
            if name in self.named or ("getattr" in self.named and not name.startswith("__")):
                for visit in self.unnamed.pop(name, ()):
                    visit()

    def _attribute(self, place: Place, holder: object, name: str, depth: int) -> None:
        found = inspect.getattr_static(holder, name, None)
        code = found.fget if isinstance(found, property) else getattr(found, "__func__", found)
        is_code = hasattr(type(found), "__get__") and not isinstance(found, MemberDescriptorType)
        if is_code and name not in _own_names(holder):  # a method or a property gives a new object each time
            self.visit(place, code, depth)
        else:
            self._follow(place, partial(getattr, holder, name, None), depth)

    def _as_a_whole(self, place: Place, items: Collection[object]) -> None:
        """A set, or a long list or dict, if it holds only plain values."""
        values = [*items, *items.values()] if isinstance(items, dict) else items
        if all(isinstance(each, _SCALAR) or (type(each) is tuple and _are_scalars(each)) for each in values):
            self.values[place] = frozenset(values if isinstance(items, set | frozenset) else enumerate(values))
            self.held.result(partial(eq, items, copy.copy(items)))

    def _entries(self, place: Place, holder: _Holder, names: Collection[object], depth: int) -> None:
        if (keys := (place[0], f"{place[1]}.keys()")) not in self.scratch:
            self.held.result(holder.__len__)
            self.values[keys] = frozenset(map(str, names))
        for name in names:
            self._follow_entry((place[0], f"{place[1]}.{name}"), holder, name, depth)

    def _items(self, place: Place, items: list[object] | tuple[object, ...], depth: int) -> None:
        if isinstance(items, list):
            self.held.result(items.__len__)  # first, so that no item is asked for once it has gone
        self.values[place] = len(items)
        for index, item in enumerate(items):
            if isinstance(items, list):
                self._follow((place[0], f"{place[1]}.{index}"), partial(items.__getitem__, index), depth)
            else:
                self.visit((place[0], f"{place[1]}.{index}"), item, depth)

    def _captured(self, place: Place, function: FunctionType, depth: int) -> None:
        """The variables of a function's closure, the globals that it names, and its defaults."""
        function = inspect.unwrap(function, stop=lambda each: not library_of(each))  # such as `torch.no_grad()`
        if library_of(function) or not inspect.isfunction(function):
            return
        code, scope = function.__code__, function.__globals__
        self._note_names(names_in(code))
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


def _class_of(value: object) -> type:
    return value if isinstance(value, type) else type(value)


def _own_names(value: object) -> Collection[str]:
    return () if isinstance(value, type) else getattr(value, "__dict__", ())


def _are_scalars(values: Iterable[object]) -> bool:
    return all(isinstance(each, _SCALAR) for each in values)


def _settings_of(owner: object) -> list[str]:
    """A library's private attributes are its own bookkeeping."""
    hidden = "_" if library_of(type(owner)) or hasattr(type(owner), "sub_configs") else "__"
    names = [name for name in vars(owner) if name not in _OF_EVERY_MODULE and not name.startswith(hidden)]
    return [name for name in names if not IDLE_SETTING.fullmatch(name)]
