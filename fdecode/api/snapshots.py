"""Build a snapshot: choose its kernels, copy the module, and give it a fast step and an identity."""

from __future__ import annotations

import dataclasses
import hashlib
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import nn

from fdecode.api.wrap import bound_to_copy, pretrained_in, wrap
from fdecode.core.base.memory import return_to_system
from fdecode.core.base.torch_internals import inference_mode
from fdecode.core.base.tracing import with_grad
from fdecode.core.model.fingerprint import Fingerprint
from fdecode.core.model.layers import Layers
from fdecode.core.model.model import ModelParts, amend, fingerprint
from fdecode.core.model.steering import Hooks
from fdecode.core.model.watcher import NO_READINGS
from fdecode.core.model.weights import FixedWeights
from fdecode.core.public import DecodeError, Model
from fdecode.tuning.layers.blocked import Blocking
from fdecode.tuning.layers.linear import Layout
from fdecode.tuning.layers.packed import pack
from fdecode.tuning.layers.quantized import Quantizing, quantize_with_torch, quantize_with_torchao
from fdecode.tuning.native.build import load_kernels
from fdecode.tuning.native.kernels import Kernels
from fdecode.tuning.snapshot import snapshot
from fdecode.tuning.step.constants import outline, parts_of

if TYPE_CHECKING:
    from fdecode.hf.tuning.snapshot import Findings


@dataclass(frozen=True, eq=False)
class Method:
    """How a snapshot is made. The fields after `bits` are what making it found out, which `refresh` reuses."""

    compiles: bool
    bits: int | None = None
    kernels: Kernels | str | None = None  # or why there are none
    findings: Findings | None = None

    def __deepcopy__(self, memo: dict[int, object]) -> Method:
        return self

    def shortfall(self) -> str | None:
        """Why the snapshot lacks our kernels or the fast step, if it does."""
        if isinstance(self.kernels, str):
            return f"The model is optimized but not compiled: {self.kernels}."
        step = "only transformers' models have one" if self.findings is None else self.findings.step
        return (
            f"The model has no fast step, so its own code runs on our matmuls: {step}."
            if isinstance(step, str)
            else None
        )


def into_snapshot(module: nn.Module, method: Method) -> Model:
    """A snapshot that takes each layer's weights from a transformers model as it goes, and so leaves that spoilt."""
    model = wrap(module)
    # Live weights would keep the memory of every parameter alive, to watch it.
    model = amend(model, weights=FixedWeights(model.weights.version(), model.weights.size, model.weights.placement()))
    tuned = build_snapshot(model, method, consume=True)
    return_to_system(model.weight_bytes)
    return tuned


def build_snapshot(model: Model, method: Method, *, consume: bool = False) -> Model:
    module = model.parts.module
    assert module is not None
    method = dataclasses.replace(method, kernels=method.kernels or kernels_for(model.device, method.compiles))
    origin, placement = fingerprint(model), model.weights.placement()
    version, size = model.weights.version(), model.weights.size
    if not model.parts.optimized:
        version = version._replace(contents=_hash(repr((origin and origin[:2], outline(parts_of(module))))))
    # Tensors made in inference mode would hide from a recording what their operators consist of.
    with inference_mode(False), torch.autocast("cpu", enabled=False):
        tuned, findings = with_grad(False, partial(_tuned, model, module, method, consume))
    parts = dataclasses.replace(tuned.parts, method=dataclasses.replace(method, findings=findings), fingerprint=origin)
    if method.bits is not None:  # each kind of kernel rounds in its own way
        kind = f"{method.bits} bits on {'our kernels' if isinstance(method.kernels, Kernels) else model.device.type}"
        whole, by_name, settings = parts.fingerprint or (None, {}, {})
        parts = dataclasses.replace(parts, fingerprint=Fingerprint(_hash(f"{whole} at {kind}"), by_name, settings))
        version, size = version._replace(identity=f"{version.identity} at {kind}"), _bytes_of(tuned)
    version = version._replace(hooks=frozenset(), captured=NO_READINGS, random=None)  # the copy is in eval mode
    weights = FixedWeights(version, size, placement, _hooks_of(tuned))
    return amend(tuned, parts=parts, special_tokens=model.special_tokens, weights=weights, differentiable=False)


def _hooks_of(snapshot: Model) -> Hooks:
    """Nobody can add one to its layers, so if they have none, they are never looked over again."""
    assert snapshot.parts.module is not None
    hooks = Hooks(Layers(snapshot.parts.module))
    return hooks if hooks.read()[0] else Hooks()


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def kernels_for(device: torch.device, compiles: bool) -> Kernels | str:
    if not compiles or device.type != "cpu":
        return f"our kernels are for CPUs, and it is on {device}" if compiles else "it was made with `compile=False`"
    try:
        return load_kernels()
    except OSError as error:
        return str(error)


def _tuned(model: Model, module: nn.Module, method: Method, consume: bool) -> tuple[Model, Findings | None]:
    kernels = method.kernels if isinstance(method.kernels, Kernels) else None
    layout = _layout(model, kernels, method.bits)
    if pretrained_in(module) is None:
        copy = snapshot(module, layout)
        own = (copy.get_submodule(path) for path, layer in module.named_modules() if layer is model.parts.embed)
        parts = ModelParts(module=copy, embed=next(own, model.parts.embed))
        result = amend(model, fn=bound_to_copy(model.fn, module, copy), parts=parts), None
    else:
        from fdecode.hf.tuning.snapshot import snapshot_pretrained

        result = snapshot_pretrained(model.parts, layout, kernels, method.findings, consume)
    if isinstance(layout, Quantizing) and not layout.count:
        raise DecodeError("`quantize` found no plain `nn.Linear` or `Conv1D` layers without hooks in this model.")
    return result


def _layout(model: Model, kernels: Kernels | None, bits: int | None) -> Layout:
    if bits is None:
        return pack if kernels is None else Blocking(kernels)
    fallback = quantize_with_torch if model.device.type == "cpu" else quantize_with_torchao
    return Quantizing(fallback if kernels is None else Blocking(kernels), bits, model.vocab_size)


def _bytes_of(model: Model) -> int:
    assert model.parts.module is not None
    laid_out = sum(getattr(layer, "stored_bytes", 0) for layer in model.parts.module.modules())
    return laid_out + sum(each.nbytes for each in model.parts.module.parameters())
