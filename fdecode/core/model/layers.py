"""A module's layers, listed once, so that looking them over at every step is cheap."""

from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from operator import contains, is_

from jaxtyping import Shaped
from torch import Tensor, nn

from fdecode.core.base.torch_internals import COMPILED, registries, uncompiled


class Layers:
    """The layers as they were when it was made. Its loops are those of the standard library, for speed."""

    def __init__(self, module: nn.Module) -> None:
        named = dict(module.named_modules())
        self.paths, self.layers = list(named), list(named.values())
        self.attributes = list(map(vars, self.layers))
        self.own_parameters, self.own_buffers, self.own_children = zip(*map(registries, self.layers), strict=True)
        self.children = self._children()
        self.has_compiled = any(uncompiled(layer) is not layer for layer in self.layers)

    def _children(self) -> list[nn.Module | None]:
        return list(chain.from_iterable(map(dict.values, self.own_children)))

    def is_current(self) -> bool:
        """Whether no layer has been added, removed or replaced since."""
        return self._children() == self.children

    def parameters(self) -> list[Shaped[Tensor, "..."] | None]:
        """What their parameters are now, with repeats."""
        return list(chain.from_iterable(map(dict.values, self.own_parameters)))

    def tensors(self) -> Iterator[Shaped[Tensor, "..."] | None]:
        """Those and their buffers."""
        return chain.from_iterable(map(dict.values, chain(self.own_parameters, self.own_buffers)))

    def is_compiled(self) -> bool:
        return self.has_compiled or any(map(contains, self.attributes, repeat(COMPILED)))


def is_rescaling(layer: nn.Module) -> bool:
    """Whether it is a dynamic or long RoPE, which sets its own frequencies in each call."""
    kind = str(vars(layer).get("rope_type"))
    return "dynamic" in kind or "longrope" in kind


def are_same(first: Sequence[object], second: Sequence[object]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))
