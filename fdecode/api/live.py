"""A model that is fast and follows its module. It keeps a fast form of that, and renews it when a call needs it."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple, cast

from jaxtyping import Shaped
from torch import Tensor, nn

from fdecode.api.casts import Cast, twin_in
from fdecode.api.snapshots import Method, hooks_of, laid_out, plainly, with_graphs
from fdecode.api.wrap import pretrained_in
from fdecode.core.base.cuda import cuda_of
from fdecode.core.base.locks import fork_safe_lock
from fdecode.core.base.torch_internals import PyTree
from fdecode.core.model.layers import Layers
from fdecode.core.model.model import Encoder, Model, Recorded, amend
from fdecode.core.model.params import can_run_apart
from fdecode.core.model.updates import checksum_of, is_plain
from fdecode.core.model.weights import CastWeights, Weights, WeightsVersion
from fdecode.core.public import DecodeError


def follow(model: Model, method: Method) -> Model:
    live, encoder = Live(model, method), model.parts.encoder
    encoder = encoder and dataclasses.replace(encoder, fn=live.encode)
    parts = dataclasses.replace(model.parts, live=live, method=live, encoder=encoder)
    return amend(model, parts=parts, weights=live.weights)


class _Form(NamedTuple):
    """The fast form of a module. Without a `model`, the module itself runs."""

    model: Model | None
    layers: Layers  # of the module, with the `addresses` that its tensors then had
    addresses: list[int]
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

    def shortfall(self) -> str | None:
        return self.method.shortfall()

    def current(self, version: WeightsVersion, *, begins: bool, by_row: bool) -> Model | None:
        with self.lock:
            form = self.form
            if form is None or not self.version.has_same_code(version) or form.addresses != _addresses(form.layers):
                # States under two adapters or hooks may take turns, and a new form for each call would cost far more.
                if not begins and self.dtype is None:
                    return None
                form = None
                form = self._renewed(version)
            elif form.copied and self._is_updated(form, version, begins):
                form = form if form.casts else None
                form = self._renewed(version, form)
        if by_row and form.model is not None and form.model.parts.adapters is None:
            if self.dtype is not None:
                raise DecodeError("In this `dtype` the model has its LoRA merged, so it takes no `adapter_names`.")
            return None
        return form.model

    def encode(self, **inputs: PyTree) -> tuple[PyTree, Recorded]:
        """An encoder runs once for a state, so only a `dtype` is a reason not to run the module's own."""
        model = self.current(self.weights.version(), begins=True, by_row=False) if self.dtype else self.source
        return cast(Encoder, cast(Model, model).parts.encoder).fn(**inputs)

    def _is_updated(self, form: _Form, version: WeightsVersion, begins: bool) -> bool:
        """A write through `.data` is not counted, so a call that begins a state reads every weight."""
        is_counted = (version.updates, version.held) != (self.version.updates, self.version.held)
        return is_counted or (begins and _checksum(form) != self.checksum)

    def _renewed(self, version: WeightsVersion, old: _Form | None = None) -> _Form:
        """It writes into the `old` form's casts. Any other form is dropped first, so that two are never held."""
        self.form = None
        with plainly():
            form = old or self._new_form(version)
            for original, copy in (old and old.casts) or ():
                copy.copy_(original)
            self.version, self.checksum, self.form = version, _checksum(form), form
        return form

    def _new_form(self, version: WeightsVersion) -> _Form:
        source, module = self.source, cast(nn.Module, self.source.parts.module)
        layers, model, casts = Layers(module), None, cast(list[Cast] | None, [])
        self.method = method = dataclasses.replace(self.method, graphs=None, why_plain=_why_plain(source, version))
        if method.why_plain is None and cuda_of(source.device) is None:
            (model, self.method), casts = laid_out(source, method), None
        elif method.why_plain is None or self.dtype is not None:
            model, casts = twin_in(source, self.dtype)
            if method.why_plain is None:
                model, self.method = with_graphs(model, method)
        if model is not None:
            weights = self.weights if self.dtype is None else CastWeights(source.weights, self.dtype, hooks_of(model))
            model = amend(model, weights=weights, parts=dataclasses.replace(model.parts, method=self.method))
        copied = [*module.parameters(), *module.buffers()] if casts is None else [each.original for each in casts]
        return _Form(model, layers, _addresses(layers), copied, casts)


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


def _addresses(layers: Layers) -> list[int]:
    """Assigning to `.data`, as `.to` does, moves a tensor and changes no version."""
    return [
        each.data_ptr() for each in layers.tensors() if each is not None and not hasattr(each, "__tensor_flatten__")
    ]


def _checksum(form: _Form) -> Hashable:
    return checksum_of([*filter(is_plain, form.copied)])
