"""Make a snapshot of a transformers model, with a fast step if it can have one."""

import dataclasses
from functools import partial
from typing import NamedTuple, cast

from torch import nn

from fdecode.core.base.torch_internals import uncompiled
from fdecode.core.model.model import Model, ModelParts, amend
from fdecode.core.model.rebinding import drop_trainers
from fdecode.hf.capability import FixedCapability, LiveCapability
from fdecode.hf.tuning.fast_step import Step, find_step, with_step
from fdecode.hf.tuning.rules import tuned_copy
from fdecode.hf.wrap import wrap_pretrained
from fdecode.hf.wrappers import inner_model
from fdecode.tuning.layers.blocked import BlockedLinear
from fdecode.tuning.layers.experts import BlockedStack
from fdecode.tuning.layers.linear import Layouts
from fdecode.tuning.native.attention import NativeAttention
from fdecode.tuning.native.kernels import Kernels
from fdecode.tuning.step.constants import outline, parts_of


class Findings(NamedTuple):
    """What the trial and the recording found. It holds for any weights of a model with the same `outline`."""

    outline: object
    capability: FixedCapability
    step: Step | str  # or why there is none


def snapshot_pretrained(
    original: ModelParts, layouts: Layouts, kernels: Kernels | None, findings: Findings | None, consume: bool
) -> tuple[Model, Findings]:
    assert original.module is not None
    copy = tuned_copy(cast(nn.Module, uncompiled(original.module)), layouts, consume)
    if kernels is not None:  # which choose their own precision
        drop_trainers(copy)
    parts, inner = parts_of(copy), inner_model(copy)
    assert inner is not None
    shape = outline(parts), original.tokenwise_hooks
    findings = findings if findings is not None and findings.outline == shape else None
    model = wrap_pretrained(copy, inner, original.tokenwise_hooks, findings and findings.capability)
    if findings is None:
        assert isinstance(model.parts.capability, LiveCapability)
        capability = model.parts.capability.of_module(False)
        step = "it needs our kernels" if kernels is None else find_step(model, capability, parts, kernels)
        findings = Findings(shape, FixedCapability(capability), step)
    attentions = () if kernels is None else (partial(NativeAttention, kernels),)
    model = amend(model, parts=dataclasses.replace(model.parts, capability=findings.capability, attentions=attentions))
    if kernels is None or isinstance(findings.step, str):
        return model, findings
    # Rounded inputs magnify the least difference, so they are for models whose usual calls all take the fast step.
    if not model.is_encoder_decoder and not model.signature.media:
        for layer in copy.modules():
            if isinstance(layer, BlockedLinear | BlockedStack):
                layer.use_integers()
    return with_step(model, findings.step, parts, kernels), findings
