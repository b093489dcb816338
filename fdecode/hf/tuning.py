"""Tuning rules for transformers' own layers."""

from __future__ import annotations

from torch import nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from fdecode.tuning.packed import pack, pack_linear
from fdecode.tuning.snapshot import snapshot


def _pack_conv1d(layer: nn.Module) -> nn.Module | None:
    """`Conv1D` is a linear layer with its weight transposed."""
    return pack(layer.weight.T, layer.bias) if type(layer) is Conv1D else None


def _fuse_gelu(layer: nn.Module) -> nn.Module | None:
    """The same formula, in one kernel instead of eight."""
    return nn.GELU(approximate="tanh") if type(layer) is NewGELUActivation else None


def tuned_copy(module: nn.Module) -> nn.Module:
    return snapshot(module, [pack_linear, _pack_conv1d, _fuse_gelu])
