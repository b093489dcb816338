"""Latent attention, with nothing expanded. Its matrix moves from the cached tokens to the queries and the results.

A head's key is `[A @ latent, rotary]` and its value `B @ latent`. So `[query @ A, rest]` can attend to the cached
`[latent, rotary]` as they are, for all heads at once, and `B` then applies to the weighted sum of the latents.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from fdecode.core.cache.slots import Rows
from fdecode.core.forward.packed.batch import Tokens
from fdecode.tuning.layers.blocked import BlockedLinear
from fdecode.tuning.native.kernels import Operator
from fdecode.tuning.step.constants import Derived, Named, Weight
from fdecode.tuning.step.tracer import Tracer, Unsupported

_UNKNOWN = "its attention expands its cache by more than one matmul"


class Expansion(NamedTuple):
    tracer: Tracer
    matrix: Named | Weight
    latent: int  # the widths of a latent, of the part of a key that it gives, and of a value
    key: int
    value: int

    def queries(self, queries: Tokens) -> Tokens:
        (*_, heads, dim), tracer = queries.shape, self.tracer
        moved = queries.new_zeros(1, 1, heads, self.latent + dim - self.key)
        tracer.map(Operator.COPY, moved[..., : self.latent], self._by_head(queries[..., : self.key], of_keys=True))
        tracer.map(Operator.COPY, moved[..., self.latent :], queries[..., self.key :])
        return moved

    def results(self, latents: Tokens) -> Tokens:
        return self._by_head(latents, of_keys=False)

    def _by_head(self, inputs: Tokens, *, of_keys: bool) -> Tokens:
        """As if each head were an expert, and the token chose them all."""
        heads, source = inputs.shape[2], self.matrix if isinstance(self.matrix, Named) else self.matrix.recipe
        stack = Weight(Derived(_part_of, ((source, heads, self.key, of_keys), {}), 0), is_table=False)
        result = inputs.new_zeros(1, 1, heads, self.latent if of_keys else self.value)
        choices = self.tracer.run(torch.ops.aten.arange.default, heads, device=inputs.device)
        self.tracer.route(stack, heads, result, inputs, choices)
        return result


def expansion_of(tracer: Tracer, cached: tuple[Rows, Rows], keys: Rows, values: Rows) -> Expansion:
    """How the keys and values were made from the latent and the rotary part, which nothing else has read."""
    reached, matrices = {tracer.place(each, each.shape).value for each in cached}, []
    for line in tracer.lines:
        if any(place.value in reached for place in line.places[1:]):
            reached.add(line.places[0].value)
            if line.op is Operator.MATMUL:
                matrices.append(tracer.matrices[line.number])
            elif line.op is not Operator.COPY:
                raise Unsupported(_UNKNOWN)
    latent, rotary = cached
    if len(matrices) != 1 or (latent.shape[1], rotary.shape[1]) != (1, 1):
        raise Unsupported(_UNKNOWN)
    return Expansion(tracer, matrices[0], latent.shape[3], keys.shape[3] - rotary.shape[3], values.shape[3])


def _part_of(
    source: BlockedLinear | Float[Tensor, "latent _"], heads: int, key: int, of_keys: bool
) -> Float[Tensor, "heads _inputs _outputs"]:
    if isinstance(source, BlockedLinear) and source.bias is not None:
        raise Unsupported(_UNKNOWN)
    weight = (source.weight.restore() if isinstance(source, BlockedLinear) else source.T).unflatten(0, (heads, -1))
    return weight[:, :key] if of_keys else weight[:, key:].mT
