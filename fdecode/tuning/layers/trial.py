"""Choose a kernel by timing it on this processor, since the best one differs between makers and generations."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from jaxtyping import Float
from torch import Tensor, nn

_WEIGHTS = 2**23  # in each round: too many for a core's caches, as a model's are
_ROUNDS = 4
_NOISE = 1.15  # times that differ by less count as equal

Kind = TypeVar("Kind", bound=Callable[..., nn.Module])
"""Makes a layer of a weight and a bias."""


def faster_kind(kinds: tuple[Kind, ...], weight: Float[Tensor, "outputs inputs"]) -> Kind | None:
    """The fastest kind of layer for such a weight, if it beats the default at one row or eight and loses at neither."""
    outputs, inputs = weight.shape
    outputs = min(outputs, _WEIGHTS // inputs // 64 * 64 or 64)
    return _trial(kinds, outputs, inputs, weight.dtype, weight.is_contiguous())


@functools.cache
def _trial(kinds: tuple[Kind, ...], outputs: int, inputs: int, dtype: torch.dtype, by_rows: bool) -> Kind | None:
    like = torch.empty(outputs, inputs, dtype=dtype) if by_rows else torch.empty(inputs, outputs, dtype=dtype).T
    weights = [torch.ones_like(like) for _ in range(min(64, max(1, _WEIGHTS // like.numel())))]
    default = [functools.partial(nn.functional.linear, weight=weight) for weight in weights]
    contenders = [default, *([kind(weight, None).forward for weight in weights] for kind in kinds)]
    seconds = torch.tensor([best_times(contenders, torch.ones(rows, inputs, dtype=dtype)) for rows in (1, 8)])
    gains = seconds[:, :1] / seconds[:, 1:]
    best = int(gains[0].argmax())  # the kinds differ only at one row
    return kinds[best] if gains[:, best].max() > _NOISE and gains[:, best].min() > 1 / _NOISE else None


def best_times(
    contenders: Sequence[Sequence[Callable[..., object]]], inputs: Float[Tensor, "rows inputs"]
) -> list[float]:
    """Each contender's best time to run all its layers, from interleaved rounds."""
    best = [torch.inf] * len(contenders)
    for _ in range(_ROUNDS):
        for index, layers in enumerate(contenders):
            started = time.perf_counter()
            for layer in layers:
                layer(inputs)
            best[index] = min(best[index], time.perf_counter() - started)
    return best
