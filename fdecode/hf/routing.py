"""See which experts a transformers model's tokens use, and make them use given ones.

Routers differ in how they score experts and weigh the chosen ones, but all choose by `topk`. So a replay changes only
what that returns: the weights are still the router's own, and have their gradients.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from jaxtyping import Int, Int16
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.modeling_layers import GradientCheckpointingLayer

from fdecode.core.base.torch_internals import PyTree
from fdecode.core.base.tracing import is_readable
from fdecode.core.model.layers import Layers
from fdecode.core.public import DecodeError
from fdecode.core.state.routing import Routing, as_routing, follows
from fdecode.hf.packed import is_replaced
from fdecode.hf.structure import is_experts
from fdecode.hf.twin import Survey, intercepted


class ExpertLayer(NamedTuple):
    experts: nn.Module  # or PEFT's wrapper around them
    block: nn.Module  # which holds them and their router
    family: str
    size: int  # how many experts there are


def expert_layers(layers: Layers, decoder_path: str | None) -> list[ExpertLayer]:
    """Those of the decoder, in order."""
    by_path, inside = dict(zip(layers.paths, layers.layers, strict=True)), f"{decoder_path}." if decoder_path else ""
    found = [(path, layer) for path, layer in by_path.items() if path.startswith(inside) and is_experts(layer)]
    outer = [(_without_wrappers(path), cast(Any, layer)) for path, layer in found]
    return [
        ExpertLayer(by_path[path], by_path[path.rpartition(".")[0]], own.config.model_type, own.num_experts)
        for path, own in outer
    ]


def _without_wrappers(path: str) -> str:
    return _without_wrappers(path.removesuffix(".base_layer")) if path.endswith(".base_layer") else path


def watched(experts: nn.Module, note: Callable[[Int[Tensor, "_ _"]], object]) -> dict[str, object]:
    """The changes that show `note` the indices that these experts are given."""

    def watch(_: nn.Module, call: Callable[..., PyTree], /, *arguments: PyTree, **named: PyTree) -> PyTree:
        given = (each for each in (*arguments, *named.values()) if isinstance(each, Tensor))
        note(next(each for each in given if not each.is_floating_point()))
        return call(*arguments, **named)

    return intercepted(experts, watch)


class Routers:
    """The choices of one call of `[batch, n]` tokens, which goes to the twin `module`."""

    def __init__(
        self, module: nn.Module, decoder_path: str | None, shape: torch.Size, replayed: Routing | None
    ) -> None:
        layers = expert_layers(survey := Survey(module), decoder_path)
        self.shape, self.replayed, self.seen = shape, replayed, [list[Tensor]() for _ in layers]
        changes = {each.experts: watched(each.experts, own.append) for each, own in zip(layers, self.seen, strict=True)}
        for layer, experts in () if replayed is None else zip(layers, replayed.unbind(2), strict=True):
            changes |= {
                each: intercepted(each, partial(_replay, experts, layer.size)) for each in _choosing_layers(layer)
            }
        self.module = survey.changed(changes)

    def forget(self) -> None:
        """Before the call is made anew."""
        for each in self.seen:
            each.clear()

    def used(self) -> Routing:
        """After the call. It raises unless they are those that were to be replayed."""
        if not self.seen or any(len(each) != 1 for each in self.seen):
            raise DecodeError(
                "The experts of this model cannot be recorded or replayed: a layer of them was not called exactly "
                "once, as when the model loops over its layers, or a replaced `forward` calls the original module."
            )
        batch, count = self.shape
        rows = (_last_tokens(each[0].reshape(batch, -1, each[0].shape[-1]), count, -1) for each in self.seen)
        used = as_routing([each.flatten(0, 1) for each in rows]).unflatten(0, self.shape)
        if self.replayed is not None and is_readable(used) and not follows(used, self.replayed):
            raise DecodeError(
                "This model's routers cannot be made to choose the recorded experts: they choose another number of "
                "them, may choose none, or do not choose by `topk`. Pass `replay=False`."
            )
        return used


def _choosing_layers(layer: ExpertLayer) -> Iterator[nn.Module]:
    """Under gradient checkpointing, only what is inside a decoder layer is called again for the backward pass."""
    if not isinstance(layer.block, GradientCheckpointingLayer):
        return iter([layer.block])
    others = (each for each in layer.block.children() if each is not layer.experts)
    return (each for each in others if not any(map(is_replaced, each.modules())))


def _last_tokens(values: Int[Tensor, "batch _ k"], count: int, filler: int) -> Int[Tensor, "batch count k"]:
    """An adapter may put tokens before the rows, and some layers run only their last tokens."""
    return torch.constant_pad_nd(values, (0, 0, count - values.shape[1], 0), filler)


def _replay(
    experts: Int16[Tensor, "batch n chosen"],
    count: int,
    _: nn.Module,
    call: Callable[..., PyTree],
    /,
    *arguments: PyTree,
    **named: PyTree,
) -> PyTree:
    with _Choosing(experts, count):
        return call(*arguments, **named)


class _Choosing(TorchFunctionMode):
    """Makes a `topk` over a token's experts return the given ones, and one over their groups return their groups."""

    def __init__(self, experts: Int16[Tensor, "batch n chosen"], count: int) -> None:
        super().__init__()
        self.experts, self.count = experts, count

    def __torch_function__(
        self, func: Callable[..., PyTree], types: object, args: PyTree = (), kwargs: PyTree = None
    ) -> PyTree:
        result = func(*args, **kwargs or {})
        if func not in (torch.topk, Tensor.topk) or not args:
            return result
        scores, (batch, tokens, _) = args[0], self.experts.shape
        is_by_token = scores.ndim == 2 or scores.shape[:-1] == (batch, tokens)
        # With more scores than experts, some stand for skipping, and the experts are given other indices than these.
        if not is_by_token or result.indices.shape[:-1] != scores.shape[:-1] or self.count % scores.shape[-1]:
            return result
        size = self.count // scores.shape[-1]  # of a group
        experts = _last_tokens(self.experts, scores.shape[:-1].numel() // batch, 0).to(scores.device, torch.int64)
        columns = ((experts + size - 1) // size).view(*scores.shape[:-1], -1)
        forced = torch.constant_pad_nd(scores.detach(), (1, 0)).scatter(-1, columns, torch.inf)[..., 1:]
        indices = forced.topk(result.indices.shape[-1]).indices
        return type(result)((scores.gather(-1, indices), indices))
