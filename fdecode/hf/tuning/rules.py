"""Tuning rules for transformers' own layers."""

import re
from collections.abc import Iterator
from functools import partial

from torch import nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from fdecode.hf.tuning.experts import lay_out_experts, routers_of
from fdecode.tuning.layers.experts import lay_out_stack
from fdecode.tuning.layers.linear import Layout, Layouts
from fdecode.tuning.layers.norms import fuse_rms_norm
from fdecode.tuning.layers.tables import Narrowing
from fdecode.tuning.snapshot import snapshot

# transformers' usual names for projections of one input. A wrong guess would cost time, but not change a result.
_SAME_INPUT = (
    *(("q_proj", "k_proj", "v_proj"), ("q", "k", "v"), ("gate_proj", "up_proj"), ("wi_0", "wi_1")),
    *(("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"), ("in_proj_qkvz", "in_proj_ba")),
)
_CROSS_ATTENTION = re.compile("cross|encoder_attn|EncDec")


def _lay_out_conv1d(layout: Layout, layer: nn.Module) -> nn.Module | None:
    """`Conv1D` is a linear layer with its weight transposed."""
    return layout(layer.weight.T, layer.bias) if type(layer) is Conv1D else None


def _fuse_gelu(layer: nn.Module) -> nn.Module | None:
    """The same formula, in one kernel instead of eight."""
    return nn.GELU(approximate="tanh") if type(layer) is NewGELUActivation else None


def _siblings(module: nn.Module) -> Iterator[list[nn.Module]]:
    for path, layer in module.named_modules():
        if not _CROSS_ATTENTION.search(path):  # there, queries and keys read different inputs
            children = dict(layer.named_children())
            yield from ([children[name] for name in names] for names in _SAME_INPUT if children.keys() >= set(names))


def tuned_copy(module: nn.Module, layouts: Layouts, consume: bool) -> nn.Module:
    # In a model of 16 bits, a norm that is kept in float32 casts its result, which the fused one would not.
    is_wide = all(each.itemsize != 2 for each in module.parameters())
    rules = [partial(_lay_out_conv1d, layouts.linear), _fuse_gelu, Narrowing(), *[fuse_rms_norm] * is_wide]
    if layouts.expert is not None:
        rules += [partial(lay_out_experts, layouts.expert), partial(lay_out_stack, layouts.expert)]
    return snapshot(module, layouts.linear, rules, _siblings(module), spared=routers_of(module), consume=consume)
