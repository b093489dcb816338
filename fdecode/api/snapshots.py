"""Build a snapshot: choose its kernels, copy the module, and give it a fast step or CUDA graphs, and an identity."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import torch
from torch import nn

from fdecode.api.casts import twin_in
from fdecode.api.wrap import pretrained_in, with_module
from fdecode.core.base.cuda import cuda_of
from fdecode.core.base.memory import return_to_system
from fdecode.core.base.torch_internals import inference_mode, uncompiled
from fdecode.core.model.fingerprint import rounded
from fdecode.core.model.layers import Layers
from fdecode.core.model.model import amend, fingerprint
from fdecode.core.model.steering import Hooks
from fdecode.core.model.watcher import NO_READINGS
from fdecode.core.model.weights import FixedWeights, name_of, placed_in
from fdecode.core.public import DecodeError, Model
from fdecode.tuning.graphs.runner import GraphRunner, without_graphs
from fdecode.tuning.layers.blocked import Blocking
from fdecode.tuning.layers.linear import Layouts
from fdecode.tuning.layers.packed import pack
from fdecode.tuning.layers.quantized import Quantizing, quantize_with_torch, quantize_with_torchao
from fdecode.tuning.layers.tables import Table
from fdecode.tuning.native.build import load_kernels
from fdecode.tuning.native.kernels import Kernels
from fdecode.tuning.snapshot import snapshot
from fdecode.tuning.step.constants import outline, parts_of

if TYPE_CHECKING:
    from fdecode.hf.tuning.snapshot import Findings


@dataclass(frozen=True, eq=False)
class Method:
    """How a model is made fast, and after `dtype`, what that found out. `refresh` reuses `kernels` and `findings`."""

    compile: bool | None
    bits: int | None = None
    dtype: torch.dtype | None = None
    kernels: Kernels | str | None = None  # or why there are none
    findings: Findings | None = None
    graphs: GraphRunner | str | None = None  # on CUDA
    why_plain: str | None = None  # if a live model has no faster form

    def __deepcopy__(self, memo: dict[int, object]) -> Method:
        return self

    def shortfall(self) -> str | None:
        """Why the model lacks our kernels, the fast step or CUDA graphs, if it does."""
        if self.why_plain is not None:
            return f"The live model runs the module's own code, since {self.why_plain}."
        if self.graphs is not None:
            fault = self.graphs if isinstance(self.graphs, str) else self.graphs.fault()
            return fault and without_graphs(fault)
        if isinstance(self.kernels, str):
            return f"The model is optimized but not compiled: {self.kernels}."
        step = "only transformers' models have one" if self.findings is None else self.findings.step
        return (
            f"The model has no fast step, so its own code runs on our matmuls: {step}."
            if isinstance(step, str)
            else None
        )

    def why_unfused(self) -> str | None:
        return self.graphs.why_unfused if isinstance(self.graphs, GraphRunner) else None


def into_snapshot(module: nn.Module, method: Method) -> Model:
    """A snapshot that takes each layer's weights from a transformers model as it goes, and so leaves that spoilt."""
    from fdecode.hf.wrap import untried

    model = untried(module, pretrained_in(module))  # a trial would read all the weights, and the snapshot has its own
    # Live weights would keep the memory of every parameter alive, to watch it.
    model = amend(model, weights=FixedWeights(model.weights.version(), model.weights.size, model.weights.placement()))
    tuned = build_snapshot(model, method, consume=True)
    return_to_system(model.weight_bytes)
    return tuned


