"""Whether two ways of running a model gave the same results, up to rounding."""

from collections.abc import Sequence
from typing import TypeAlias

import torch
from jaxtyping import Float
from torch import Tensor, nn

from fdecode.hf.structure import is_experts

Results: TypeAlias = Sequence[Float[Tensor, "..."]]

_REROUTED = 0.3  # how far the results may be off as a whole, where a wrong operator would put them off by about 1


def are_close(ours: Results, expected: Results, module: nn.Module, least: float = 1e-3) -> bool:
    """The coarsest type counts, since a model of 16 bits keeps some of its weights and results in 32."""
    if [each.shape for each in ours] != [each.shape for each in expected]:
        return False
    types = {each.dtype for each in (*expected, *module.parameters()) if each.is_floating_point() and each.itemsize > 1}
    errors = [(own.float() - other.float(), other.float()) for own, other in zip(ours, expected, strict=True)]
    tolerance = max(least, *(16 * torch.finfo(each).eps for each in types))
    if all(error.abs().max() <= tolerance * size.abs().max() for error, size in errors):
        return True
    # In 16 bits, rounding sends some tokens to other experts.
    may_reroute = any(each.itemsize == 2 for each in types) and any(map(is_experts, module.modules()))
    return may_reroute and all(error.norm() <= _REROUTED * size.norm() for error, size in errors)
