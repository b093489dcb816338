"""Tune a `Model` for inference."""

import dataclasses
import warnings

from torch import nn

from fdecode.api.wrap import bound_to_copy, pretrained_in
from fdecode.core.model.fingerprint import fingerprint_of
from fdecode.core.model.model import ModelParts, amend
from fdecode.core.public import DecodeError, Model
from fdecode.extend import check_model
from fdecode.tuning.layers.blocked import block
from fdecode.tuning.layers.linear import Layout
from fdecode.tuning.layers.packed import pack
from fdecode.tuning.native.build import load_kernels
from fdecode.tuning.snapshot import snapshot


def optimize(model: Model, *, compile: bool = False) -> Model:
    """A snapshot of the model for inference, with its weights laid out for the device's fastest kernels.

    It does not see later changes to the module. Its logits differ from the original's by float rounding.

    >>> model = fd.wrap(torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9)))
    >>> fast = fd.optimize(model)
    >>> torch.equal(*(fd.generate(each, [[1, 2]], max_new_tokens=4) for each in (fast, model)))
    True

    Args:
        model: From `wrap`, or a `Model` of a module.
        compile: Also compile a kernel for the matmuls, for this CPU. That takes seconds the first time, and is then
            kept on disk. Without a compiler it warns, and optimizes without.
    """
    check_model(model)
    parts = model.parts
    if parts.module is None:
        raise DecodeError("`optimize` cannot find the weights of a bare function. Give it a module, or its method.")
    compile = bool(compile) and not parts.compiled and _has_compiler(model)
    if parts.optimized and not compile:
        return model
    tuned = _tuned(model, parts.module, block if compile else pack)
    fingerprint = parts.fingerprint if parts.optimized else fingerprint_of(parts.module)  # before training moves on
    parts = dataclasses.replace(tuned.parts, optimized=True, compiled=compile, fingerprint=fingerprint)
    weights, tokens = model.weights.frozen(), model.special_tokens
    return amend(tuned, parts=parts, special_tokens=tokens, weights=weights, differentiable=False)


def _tuned(model: Model, module: nn.Module, layout: Layout) -> Model:
    if pretrained_in(module) is None:
        copy = snapshot(module, layout)
        return amend(model, fn=bound_to_copy(model.fn, module, copy), parts=ModelParts(module=copy))
    from fdecode.hf.tuning.rules import tuned_copy
    from fdecode.hf.wrap import wrap_pretrained

    copy = tuned_copy(module, layout)
    return wrap_pretrained(copy, pretrained_in(copy), is_snapshot=True)


def _has_compiler(model: Model) -> bool:
    try:
        if model.device.type == "cpu":
            load_kernels()
    except (OSError, AttributeError) as error:  # the latter from a torch that lacks something
        warnings.warn(f"The model is optimized but not compiled: {error}.", stacklevel=3)
        return False
    return True
