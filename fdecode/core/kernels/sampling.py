"""Find the cut of top-k and top-p on a GPU, with no sort."""

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from fdecode.core.kernels.trial import serves


def threshold_by_kernel(
    scores: Float[Tensor, "batch vocab"],
    weights: Float[Tensor, "batch vocab"] | None,
    totals: Shaped[Tensor, "batch 1"],
) -> Float[Tensor, "batch 1"] | None:
    """The score at which the weights, added up from the best score down, reach the total, or -inf if they never do.

    By default each weight is 1. The result is None where the kernel cannot run, as on a CPU.

    >>> print(fd.extend.threshold_by_kernel(torch.tensor([[2.0, 1.0, -1.0]]), None, torch.tensor([[2]])))
    None
    """
    if not serves(_check, scores):
        return None
    from fdecode.core.kernels.triton.sampling import threshold

    return threshold(scores.detach(), weights, totals.float())


def _check(device: torch.device) -> None:
    from fdecode.core.kernels.triton.sampling import threshold

    generator, ranks = torch.Generator().manual_seed(0), torch.tensor([[0], [6000]])
    scores = torch.randn(2, 9008, generator=generator)
    best, order = scores.sort(descending=True)
    for weights in (None, torch.randint(1, 9, scores.shape, generator=generator).float()):  # their sums are exact
        totals = ranks + 1.0 if weights is None else weights.gather(1, order).cumsum(1).gather(1, ranks)
        found = threshold(scores.to(device), None if weights is None else weights.to(device), totals.to(device))
        torch.testing.assert_close(found.cpu(), best.gather(1, ranks), atol=0, rtol=0)
