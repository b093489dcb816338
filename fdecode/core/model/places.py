"""List the places that a model reads besides its parameters: buffers, settings, code, and what that code holds."""

from __future__ import annotations

import copy
import inspect
import marshal
import re
import zlib
from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from contextlib import suppress
from enum import Enum
from functools import partial
from itertools import chain
from operator import eq
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import TypeAlias

import numpy as np
import torch
from jaxtyping import Shaped
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fdecode.core.base.torch_internals import registries
from fdecode.core.model.adapted import SWITCHES
from fdecode.core.model.code import (
    contents_of,
    extends_library,
    forwards_of,
    installed_package_of,
    library_of,
    names_in,
    names_read,
)
from fdecode.core.model.dropout import is_random_in_training
from fdecode.core.model.holdings import Holder, Holdings
from fdecode.core.model.layers import Layers, is_rescaling
from fdecode.core.model.serials import serial
from fdecode.core.model.skeleton import identity_of, tensors_among
from fdecode.core.model.updates import Updates, is_plain

Place: TypeAlias = tuple[Hashable, str]
"""The hook that holds a value, or None if the model itself does; and the way to it, such as `config.rope_theta`."""

_Scalar: TypeAlias = bool | int | float | str | None
_Sequence: TypeAlias = list | tuple | deque

_DEEPEST, _MOST_ITEMS = 5, 256  # how far a walk goes into a value
_SMALL, _LARGEST_ARRAY = 4096, 2**17  # a tensor and a NumPy array of so many values are known by all of them

