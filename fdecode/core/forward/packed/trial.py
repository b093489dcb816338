"""Try an attention kernel against plain torch, since what it takes depends on the device and on torch's version."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch

from fdecode.core.forward.packed.batch import Scoring, Segment
from fdecode.core.forward.packed.torch_attention import TorchAttention

_PREFIX, _TAILS = 150, (5, 120, 40)  # of the rows, of which the first two share the prefix
_QUERIES = ((1, 1, 1), (3, 1, 40))  # of each row, in a decode step and in another call


def fault_of(
    kind: Callable[[Sequence[Segment]], TorchAttention],
    device: torch.device,
    dtype: torch.dtype,
    heads: int,
    groups: int,
    dim: int,
) -> str | None:
    """Why the kernel cannot serve such heads, or None if it can."""
    generator = torch.Generator().manual_seed(0)
    slots = np.random.default_rng(0).permutation(_PREFIX + sum(_TAILS)) + 1
    prefix, *tails = np.split(slots, np.cumsum([_PREFIX, *_TAILS[:-1]]))
    rows = [np.append(prefix, tails[0]), np.append(prefix, tails[1]), tails[2]]
    keys, values = torch.randn(2, groups, len(slots) + 1, dim, generator=generator, device="cpu").to(dtype)
    try:
        for counts, window in itertools.product(_QUERIES, (None, 4)):
            segments, scoring = list(map(Segment, rows, counts, np.cumsum([0, *counts]).tolist())), Scoring(0.1, window)
            queries = torch.randn(1, sum(counts), heads, dim, generator=generator, device="cpu").to(dtype)
            found = kind(segments).attend(queries.to(device), keys.to(device), values.to(device), scoring)
            expected = TorchAttention(segments).attend(queries.float(), keys.float(), values.float(), scoring)
            torch.testing.assert_close(found.float().cpu(), expected, atol=0.03, rtol=0.03)
    except torch.OutOfMemoryError:
        raise
    except (AssertionError, RuntimeError, TypeError) as error:
        return f"its trial failed with {type(error).__name__}: {' '.join(str(error).split()):.200}"
    return None
