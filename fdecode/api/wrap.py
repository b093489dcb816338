"""Make a `Model` of any module or callable, and tune it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Int, Shaped
from torch import Tensor, nn

from fdecode.core.choose import describe
from fdecode.core.errors import DecodeError
from fdecode.core.model import Anatomy, Model, amend, check_model, device_of
from fdecode.core.signature import Signature
from fdecode.core.weights import weights_of
from fdecode.tuning.packed import pack_linear
from fdecode.tuning.snapshot import snapshot


def wrap(module: Callable[..., Any] | Model) -> Model:
    """A `Model` of a transformers model, or of any module or callable that maps ids to `[batch, length, vocab]` logits.

    It uses the live weights, and copies and changes nothing. A plain module has no cache: it is fed whole rows, with
    padding only after their tokens, and is called once here to find its vocabulary.

    >>> fd.wrap(torch.nn.Embedding(7, 7)).vocab_size
    7
    """
    if isinstance(module, Model):
        return module
    if (inner := pretrained_in(module)) is not None:
        from fdecode.hf.wrap import wrap_pretrained

        assert isinstance(module, nn.Module)
        return wrap_pretrained(module, inner)
    return _wrap_plain(module)


def optimize(model: Model) -> Model:
    """A snapshot of the model for inference, with its weights laid out for the device's fastest kernels.

    It does not see later changes to the module. Its logits differ from the original's by float rounding.
    """
    check_model(model)
    module = model.anatomy.module
    if module is None:
        raise DecodeError(
            "`optimize` cannot find the weights of a bare function. Give it a module, or a module's method."
        )
    if pretrained_in(module) is None:
        tuned = snapshot(module, [pack_linear])
        fn = _rebound(model.fn, module, tuned)
        return amend(model, fn=fn, anatomy=Anatomy(module=tuned), weights=model.weights.frozen())
    from fdecode.hf.tuning import RULES

    tuned = wrap(snapshot(module, [pack_linear, *RULES]))
    return amend(tuned, special_tokens=model.special_tokens, weights=model.weights.frozen())


def pretrained_in(module: object) -> Any:
    """The transformers model in `module`, if any. If transformers was never imported, there can be none."""
    if sys.modules.get("transformers") is None or not isinstance(module, nn.Module):
        return None
    from fdecode.hf.wrap import inner_model

    return inner_model(module)


@dataclass(frozen=True, eq=False)
class _Uncached:
    module: Callable[..., Any]

    def __call__(self, input_ids: Int[Tensor, "batch length"], *unused: None) -> tuple[Shaped[Tensor, "..."], None]:
        outputs = self.module(input_ids)
        logits = outputs[0] if isinstance(outputs, tuple) else getattr(outputs, "logits", outputs)
        if not isinstance(logits, Tensor) or logits.ndim != 3 or logits.shape[:2] != input_ids.shape:
            raise DecodeError(
                f"`module` must map ids of shape {list(input_ids.shape)} to logits of shape [batch, length, vocab], "
                f"but returned {'None' if logits is None else describe(logits)}."
            )
        return logits, None


def _wrap_plain(module: Callable[..., Any]) -> Model:
    if not callable(module):
        raise DecodeError(f"`module` must be a model or a callable from ids to logits, got a {type(module).__name__}.")
    owner = getattr(module, "__self__", module)
    fn, device = _Uncached(module), device_of(owner)
    # In train mode, dropout would draw from the generator.
    with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
        try:
            logits, _ = fn(torch.zeros(1, 2, dtype=torch.long, device=device))
        except (TypeError, RuntimeError, IndexError) as error:
            raise DecodeError(f"`module` must take a [batch, length] tensor of ids, but raised: {error}") from error
    signature = Signature(inputs=frozenset(), cache_keyword=None, left_padding=False)
    model = Model(fn, vocab_size=logits.shape[2], device=device, signature=signature)
    anatomy = Anatomy(module=owner if isinstance(owner, nn.Module) else None)
    return amend(model, anatomy=anatomy, weights=weights_of(module))


def _rebound(fn: Any, module: nn.Module, tuned: nn.Module) -> Any:
    """`fn`, which is `module` or calls one of its methods, for the tuned copy."""
    if isinstance(fn, _Uncached):
        return _Uncached(_rebound(fn.module, module, tuned))
    return tuned if fn is module else fn.__func__.__get__(tuned)
