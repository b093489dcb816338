"""Plan one padded call: which cached positions it reuses, and which tokens it runs (the query).

Cached rows end at the same position and the query follows directly, so no row has a hole. Sliding windows, relative
positions and recurrent layers all need that. A row with fewer tokens to run is padded on the right:

    cached   query
    . a b c  d e      `.` is left padding, which is masked.
    f g h i  j *      `*` is right padding: no token attends to it, and the next call crops it.
"""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from fdecode.core.base.shapes import resize_mask
from fdecode.core.base.tracing import is_readable, is_traced, on_host
from fdecode.core.base.transfers import fetch, mirrored, send
from fdecode.core.cache.cache import Cache, KVCache
from fdecode.core.model.model import Model
from fdecode.core.state.host import host_copies
from fdecode.core.state.media import has_later
from fdecode.core.state.state import State


@dataclass(slots=True, eq=False)
class CallPlan:
    kv: KVCache | None  # None for a prefill
    mask: Bool[Tensor, "batch width"]  # of the cached positions and the query: False on left padding
    index: Int[Tensor, "batch query"]  # of each query token within its row: negative on left padding
    aligned: bool  # no live row has right padding
    ids: Int[Tensor, "batch query"] | None = None  # the query, in a plain decode step


def plan_call(model: Model, state: State, wanted: Int[Tensor, "batch wanted"] | None = None) -> CallPlan:
    """The cheapest call that runs each live row's tokens from its first `wanted` one (by default its last) on.

    On an accelerator it is planned on the host, unless a transform hides the values.
    """
    device, cache = state.device, state.cache
    if device.type == "cpu" or is_traced():
        return _plan(model, state, wanted)
    if cache is not None and cache.pending and wanted is None and cache.rows is None and not cache.kv.stores():
        return _plan(model, state, None)  # it reads nothing
    (state,) = host_copies([state], *() if wanted is None else [wanted])
    plan = _plan(model, state, None if wanted is None else fetch(wanted))
    ids = None if plan.ids is None else send(plan.ids, device)
    return replace(plan, mask=mirrored(plan.mask, device), index=mirrored(plan.index, device), ids=ids)


def _plan(model: Model, state: State, wanted: Int[Tensor, "batch wanted"] | None) -> CallPlan:
    cache, plan = state.cache, None
    if cache is not None and not (torch.compiler.is_compiling() and cache.kv.stores()):
        if cache.pending and wanted is None and _is_tight(cache) and cache.kv.can_go_on():
            plan = _plan_decode(cache, cache.pending)
        elif not is_traced():
            plan = _plan_after_edits(model, state, cache, state.length - 1 if wanted is None else wanted[:, 0])
    if plan is None or not _fits(model, plan):
        return plan_prefill(model, state, model.signature.left_padding)
    return plan


def _is_tight(cache: Cache) -> bool:
    """After `select_rows`, the slower path can drop padding that no row needs any more."""
    return cache.rows is None or is_traced() or bool(cache.mask[:, 0].any())


def _fits(model: Model, plan: CallPlan) -> bool:
    if plan.kv is None or plan.index.shape[1] > plan.kv.max_query_length():
        return False
    # Some models size their masks by the position table, whatever the positions are.
    return model.max_positions is None or plan.mask.shape[1] <= model.max_positions


def _plan_decode(cache: Cache, pending: tuple[Int[Tensor, "batch _"], ...]) -> CallPlan:
    ids, index = pending[0] if len(pending) == 1 else torch.cat(pending, dim=1), cache.cached_length.unsqueeze(1)
    if ids.shape[1] > 1:
        index = index + torch.arange(ids.shape[1], device=index.device)
    return CallPlan(cache.selected_kv(), resize_mask(cache.mask, cache.mask.shape[1] + ids.shape[1]), index, True, ids)


def plan_prefill(model: Model, state: State, left_padding: bool) -> CallPlan:
    """A call that runs whole rows. Where lengths are free to read, it leaves out padding that no row needs."""
    length, width = state.length, state.prompt.ids.shape[1] + state.new_ids.shape[1]
    too_wide = model.max_positions is not None and width > model.max_positions
    if on_host(length) or (too_wide and is_readable(length)):
        width = int(length.max())
    if left_padding:
        return _lay_out(None, width - length, 0, width, aligned=True)
    aligned = width == 1 or (on_host(length) and bool((length == width).all()))
    return _lay_out(None, torch.zeros_like(length), 0, width, aligned)


def _plan_after_edits(model: Model, state: State, cache: Cache, first_needed: Int[Tensor, "batch"]) -> CallPlan | None:
    """Crop each cached row to the tokens that are still valid, and align the rows at the right again."""
    length, width, filled = state.length, cache.mask.shape[1], cache.mask.sum(1)
    reusable = first_needed.masked_fill(state.finished & (first_needed == length - 1), width)
    reused = torch.minimum(cache.cached_length, reusable)
    busy = reused < length
    if not busy.any():
        busy, reused = ~busy, length - 1
    reused = cache.resumable(reused).where(busy, reused)
    if model.signature.left_padding:
        # Rows with nothing to run keep their right padding if that spares moving them.
        back = filled - reused
        back = back.where(busy, back.clamp(max=back[busy].max()))
    else:
        back = filled - reused[busy].min()
    kept, block_length = filled - back, state.prompt.block_length
    if not kept.any() or (block_length is not None and (kept < block_length).any()):
        return None
    if has_later(media := state.prompt.media) and any(
        later.start < count < later.end for own, count in zip(media, kept.tolist(), strict=True) for later in own.later
    ):
        return None
    if cache.kv.recurrence() and ((cache.resumable(kept) < kept) | (kept == 0))[busy].any():
        return None  # a recurrent state cannot skip the padding of a row that starts anew
    kv, cached = _cropped(cache, back.tolist(), int(kept.max()))
    query = int((length - kept).max())
    aligned = bool(((length - kept == query) | state.finished).all())
    return _lay_out(kv, cached - kept, cached, cached + query, aligned)


def _cropped(cache: Cache, back: list[int], new_width: int) -> tuple[KVCache | None, int]:
    width = cache.mask.shape[1]
    if max(back) > cache.kv.max_rewind(width) or (kv := cache.selected_kv()) is None:
        return None, new_width
    if any(back):
        return kv.crop(back, width, new_width), new_width
    narrower = kv.crop(back, width, new_width) if new_width < width else None
    return (kv, width) if narrower is None else (narrower, new_width)


def _lay_out(kv: KVCache | None, padding: Int[Tensor, "batch"], cached: int, width: int, aligned: bool) -> CallPlan:
    index = torch.arange(width, device=padding.device) - padding[:, None]
    return CallPlan(kv, index >= 0, index[:, cached:], aligned)
