"""Trace a function of a module into one graph for all sizes, and learn for which sizes that graph is right."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from jaxtyping import Shaped
from torch import Tensor, nn

from fdecode.core.base.pytrees import Tensors
from fdecode.core.base.torch_internals import as_python, assume
from fdecode.core.model.params import with_params
from fdecode.tuning.identity import tensors_of

Axes: TypeAlias = Mapping[str, Mapping[int, str]]
"""For each input, the names of the axes whose sizes vary. Axes of one name have one size."""


StepFn: TypeAlias = Callable[[nn.Module, Tensors], Shaped[Tensor, "..."]]


def trace(
    module: nn.Module, function: StepFn, example: Tensors, axes: Axes
) -> tuple[torch.export.ExportedProgram, str]:
    """A program of the inputs and then the weights, and its condition: a Python expression in the axes' names."""
    weights, sizes = {name: tensor.detach() for name, tensor in tensors_of(module).items()}, {}

    class Step(nn.Module):
        def forward(self, inputs: Tensors, weights: Tensors) -> Shaped[Tensor, "..."]:
            for name, named in axes.items():
                for axis, label in named.items():
                    assume(inputs[name].shape[axis] == sizes.setdefault(label, inputs[name].shape[axis]))
            return function(with_params(module, weights), inputs)

    varying = {name: dict.fromkeys(axes.get(name, ()), torch.export.Dim.DYNAMIC) for name in example}
    with torch.no_grad():
        exported = torch.export.export(Step(), (example, weights), dynamic_shapes=(varying, dict.fromkeys(weights)))
    if any(isinstance(each, torch.Tensor) and each.numel() > 1 for each in exported.constants.values()):
        raise NotImplementedError("it uses tensors that are neither parameters nor buffers")
    return exported, _condition(sizes)


def _condition(sizes: Mapping[str, Any]) -> str:
    import sympy

    shapes = next(iter(sizes.values())).node.shape_env
    names = {size.node.expr: sympy.Symbol(label, integer=True, positive=True) for label, size in sizes.items()}
    guards = {shapes.replace(guard.expr).xreplace(names) for guard in shapes.guards} - {sympy.true}
    if len(names) < len(sizes) or any(guard.free_symbols - set(names.values()) for guard in guards):
        raise NotImplementedError("its code depends on sizes that cannot be told beforehand")
    return " and ".join(sorted(f"({as_python(guard)})" for guard in guards)) or "True"
