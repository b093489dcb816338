"""Build a snapshot: choose its kernels, copy the module, and give it a fast step and an identity."""

from __future__ import annotations

import dataclasses
import hashlib
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import nn

from fdecode.api.wrap import bound_to_copy, pretrained_in
from fdecode.core.base.torch_internals import inference_mode
from fdecode.core.base.tracing import with_grad
from fdecode.core.model.fingerprint import fingerprint_of
from fdecode.core.model.model import ModelParts, amend
from fdecode.core.public import DecodeError, Model
from fdecode.tuning.layers.blocked import BlockedLinear, Blocking
from fdecode.tuning.layers.linear import Layout
from fdecode.tuning.layers.packed import pack
from fdecode.tuning.layers.quantized import Quantizing, quantize_with_torch, quantize_with_torchao
from fdecode.tuning.native.build import load_kernels
from fdecode.tuning.native.kernels import Kernels
from fdecode.tuning.snapshot import snapshot
from fdecode.tuning.step.constants import outline, parts_of

if TYPE_CHECKING:
    from fdecode.hf.tuning.fast_step import Step


@dataclass(frozen=True, eq=False)
class Method:
    """How a snapshot is made. The fields after `bits` are what making it found out, which `refresh` reuses."""

    compiles: bool
    bits: int | None = None
    kernels: Kernels | None = None
    shortfall: str | None = None  # why it lacks our kernels or the fast step
    step: Step | None = None
    outline: object = None  # what those findings hold for


def build_snapshot(model: Model, method: Method, earlier: Model | None = None) -> Model:
    # Tensors made in inference mode hide from a recording what their operators consist of.
    with inference_mode(False), torch.autocast("cpu", enabled=False):
        if earlier is not None:
            _check_same_kind(model, earlier)
        else:
            method = _with_kernels(method, model.device)
        tuned, method = with_grad(False, partial(_tuned, model, method, earlier))
    fingerprint = model.parts.fingerprint if model.parts.optimized else fingerprint_of(model.parts.module)
    weights = model.weights.frozen()
    if method.bits is not None:
        kind = f"{method.bits} bits on {'our kernels' if method.kernels else model.device.type}"
        fingerprint = hashlib.sha256(f"{fingerprint} at {kind}".encode()).hexdigest()
        weights = dataclasses.replace(weights, identity=f"{weights.identity} at {kind}", size=_bytes_of(tuned))
    parts = dataclasses.replace(tuned.parts, method=method, fingerprint=fingerprint)
    return amend(tuned, parts=parts, special_tokens=model.special_tokens, weights=weights, differentiable=False)


def _with_kernels(method: Method, device: torch.device) -> Method:
    if not method.compiles or device.type != "cpu":
        reason = f"our kernels are for CPUs, and it is on {device}" if method.compiles else "`compile` was False"
    else:
        try:
            return dataclasses.replace(method, kernels=load_kernels())
        except OSError as error:
            reason = str(error)
    return dataclasses.replace(method, shortfall=f"The model is optimized but not compiled: {reason}.")


def _tuned(model: Model, method: Method, earlier: Model | None) -> tuple[Model, Method]:
    module, layout = model.parts.module, _layout(model, method)
    assert module is not None
    if pretrained_in(module) is None:
        copy = snapshot(module, layout)
        tuned = amend(model, fn=bound_to_copy(model.fn, module, copy), parts=ModelParts(module=copy))
        method = _without_step(method, "only transformers' models have one")
    else:
        tuned, method = _tuned_pretrained(module, layout, method, earlier)
    if isinstance(layout, Quantizing) and not layout.count:
        raise DecodeError("`quantize` found no plain `nn.Linear` or `Conv1D` layers without hooks in this model.")
    return tuned, method


def _tuned_pretrained(module: nn.Module, layout: Layout, method: Method, earlier: Model | None) -> tuple[Model, Method]:
    from fdecode.hf.tuning.fast_step import find_step, with_step
    from fdecode.hf.tuning.rules import tuned_copy
    from fdecode.hf.wrap import wrap_pretrained

    parts = parts_of(copy := tuned_copy(module, layout))
    is_known = (shape := [outline(parts), pretrained_in(copy).config.to_dict()]) == method.outline
    tuned = wrap_pretrained(copy, pretrained_in(copy), is_snapshot=True, like=earlier if is_known else None)
    method = dataclasses.replace(method, outline=shape)
    if method.kernels is None:
        return tuned, method
    if not is_known:
        found = find_step(tuned, parts, method.kernels)
        method = dataclasses.replace(method, step=None if isinstance(found, str) else found, shortfall=None)
        method = _without_step(method, found) if isinstance(found, str) else method
    if method.step is None or method.kernels is None:
        return tuned, method
    # Rounded inputs magnify the least difference, so they are only for models whose every token takes the fast step.
    if method.bits is not None and not tuned.is_encoder_decoder and not tuned.signature.media:
        for layer in copy.modules():
            if isinstance(layer, BlockedLinear):
                layer.matrix.rounds_inputs = True
    return with_step(tuned, method.step, parts, method.kernels), method


def _without_step(method: Method, reason: str) -> Method:
    shortfall = f"The model has no fast step, so its own code runs on our matmuls: {reason}."
    return dataclasses.replace(method, shortfall=method.shortfall or shortfall)


def _layout(model: Model, method: Method) -> Layout:
    blocking = method.kernels and Blocking(method.kernels)
    if method.bits is None:
        return blocking or pack
    fallback = quantize_with_torch if model.device.type == "cpu" else quantize_with_torchao
    return Quantizing(blocking or fallback, method.bits, model.vocab_size)


def _check_same_kind(model: Model, earlier: Model) -> None:
    def kind(each: Model) -> str:
        module = each.parts.module
        return f"a {type(pretrained_in(module) or module).__name__} of {each.vocab_size} tokens on {each.device}"

    if kind(model) != kind(earlier):
        raise DecodeError(
            f"`snapshot` was made from {kind(earlier)}, but `model` is {kind(model)}. Make a new one with `fd.optimize` "
            "or `fd.quantize`."
        )


def _bytes_of(model: Model) -> int:
    assert model.parts.module is not None
    laid_out = sum(getattr(layer, "stored_bytes", 0) for layer in model.parts.module.modules())
    return laid_out + sum(each.nbytes for each in model.parts.module.parameters())
