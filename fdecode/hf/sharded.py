"""Copies of a module under `fully_shard` that one rank can run by itself."""

from collections.abc import Mapping

import torch
from jaxtyping import Shaped
from torch import Tensor, nn

from fdecode.core.base.torch_internals import hooks_in, is_sharding_hook
from fdecode.core.model.params import with_params
from fdecode.hf.twin import is_tensor_parallel


def is_fully_sharded(module: nn.Module) -> bool:
    """Whether `fully_shard` alone splits its weights. Tensor parallelism beside it has layers that need all ranks."""
    attributes = [vars(layer) for layer in module.modules()]
    has_hooks = any(is_sharding_hook(hook) for own in attributes for kind in hooks_in(own) for hook in kind.values())
    return has_hooks and not any(is_tensor_parallel(own.get("forward")) for own in attributes)


def without_shards(module: nn.Module, weights: Mapping[str, Shaped[Tensor, "..."]]) -> nn.Module:
    """A copy with these whole weights. All others are NaN, and take no memory."""
    own = dict(module.named_parameters(remove_duplicate=False))
    given = {id(own[name]): each for name, each in weights.items()}
    like = next(iter(weights.values()), torch.zeros(()))

    def whole(weight: Shaped[Tensor, "*shape"]) -> Shaped[Tensor, "*shape"]:
        return given[id(weight)] if id(weight) in given else like.new_full((), torch.nan).expand(weight.shape)

    return _unhooked(with_params(module, {name: whole(each) for name, each in module.named_parameters()}))


def with_stand_ins(module: nn.Module) -> nn.Module:
    """A copy for a trial of its code. Its weights are random, and are all views of one tensor."""
    own = {name: each for name, each in module.named_parameters() if each.is_floating_point()}
    generator, most = torch.Generator().manual_seed(0), max(each.numel() for each in own.values())
    pattern = 0.02 * torch.randn(min(most, 2**20 + 7), generator=generator, device="cpu")
    kinds = {(each.dtype, each.device) for each in own.values()}
    values = {(dtype, device): pattern.to(device, dtype).repeat(-(-most // len(pattern))) for dtype, device in kinds}

    def stand_in(weight: Shaped[Tensor, "*shape"]) -> Shaped[Tensor, "*shape"]:
        random = values[weight.dtype, weight.device][: weight.numel()].view(weight.shape)
        return nn.Parameter(random if weight.ndim > 1 else 1 + random, requires_grad=False)

    return _unhooked(with_params(module, {name: stand_in(each) for name, each in own.items()}))


def _unhooked(copy: nn.Module) -> nn.Module:
    for hooks in (hooks for layer in copy.modules() for hooks in hooks_in(vars(layer))):
        for key in [key for key, hook in hooks.items() if is_sharding_hook(hook)]:
            del hooks[key]
    return copy
