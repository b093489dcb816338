"""Make a snapshot of a transformers model, with a fast step if it can have one."""

import dataclasses
from typing import NamedTuple

from torch import nn

from fdecode.core.model.model import Model, amend
from fdecode.hf.freedom import FreedomOf, SnapshotFreedom
from fdecode.hf.tuning.fast_step import Step, find_step, with_step
from fdecode.hf.tuning.rules import tuned_copy
from fdecode.hf.wrap import wrap_pretrained
from fdecode.hf.wrappers import inner_model
from fdecode.tuning.layers.blocked import BlockedLinear
from fdecode.tuning.layers.linear import Layout
from fdecode.tuning.native.kernels import Kernels
from fdecode.tuning.step.constants import outline, parts_of


class Findings(NamedTuple):
    """What the trial and the recording found. It holds for any weights of a model with the same `outline`."""

    outline: object
    freedom: SnapshotFreedom
    step: Step | str  # or why there is none


def snapshot_pretrained(
    module: nn.Module, layout: Layout, kernels: Kernels | None, findings: Findings | None, consume: bool
) -> tuple[Model, Findings]:
    parts = parts_of(copy := tuned_copy(module, layout, consume))
    inner = inner_model(copy)
    assert inner is not None
    shape = outline(parts)
    findings = findings if findings is not None and findings.outline == shape else None
    model = wrap_pretrained(copy, inner, findings and findings.freedom)
    if findings is None:
        assert isinstance(model.parts.freedom, FreedomOf)
        freedom = SnapshotFreedom(model.parts.freedom.of_module(False))
        model = amend(model, parts=dataclasses.replace(model.parts, freedom=freedom))
        step = "it needs our kernels" if kernels is None else find_step(model, freedom.freedom, parts, kernels)
        findings = Findings(shape, freedom, step)
    if kernels is None or isinstance(findings.step, str):
        return model, findings
    # Rounded inputs magnify the least difference, so they are for models whose usual calls all take the fast step.
    if not model.is_encoder_decoder and not model.signature.media:
        for layer in copy.modules():
            if isinstance(layer, BlockedLinear):
                layer.use_integers()
    return with_step(model, findings.step, parts, kernels), findings
