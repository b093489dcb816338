"""Lay out a model's experts, and run them through transformers' interface for experts."""

from collections.abc import Iterator
from typing import Any

from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface

from fdecode.hf.packed import with_settings
from fdecode.hf.structure import is_experts
from fdecode.tuning.layers.adapters import deep_copy
from fdecode.tuning.layers.experts import stack_of
from fdecode.tuning.layers.linear import Layout, is_plain_weight

_NAME = "fdecode_stacked"


def lay_out_experts(layout: Layout, layer: Any) -> nn.Module | None:
    """The tuning rule for experts. The copy keeps its class, and so its activation, and has stacks for its weights."""
    if not is_experts(layer):
        return None
    own = dict(layer.named_parameters(recurse=False))
    names = {"up": "gate_up_proj" if layer.has_gate else "up_proj", "down": "down_proj"}
    if not all(name in own and own[name].ndim == 3 and is_plain_weight(own[name]) for name in names.values()):
        return None
    stacks = {}
    for part, name in names.items():
        weights, biases = own[name].detach(), own.get(f"{name}_bias") if layer.has_bias else None
        experts = (
            (weights[at].T if layer.is_transposed else weights[at], None if biases is None else biases[at])
            for at in range(len(weights))
        )
        if (stack := stack_of(layout, experts)) is None:
            return None
        stacks[part] = stack
    copy = deep_copy(layer, {id(own[name]): None for name in names.values()} | {id(layer.config): layer.config})
    copy.config = with_settings(layer.config, {"_experts_implementation_internal": _NAME})
    copy.add_module(_NAME, nn.ModuleDict(stacks))
    return copy


def routers_of(module: nn.Module) -> Iterator[nn.Module]:
    """The linear layers that score the experts beside them. Rounding those would send tokens to other experts."""
    for block in module.modules():
        children = (getattr(each, "get_base_layer", lambda each=each: each)() for each in block.children())
        counts = [getattr(each, "num_experts", 0) for each in children if is_experts(each)]
        for part in block.children() if counts else ():
            # A shared expert may be as wide as there are experts, but has more than one layer.
            layers = [part] if _is_linear(part) else [*filter(_is_linear, part.children())]
            yield from layers if len(layers) == 1 and layers[0].out_features in counts else ()


def _is_linear(layer: nn.Module) -> bool:
    return hasattr(layer, "out_features")


def _forward(
    layer: Any,
    hidden_states: Float[Tensor, "tokens width"],
    top_k_index: Int[Tensor, "tokens chosen"],
    top_k_weights: Float[Tensor, "tokens chosen"],
) -> Float[Tensor, "tokens width"]:
    stacks, shape = getattr(layer, _NAME), top_k_index.shape
    inner = stacks["up"](hidden_states[:, None], top_k_index).flatten(0, 1)
    inner = layer._apply_gate(inner) if layer.has_gate else layer.act_fn(inner)
    outputs = stacks["down"](inner.unflatten(0, shape), top_k_index)
    if getattr(layer, "has_post_expert_norm", False):
        outputs = layer._apply_post_expert_norm(outputs.flatten(0, 1), top_k_index.flatten()).unflatten(0, shape)
    return (top_k_weights[:, None].to(outputs.dtype) @ outputs)[:, 0].to(hidden_states.dtype)


ExpertsInterface.register(_NAME, _forward)
