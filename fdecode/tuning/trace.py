"""Trace a function of a module into one graph for all sizes, and learn for which sizes that graph is right."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import nn

from fdecode.core.params import with_params
from fdecode.tuning.identity import tensors_of

Axes: TypeAlias = Mapping[str, Mapping[int, str]]
"""For each input, the names of the axes whose sizes vary. Axes of one name have one size."""


def trace(module: nn.Module, function: Callable[..., Any], example: dict[str, Any], axes: Axes) -> tuple[Any, str]:
    """A program of the inputs and then the weights, and its condition: a Python expression in the axes' names."""
    weights, sizes = {name: tensor.detach() for name, tensor in tensors_of(module).items()}, {}

    class Step(nn.Module):
        def forward(self, inputs: dict[str, Any], weights: dict[str, Any]) -> Any:
            for name, named in axes.items():
                for axis, label in named.items():
                    torch._check(inputs[name].shape[axis] == sizes.setdefault(label, inputs[name].shape[axis]))
            return function(with_params(module, weights), inputs)

    varying = {name: dict.fromkeys(axes.get(name, ()), torch.export.Dim.DYNAMIC) for name in example}
    with torch.no_grad():
        exported = torch.export.export(Step(), (example, weights), dynamic_shapes=(varying, dict.fromkeys(weights)))
    if any(tensor.numel() > 1 for tensor in exported.constants.values()):
        raise NotImplementedError("it uses tensors that are neither parameters nor buffers")
    _attend_in_groups(exported.graph_module)
    return exported, _condition(sizes)


def _condition(sizes: Mapping[str, Any]) -> str:
    import sympy
    from torch.utils._sympy.printers import PythonPrinter

    shapes = next(iter(sizes.values())).node.shape_env
    names = {size.node.expr: sympy.Symbol(label, integer=True, positive=True) for label, size in sizes.items()}
    guards = {shapes.replace(guard.expr).xreplace(names) for guard in shapes.guards} - {sympy.true}
    if len(names) < len(sizes) or any(guard.free_symbols - set(names.values()) for guard in guards):
        raise NotImplementedError("its code depends on sizes that cannot be told beforehand")
    return " and ".join(sorted(f"({PythonPrinter().doprint(guard)})" for guard in guards)) or "True"


def _attend_in_groups(graph_module: Any) -> None:
    """Attention can share a key head among query heads itself, where traced code copies it for each of them."""
    for node in graph_module.graph.nodes:
        if node.target is torch.ops.aten.scaled_dot_product_attention.default:
            query, keys, values, *others = node.args
            if (keys := _before_repeating(keys)) and (values := _before_repeating(values)):
                node.args, node.kwargs = (query, keys, values, *others), {**node.kwargs, "enable_gqa": True}
    graph_module.recompile()


def _before_repeating(node: Any) -> Any:
    """`x`, if the node is `x[:, :, None].expand(b, heads, copies, n, dim).reshape(b, heads * copies, n, dim)`."""
    aten, result = torch.ops.aten, node.meta["val"]
    for target in (aten.reshape.default, aten.expand.default, aten.unsqueeze.default):
        if node.target is not target or (target is aten.unsqueeze.default and node.args[1] != 2):
            return None
        node = node.args[0]
        while node.target is aten.slice.Tensor and node.args[2:] == (0, 2**63 - 1):
            node = node.args[0]
    source = node.meta["val"]
    same = source.ndim == result.ndim == 4 and all(str(source.shape[i]) == str(result.shape[i]) for i in (0, 2, 3))
    return node if same else None
