"""The stand-in's kernel for `varlen_attn`: plain attention, behind the checks of FlashAttention 2."""

import torch
from jaxtyping import Float, Int
from torch import Tensor


def flash_attention(
    query: Float[Tensor, "tokens heads dim"],
    key: Float[Tensor, "keys groups dim"],
    value: Float[Tensor, "keys groups dim"],
    query_starts: Int[Tensor, "rows+1"],
    key_starts: Int[Tensor, "rows+1"],
    max_queries: int,
    max_keys: int,
    dropout: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float,
    window_size_left: int,
    window_size_right: int,
    **unused: None,
) -> tuple[Float[Tensor, "..."], ...]:
    """The result, the log of each softmax's denominator, and three tensors that only a backward pass reads."""
    heads, dim = query.shape[1:]
    indices = query_starts, key_starts
    rules = {
        "half precision": query.dtype is key.dtype is value.dtype in (torch.float16, torch.bfloat16),
        "heads of up to 256 in steps of 8": dim <= 256 and dim % 8 == 0,
        "keys and values of one shape": key.shape == value.shape and key.shape[2] == dim,
        "a contiguous last axis": all(each.stride(-1) == 1 for each in (query, key, value, *indices)),
        "int32 indices": all(each.dtype is torch.int32 for each in indices),
        "true maxima": query_starts.diff().max() <= max_queries and key_starts.diff().max() <= max_keys,
    }
    if broken := [rule for rule, holds in rules.items() if not holds]:
        raise RuntimeError(f"FlashAttention needs {', and '.join(broken)}.")
    results, totals = [], []
    rows = (
        query.split(query_starts.diff().tolist()),
        *(each.float().split(key_starts.diff().tolist()) for each in (key, value)),
    )
    for queries, keys, values in zip(*rows, strict=True):
        length = len(keys)
        keys, values = (each.repeat_interleave(heads // each.shape[1], dim=1) for each in (keys, values))
        behind = torch.arange(length - len(queries), length)[:, None] - torch.arange(length)  # rows end together
        hidden = ((behind > window_size_left) & (window_size_left >= 0)) | ((behind < 0) & (window_size_right == 0))
        scores = (torch.einsum("qhd,khd->hqk", queries.float(), keys) * scale).masked_fill(hidden, -torch.inf)
        results.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), values))
        totals.append(scores.logsumexp(-1))
    return torch.cat(results).to(query.dtype), torch.cat(totals, dim=1), *[torch.empty(0)] * 3
