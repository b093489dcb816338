"""Make a `Model` of any module or callable."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

import torch
from jaxtyping import Int, Shaped
from torch import Tensor, nn

from fdecode.core.base.errors import check_flag, describe
from fdecode.core.base.torch_internals import PyTree, uncompiled
from fdecode.core.model.model import ModelFn, ModelParts, amend, device_of
from fdecode.core.model.params import with_params
from fdecode.core.model.weights import weights_of
from fdecode.core.public import DecodeError, Model, Signature

LogitsFn: TypeAlias = Callable[..., PyTree]
"""A module or function that gives logits: alone, first in a tuple, or as `.logits`."""


def wrap(
    module: LogitsFn | Model,
    *,
    params: Mapping[str, Shaped[Tensor, "..."]] | None = None,
    differentiable: bool = False,
    tokenwise_hooks: bool = False,
) -> Model:
    """A `Model` of a transformers model, or of any module or callable that maps ids to `[batch, length, vocab]` logits.

    It copies no tensor and changes nothing. A plain module has no cache: it is given whole rows, padded on the
    right, and is called once here to find its vocabulary.

    >>> fd.wrap(torch.nn.Embedding(7, 7)).vocab_size
    7

    Args:
        module: The model. Its live weights are used.
        params: Tensors to use in place of some or all of them, keyed as in `named_parameters` or `named_buffers`.
        differentiable: Whether `init` and `forward` build an autograd graph. `token_logprobs` always does.
        tokenwise_hooks: A promise that the module's hooks and replaced `forward`s treat each token alone, as adding a
            steering vector does. Calls are then [packed](models.md#hooks), and they see all rows' tokens as one row.
    """
    if isinstance(module, Model):
        if params is not None or differentiable or tokenwise_hooks:
            raise DecodeError(
                "`params`, `differentiable` and `tokenwise_hooks` apply to a module, and this is a `Model` already."
            )
        return module
    check_flag("tokenwise_hooks", tokenwise_hooks)
    if params is not None:
        module = with_params(module, params)
    if (inner := pretrained_in(module)) is None:
        return amend(_wrap_plain(module), differentiable=differentiable)
    from fdecode.hf.wrap import wrap_pretrained

    assert isinstance(module, nn.Module)
    return amend(wrap_pretrained(module, inner, tokenwise_hooks), differentiable=differentiable)


def pretrained_in(module: object) -> Any:
    """The transformers model in `module`, if any. If transformers was never imported, there can be none."""
    if sys.modules.get("transformers") is None or not isinstance(module, nn.Module):
        return None
    from fdecode.hf.wrappers import inner_model

    return inner_model(module)


@dataclass(frozen=True, eq=False)
class _Uncached:
    module: LogitsFn

    def __call__(self, input_ids: Int[Tensor, "batch length"], *unused: None) -> tuple[Shaped[Tensor, "..."], None]:
        outputs = self.module(input_ids)
        logits = outputs[0] if isinstance(outputs, tuple) else getattr(outputs, "logits", outputs)
        if not isinstance(logits, Tensor) or logits.ndim != 3 or logits.shape[:2] != input_ids.shape:
            raise DecodeError(
                f"`module` must map ids of shape {list(input_ids.shape)} to logits of shape [batch, length, vocab], "
                f"but returned {describe(logits)}."
            )
        return logits, None


def _wrap_plain(module: LogitsFn) -> Model:
    if not callable(module):
        raise DecodeError(f"`module` must be a model or a callable from ids to logits, got a {type(module).__name__}.")
    owner = getattr(module, "__self__", module)
    fn, device = _Uncached(module), device_of(owner)
    # In train mode, dropout would draw from the generator.
    with torch.no_grad(), torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        try:
            logits, _ = fn(torch.zeros(1, 2, dtype=torch.long, device=device))
        except (TypeError, RuntimeError, IndexError) as error:
            raise DecodeError(f"`module` must take a [batch, length] tensor of ids, but raised: {error}") from error
    signature = Signature(inputs=frozenset(), cache_keyword=None, left_padding=False)
    model = Model(fn, vocab_size=logits.shape[2], device=device, signature=signature)
    parts = ModelParts(module=owner if isinstance(owner, nn.Module) else None)
    return amend(model, parts=parts, weights=weights_of(module))


def with_module(model: Model, copy: nn.Module) -> Model:
    """The model on a copy of its module."""
    if pretrained_in(copy) is not None:
        return wrap(copy, tokenwise_hooks=model.parts.tokenwise_hooks)
    module, embed = cast(nn.Module, uncompiled(model.parts.module)), model.parts.embed
    own = (copy.get_submodule(path) for path, layer in module.named_modules() if layer is embed)
    return amend(model, fn=_bound_to(copy, model.fn), parts=ModelParts(module=copy, embed=next(own, embed)))


def _bound_to(copy: nn.Module, fn: Any) -> ModelFn:
    """A function like `fn`, which is a module or one of its methods, that runs the copy instead."""
    if isinstance(fn, _Uncached):
        return _Uncached(_bound_to(copy, fn.module))
    return copy if isinstance(fn, nn.Module) else fn.__func__.__get__(copy)
