"""The stand-in's kernel for `varlen_attn`: plain attention, behind the checks of FlashAttention 2's paged form."""

import torch
from jaxtyping import Float, Int
from torch import Tensor


def flash_attention(
    query: Float[Tensor, "tokens heads dim"],
    key: Float[Tensor, "pages page groups dim"],
    value: Float[Tensor, "pages page groups dim"],
    query_starts: Int[Tensor, "rows+1"],
    key_starts: Int[Tensor, "rows+1"] | None,
    max_queries: int,
    max_keys: int,
    dropout: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float,
    window_size_left: int,
    window_size_right: int,
    seqused_k: Int[Tensor, "rows"],
    block_table: Int[Tensor, "rows most_pages"],
    num_splits: int | None = None,
) -> tuple[Float[Tensor, "..."], ...]:
    """The result, the log of each softmax's denominator, and three tensors that only a backward pass reads."""
    heads, dim = query.shape[1:]
    indices = (query_starts, seqused_k, block_table, *(() if key_starts is None else [key_starts]))
    rules = {
        "half precision": query.dtype is key.dtype is value.dtype in (torch.float16, torch.bfloat16),
        "heads of up to 256 in steps of 8": dim <= 256 and dim % 8 == 0,
        "keys and values of one shape": key.shape == value.shape and key.shape[3] == dim,
        "pages of a multiple of 256": key.shape[1] % 256 == 0,
        "a contiguous last axis": all(each.stride(-1) == 1 for each in (query, key, value, *indices)),
        "int32 indices": all(each.dtype is torch.int32 for each in indices),
        "true maxima": query_starts.diff().max() <= max_queries and seqused_k.max() <= max_keys,
    }
    if broken := [rule for rule, holds in rules.items() if not holds]:
        raise RuntimeError(f"FlashAttention needs {', and '.join(broken)}.")
    results, totals = [], []
    for queries, pages, length in zip(query.split(query_starts.diff().tolist()), block_table, seqused_k, strict=True):
        keys, values = (each[pages].flatten(0, 1)[:length].float() for each in (key, value))
        keys, values = (each.repeat_interleave(heads // each.shape[1], dim=1) for each in (keys, values))
        behind = torch.arange(length - len(queries), length)[:, None] - torch.arange(length)  # rows end together
        hidden = ((behind > window_size_left) & (window_size_left >= 0)) | ((behind < 0) & (window_size_right == 0))
        scores = (torch.einsum("qhd,khd->hqk", queries.float(), keys) * scale).masked_fill(hidden, -torch.inf)
        results.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), values))
        totals.append(scores.logsumexp(-1))
    return torch.cat(results).to(query.dtype), torch.cat(totals, dim=1), *[torch.empty(0)] * 3
