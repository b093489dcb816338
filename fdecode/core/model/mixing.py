"""Find linear layers whose result for a token depends on the other tokens in the call.

Some quantized layers and adapters take a statistic over the whole call. A row's logits would then move with its batch,
and with how much of it was cached.
"""

from contextlib import suppress

import torch
from jaxtyping import Float
from torch import Tensor, nn

from fdecode.core.model.code import library_of
from fdecode.core.model.layers import Layers
from fdecode.core.model.params import can_run_apart, unwatched

_TOKENS = 4


def mixing_layer(layers: Layers) -> str | None:
    """The path and class of a layer that mixes tokens, if any does. One layer of each make is tried."""
    tried: set[object] = set()
    for path, layer in zip(layers.paths, layers.layers, strict=True):
        is_linear = all(isinstance(vars(layer).get(size), int) for size in ("in_features", "out_features"))
        if not is_linear or library_of(type(layer)) == "fdecode":
            continue
        make = type(layer), *map(type, layer.parameters(recurse=False))
        if make not in tried and not (type(layer) is nn.Linear and set(make[1:]) == {nn.Parameter}):
            tried.add(make)
            if can_run_apart(layer) and _mixes(layer):
                return f"`{path}` ({type(layer).__module__}.{type(layer).__name__})"
    return None


def _mixes(layer: nn.Module) -> bool:
    """Run one token beside small ones, large ones and NaN. Calls of one shape round alike, so any gap is telling."""
    tensors = [*layer.parameters(), *layer.buffers(), torch.empty(0, device="cpu")]
    dtype = next(each.dtype for each in tensors if each.is_floating_point() and each.element_size() > 1)
    shape, generator = (1, _TOKENS, vars(layer)["in_features"]), torch.Generator().manual_seed(0)
    tokens = (torch.randn(shape, generator=generator, device="cpu") ** 3 / 8).clamp(-4, 4).to(tensors[0].device, dtype)

    def middle_token(others: float) -> Float[Tensor, "..."]:
        scales = tokens.new_tensor([others, 1, others, others])[:, None]
        return copy(tokens * scales)[0, 1].float()

    try:
        with torch.no_grad(), torch.autocast(tokens.device.type, enabled=False):
            copy = unwatched(layer)
            plain, again, *beside = map(middle_token, (1, 1, 64))
            with suppress(RuntimeError):  # a layer that takes the range of its input may refuse NaN
                beside.append(middle_token(torch.nan))
    except Exception:  # it may take other arguments, and then it cannot be tried
        return False
    slack = 4 * (again - plain).abs().mean() + max(1e-4, torch.finfo(dtype).eps / 2) * plain.abs().mean()
    return bool(slack.isfinite()) and not all((each - plain).abs().mean() <= slack for each in beside)