def build_snapshot(model: Model, method: Method, *, consume: bool = False) -> Model:
    origin, placement = fingerprint(model), model.weights.placement()
    version, size, kinds = model.weights.version(), model.weights.size, []
    if not model.parts.is_snapshot:
        outlined = outline(parts_of(cast(nn.Module, model.parts.module)))
        version = version._replace(contents=_hash(repr((origin and origin[:2], outlined))))
        if method.dtype is not None:
            kinds, placement = [name_of(method.dtype)], placed_in(method.dtype, placement)
    with plainly():
        tuned, method = with_graphs(*laid_out(model, method, consume=consume))
    if method.bits is not None:  # each kind of kernel rounds in its own way
        kinds += [
            f"{method.bits} bits on {'our kernels' if isinstance(method.kernels, Kernels) else model.device.type}"
        ]
    for kind in kinds:
        origin, version, size = rounded(origin, kind), version.rounded(kind), _bytes_of(tuned)
    parts = dataclasses.replace(tuned.parts, method=method, fingerprint=origin)
    version = version._replace(hooks=frozenset(), captured=NO_READINGS, random=None)  # the copy is in eval mode
    weights = FixedWeights(version, size, placement, _hooks_of(tuned))
    return amend(tuned, parts=parts, special_tokens=model.special_tokens, weights=weights, differentiable=False)


@contextmanager
def plainly() -> Iterator[None]:
    """Tensors made in inference mode would hide from a recording what their operators consist of."""
    with inference_mode(False), torch.autocast("cpu", enabled=False), torch.no_grad():
        yield


def laid_out(model: Model, method: Method, *, consume: bool = False) -> tuple[Model, Method]:
    """A copy of the model on the fastest layers that its device has."""
    if method.dtype is not None and not model.parts.is_snapshot:
        (model, _), consume = twin_in(model, method.dtype, owns=True), True
    found = method.kernels or kernels_for(model.device, method.compile is not False)
    kernels, module = found if isinstance(found, Kernels) else None, cast(nn.Module, model.parts.module)
    layouts = _layouts(model, kernels, method.bits)
    if pretrained_in(module) is None:
        tuned, findings = with_module(model, snapshot(cast(nn.Module, uncompiled(module)), layouts.linear)), None
    else:
        from fdecode.hf.tuning.snapshot import snapshot_pretrained

        tuned, findings = snapshot_pretrained(model.parts, layouts, kernels, method.findings, consume)
    if isinstance(layouts.linear, Quantizing) and not layouts.linear.count:
        raise DecodeError("`quantize` found no plain `nn.Linear` or `Conv1D` layers without hooks in this model.")
    return tuned, dataclasses.replace(method, kernels=found, findings=findings)


def with_graphs(model: Model, method: Method) -> tuple[Model, Method]:
    """The model with CUDA graphs of its own weights, if it can have them."""
    if cuda_of(model.device) is None:
        return model, method
    if pretrained_in(model.parts.module) is None:
        return model, dataclasses.replace(method, graphs="only transformers' models have them")
    from fdecode.hf.tuning.graphs import graphs_for

    model = amend(model, parts=dataclasses.replace(model.parts, runners=(), method=None))
    graphs = graphs_for(model, fuses=bool(method.compile))
    method = dataclasses.replace(method, graphs=graphs)
    runners = () if isinstance(graphs, str) else (graphs,)
    return amend(model, parts=dataclasses.replace(model.parts, runners=runners, method=method)), method


def _hooks_of(copy: Model) -> Hooks:
    """Nobody can add one to its layers, so if they have none, they are never looked over again."""
    assert copy.parts.module is not None
    hooks = Hooks(Layers(copy.parts.module))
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


def _layouts(model: Model, kernels: Kernels | None, bits: int | None) -> Layouts:
    blocking, on_cpu = kernels and Blocking(kernels), model.device.type == "cpu"
    if bits is None:
        return Layouts(pack) if blocking is None else Layouts(blocking, blocking.at_any_size)
    fallback = quantize_with_torch if on_cpu else quantize_with_torchao
    layout = Quantizing(fallback if blocking is None else blocking.at_any_size, bits, model.vocab_size)
    return Layouts(layout, layout if on_cpu else None)  # on a GPU, a layer for each expert could be in no graph


def _bytes_of(model: Model) -> int:
    assert model.parts.module is not None
    stored = sum(getattr(layer, "stored_bytes", 0) for layer in model.parts.module.modules())
    tables = {id(each): each.stored.nbytes for each in parts_of(model.parts.module).values() if isinstance(each, Table)}
    return stored + sum(tables.values()) + sum(each.nbytes for each in model.parts.module.parameters())
