"""A model that is fast and follows its module. It keeps a fast form of that, and renews it when a call needs it."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple, cast

from jaxtyping import Shaped
from torch import Tensor, nn

from fdecode.api.casts import Cast, twin_in
from fdecode.api.snapshots import Method, laid_out, plainly, with_graphs
from fdecode.api.wrap import pretrained_in
from fdecode.core.base.cuda import cuda_of
from fdecode.core.base.locks import fork_safe_lock
from fdecode.core.base.torch_internals import PyTree, global_hooks, own_forward_hooks
from fdecode.core.model.layers import Layers
from fdecode.core.model.model import Encoder, Model, Recorded, amend
from fdecode.core.model.params import can_run_apart
from fdecode.core.model.updates import checksum_of, is_plain
from fdecode.core.model.weights import CastWeights, Weights, WeightsVersion
from fdecode.core.public import DecodeError
from fdecode.tuning.native.kernels import Kernels


def follow(model: Model, method: Method) -> Model:
    live, encoder = Live(model, method), model.parts.encoder
    encoder = encoder and dataclasses.replace(encoder, fn=live.encode)
    parts = dataclasses.replace(model.parts, live=live, method=live, encoder=encoder)
    return amend(model, parts=parts, weights=live.weights)


class _Form(NamedTuple):
    """The fast form of a module. Without a `model`, the module itself runs."""

    model: Model | None
    layers: Layers  # of the module
    places: list[int]  # where its tensors and hooks then were
    copied: list[Shaped[Tensor, "..."]]  # the module's tensors that it does not read in place
    casts: list[Cast] | None  # their copies, or None if those are laid out for our kernels


class Live:
    bits = None

    def __init__(self, source: Model, method: Method) -> None:
        self.source, self.method, self.dtype, self.lock = source, method, method.dtype, fork_safe_lock()
        self.weights: Weights = source.weights if self.dtype is None else CastWeights(source.weights, self.dtype)
        self.form: _Form | None = None
        self.version, self.checksum = self.weights.version(), cast(Hashable, None)  # of the weights that it has
        self.current(self.version, begins=True, by_row=False)

    def __reduce__(self) -> tuple[object, ...]:
        return Live, (self.source, Method(self.method.compile, dtype=self.dtype))

    @property
    def kernels(self) -> Kernels | str | None:
        return self.method.kernels

    def shortfall(self) -> str | None:
        if _why_plain(self.source, version := self.weights.version()) != self.method.why_plain:
            self.current(version, begins=True, by_row=False)
        return self.method.shortfall()

    def current(self, version: WeightsVersion, *, begins: bool, by_row: bool) -> Model | None:
        if by_row and self.dtype is None and cuda_of(self.source.device) is None:  # a snapshot may have merged its LoRA
            return None
        with self.lock:
            if not self._has_code_of(version):
                # States under two adapters or hooks may take turns, and a new form for each call would cost far more.
                if not begins:
                    return None if self.dtype is None else self._plain_twin()[0]
                self._renew(version, in_place=False)
            elif self._is_updated(version, begins):
                self._renew(version, in_place=cast(_Form, self.form).casts is not None)
            model = cast(_Form, self.form).model
        if by_row and model is not None and model.parts.adapters is None:
            raise DecodeError("In this `dtype` the model has its LoRA merged, so it takes no `adapter_names`.")
        return model

    def encode(self, **inputs: PyTree) -> tuple[PyTree, Recorded]:
        """An encoder runs once for a state, so only a `dtype` is a reason not to run the module's own."""
        model = self.current(self.weights.version(), begins=True, by_row=False) if self.dtype else self.source
        return cast(Encoder, cast(Model, model).parts.encoder).fn(**inputs)

    def _has_code_of(self, version: WeightsVersion) -> bool:
        form = self.form
        if form is None or not self.version.has_same_code(version):
            return False
        return form.casts is None or form.places == _places(form.layers, version)  # a snapshot reads none in place

    def _is_updated(self, version: WeightsVersion, begins: bool) -> bool:
        """A write through `.data` is not counted, so a call that begins a state reads every weight that is copied."""
        if not (form := cast(_Form, self.form)).copied:
            return False
        is_counted = (version.updates, version.held) != (self.version.updates, self.version.held)
        return is_counted or (begins and _checksum(form) != self.checksum)

    def _renew(self, version: WeightsVersion, *, in_place: bool) -> None:
        """A form that cannot be written into is dropped first, so that two are never held."""
        form, self.form = self.form if in_place else None, None
        with plainly():
            for original, copy in (form and form.casts) or ():
                copy.copy_(original)
            form = form or self._new_form(version)
            self.version, self.checksum, self.form = version, _checksum(form), form

    def _new_form(self, version: WeightsVersion) -> _Form:
        source, module = self.source, cast(nn.Module, self.source.parts.module)
        layers, model, casts = Layers(module), None, cast(list[Cast] | None, [])
        self.method = method = dataclasses.replace(self.method, graphs=None, why_plain=_why_plain(source, version))
        if method.why_plain is not None:
            model, casts = (None, []) if self.dtype is None else self._plain_twin()
        elif cuda_of(source.device) is None:
            (model, self.method), casts = laid_out(source, method), None
        else:
            model, casts = twin_in(source, self.dtype)
            model, self.method = with_graphs(model, method)
        model = model and self._standing_in(model, self.method)
        copied = [*module.parameters(), *module.buffers()] if casts is None else [each.original for each in casts]
        return _Form(model, layers, _places(layers, version), copied, casts)

    def _plain_twin(self) -> tuple[Model, list[Cast]]:
        """The module's own code, on casts of its weights."""
        if global_hooks():
            raise DecodeError("A hook on all modules would see a copy's layers. Remove it, or leave out `dtype`.")
        with plainly():
            model, casts = twin_in(self.source, self.dtype, calls_hooks=True)
        method = Method(None, dtype=self.dtype, why_plain="the state was begun under other adapters or settings")
        return self._standing_in(model, method), casts

    def _standing_in(self, model: Model, method: Method) -> Model:
        if model.vocab_size != self.source.vocab_size:
            raise DecodeError(
                f"The module now has {model.vocab_size} tokens, and had {self.source.vocab_size}. Wrap it again."
            )
        return amend(model, weights=self.weights, parts=dataclasses.replace(model.parts, method=method))


def _why_plain(model: Model, version: WeightsVersion) -> str | None:
    """Why a fast form would gain nothing, or could not be had."""
    module = cast(nn.Module, model.parts.module)
    if pretrained_in(module) is None or model.signature.cache_keyword is None:
        return "it is not a transformers model with a cache"
    if version.hooks:
        return "it has hooks, which must see that code run"
    if not can_run_apart(module) or any("_hf_hook" in vars(layer) for layer in module.modules()):
        return "its weights are sharded, offloaded or on several devices"
    if model.device.type != "cpu" and cuda_of(model.device) is None:
        return f"it is on {model.device}, and our kernels are for CPUs and CUDA"
    return None


def _places(layers: Layers, version: WeightsVersion) -> list[int]:
    """Neither changes the version: assigning to `.data`, as `.to` does, nor registering the same hook anew."""
    tensors = (each for each in layers.tensors() if each is not None and not hasattr(each, "__tensor_flatten__"))
    hooks = (each for own in layers.attributes for each in own_forward_hooks(own)) if version.hooks else ()
    return [*(each.data_ptr() for each in tensors), *(handle for each in hooks for handle in each)]


def _checksum(form: _Form) -> Hashable:
    return checksum_of([*filter(is_plain, form.copied)])