# Attributes that bear on no logit, or that echo the shape of a weight.
IDLE_SETTING = re.compile(
    r"training|use_cache|return_dict|output_(attentions|hidden_states|router_logits)|generate|generation_config"
    r"|(bos|eos|pad|decoder_start)_token_id|architectures|(torch_)?dtype|transformers_version|name_or_path|model_tags"
    r"|id2label|label2id|task_specific_params|tie_word_embeddings|(all_)?tied_weights_keys|initializer_range"
    r"|(\w+_)?loss(_\w+)?|\w*gradient_checkpointing\w*|peft_config|warnings_issued|(in|out)_features"
    r"|num_embeddings|embedding_dim|_hf_\w+|_old_forward|rope_deltas|\w*max_seq_len_cached"
)
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) | {"forward"}
_RESCALED = re.compile(r"(?!.*original_)\w*(inv_freq|attention_scaling)")  # a dynamic or long RoPE sets these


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
        self.seen: dict[tuple[Hashable, int], object] = {}  # it holds the values, so that no id is used twice
        self.packages: set[str | None] = {None}  # those whose code has been visited
        self.forwards: dict[type, object] = {}
        self.named = {"__call__", "__getitem__", "__getattr__"}
        self.unnamed: dict[str, list[Callable[[], None]]] = defaultdict(list)  # the visits that wait for each name
        self.objects: dict[Place, Holder] = {}  # the attributes of the user's own objects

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
        if place not in self.scratch:
            with suppress(Exception):  # a user's object may do anything when it is looked at, and then goes unwatched
                self._value(place, value, depth)

    def _value(self, place: Place, value: object, depth: int) -> None:
        if isinstance(value, _Scalar):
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
            if depth < _DEEPEST:
                self._inside(place, value, depth + 1)

    def _inside(self, place: Place, value: object, depth: int) -> None:
        is_flat = isinstance(value, _Sequence | set | frozenset) and _are_scalars(value)
        if (place[0], id(value)) in self.seen and not is_flat:
            if isinstance(value, _Sequence | dict):
                del self.values[place]  # it counts where it was first found
            return
        self.seen[place[0], id(value)] = value
        if isinstance(value, set | frozenset) or (isinstance(value, _Sequence | dict) and len(value) > _MOST_ITEMS):
            self._as_a_whole(place, value)
        elif isinstance(value, _Sequence):
            self._items(place, value, depth)
        elif isinstance(value, dict):
            self._entries(place, value, list(value), depth)
        elif isinstance(value, partial):
            self._items(place, (value.func, value.args, value.keywords), depth)
        elif isinstance(value, MethodType):
            self._items(place, (value.__func__, value.__self__), depth)
        else:
            self._object(place, value, depth)

    def _object(self, place: Place, value: object, depth: int) -> None:
        owner, name = place
        if isinstance(value, FunctionType):
            self._captured(place, value, depth)
        elif id(value) in self.own:
            if owner is not None and not library_of(type(value)):  # a hook may read what the layer's code does not
                self._named_attributes(owner, f"{name}.", value, depth)
        elif isinstance(value, nn.Module):
            self._outside_module(place, value, depth)
        elif hasattr(type(value), "sub_configs"):
            self._entries(place, vars(value), _settings_of(value), depth)
        elif isinstance(value, SimpleNamespace | Namespace) or self._is_users(_class_of(value)):
            self._named_attributes(owner, f"{name}.", value, depth)

    def _is_users(self, kind: type) -> bool:
        """Whether a class is the user's, or comes with their hook or layer, unlike a progress bar or a tokenizer."""
        return not library_of(kind) and installed_package_of(kind) in self.packages

    def _outside_module(self, place: Place, module: nn.Module, depth: int) -> None:
        self.values[place] = self._reading_of(list(module.parameters()))
        for path, layer in module.named_modules(prefix=place[1]):
            if id(layer) not in self.own and not isinstance(layer, torch.jit.ScriptModule):
                parameters, _, children = registries(layer)
                for holder in (parameters, children):
                    self.held.whole(holder)
                self._layer(place[0], path, layer, depth)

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

        rescales, buffers = is_rescaling(layer), registries(layer)[1]
        settings = _settings_of(layer) if extends_library(kind) else ()  # that code may read any of them
        for holder, names in ((attributes, settings), (buffers, list(buffers))):
            for name in names:
                if not (rescales and _RESCALED.fullmatch(name)):
                    self._follow_entry((owner, prefix + name), holder, name, depth)
        if not library_of(kind) and not rescales:
            self._note_names(chain.from_iterable(names_read(each.__code__) for each in forwards_of(kind)))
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
        for name in sorted(self.unnamed.keys() & self.named):
            for visit in self.unnamed.pop(name, ()):
                visit()

    def _attribute(self, place: Place, holder: object, name: str, depth: int) -> None:
        found = inspect.getattr_static(holder, name, None)
        is_code = hasattr(type(found), "__get__") and not isinstance(found, MemberDescriptorType)
        if not is_code or name in _own_names(holder):
            return self._follow(place, partial(getattr, holder, name, None), depth)
        # A method or a property gives a new object each time, so its classes are read, each for the sake of `super`.
        definitions = [vars(base) for base in _class_of(holder).__mro__ if name in vars(base) and not library_of(base)]
        for level, definition in enumerate(definitions):
            found = self.held.result(partial(definition.get, name))
            code = found.fget if isinstance(found, property) else getattr(found, "__func__", found)
            self.visit((place[0], place[1] + ".super()" * level), code, depth)

    def _as_a_whole(self, place: Place, items: Collection[object]) -> None:
        """A set, or a long list or dict, if it holds only plain values."""
        values = [*items, *items.values()] if isinstance(items, dict) else items
        if all(isinstance(each, _Scalar) or (type(each) is tuple and _are_scalars(each)) for each in values):
            self.values[place] = frozenset(values if isinstance(items, set | frozenset) else enumerate(values))
            self.held.result(partial(eq, items, copy.copy(items)))

    def _entries(self, place: Place, holder: Holder, names: Collection[object], depth: int) -> None:
        if (keys := (place[0], f"{place[1]}.keys()")) not in self.scratch:
            self.held.result(holder.__len__)
            self.values[keys] = frozenset(map(str, names))
        for name in names:
            self._follow_entry((place[0], f"{place[1]}.{name}"), holder, name, depth)

    def _items(self, place: Place, items: Sequence[object], depth: int) -> None:
        if not isinstance(items, tuple):
            self.held.result(items.__len__)  # first, so that no item is asked for once it has gone
        self.values[place] = len(items)
        for index, item in enumerate(items):
            if not isinstance(items, tuple):
                self._follow((place[0], f"{place[1]}.{index}"), partial(items.__getitem__, index), depth)
            else:
                self.visit((place[0], f"{place[1]}.{index}"), item, depth)

    def _captured(self, place: Place, function: FunctionType, depth: int) -> None:
        """The variables of a function's closure, the globals that it names, and its defaults."""
        function = inspect.unwrap(function, stop=lambda each: not library_of(each))  # such as `torch.no_grad()`
        if library_of(function) or not inspect.isfunction(function):
            return
        code, scope = function.__code__, function.__globals__
        self.packages.add(installed_package_of(function))
        self._note_names(names_read(code))
        getters = {name: partial(scope.get, name) for name in names_in(code) if name in scope}
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        getters |= {name: partial(contents_of, cell) for name, cell in cells}
        for name, getter in getters.items():
            self._follow((place[0], f"{place[1]}.{name}"), getter, depth)
        self.visit((place[0], f"{place[1]}.defaults"), (function.__defaults__, function.__kwdefaults__), depth - 1)

    def _follow(self, place: Place, getter: Callable[[], object], depth: int) -> None:
        if place not in self.scratch:
            self.visit(place, self.held.result(getter), depth)

    def _follow_entry(self, place: Place, holder: Holder, key: object, depth: int) -> None:
        if place not in self.scratch:
            self.visit(place, self.held.entry(holder, key), depth)

    def _reading_of(self, tensors: list[Shaped[Tensor, "..."]]) -> Hashable:
        tensors = tensors_among(each for each in tensors if not is_lazy(each) and not each.is_quantized)
        self.tensors += tensors
        if len(tensors) == 1 and is_plain(small := tensors[0]) and small.is_cpu and small.numel() <= _SMALL:
            return small.dtype, small.shape, zlib.crc32(marshal.dumps(small.tolist(), 2))
        return identity_of(tensors), Updates(tensors, spot_checks=True).read()


def _identity(value: object) -> Hashable:
    """A function is known by which one it is. Any other object is known by its class, and by what it holds."""
    return serial(value) if isinstance(value, FunctionType | BuiltinFunctionType | type) else type(value).__name__


def _class_of(value: object) -> type:
    return value if isinstance(value, type) else type(value)


def _own_names(value: object) -> Collection[str]:
    return () if isinstance(value, type) else getattr(value, "__dict__", ())


def _are_scalars(values: Iterable[object]) -> bool:
    return all(isinstance(each, _Scalar) for each in values)


def _settings_of(owner: object) -> list[str]:
    """A library's private attributes are its own bookkeeping."""
    hidden = "_" if library_of(type(owner)) or hasattr(type(owner), "sub_configs") else "__"
    names = [name for name in vars(owner) if name not in _OF_EVERY_MODULE and not name.startswith(hidden)]
    return [name for name in names if not IDLE_SETTING.fullmatch(name)]
