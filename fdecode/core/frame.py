"""Lay out one model call: which cached columns it reuses, and which tokens it feeds.

Cached rows end at one column and new tokens follow directly, so no row has a hole (sliding windows, relative positions
and recurrent layers all need that). A row with fewer new tokens gets junk after them, which it never attends to:

    cached   fed
    . a b c  d e
    f g h i  j *      `.` is masked padding and `*` is junk, which the next call crops.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from fdecode.core.cache import Cache, Memory
from fdecode.core.model import Model
from fdecode.core.state import State
from fdecode.core.tracing import is_readable, is_traced, on_host


@dataclass(slots=True, eq=False)
class Frame:
    memory: Memory | None
    mask: Bool[Tensor, "batch width"]  # over the cached and the fed columns
    index: Int[Tensor, "batch fed"]  # of each fed column among its row's tokens: padding is before them, junk after
    in_step: bool  # every live row's last token is in the last column
    ids: Int[Tensor, "batch fed"] | None = None  # the fed tokens, when they are known to be plain new ones


def plan(model: Model, state: State, first_wanted: Int[Tensor, "batch"] | None = None) -> Frame:
    """The cheapest frame that runs each live row's tokens from index `first_wanted` (by default its last one) on."""
    cache, frame = state.cache, None
    if cache is not None:
        # After a selection, planning can drop padding that no row needs any more.
        if cache.pending and first_wanted is None and (cache.rows is None or is_traced() or cache.mask[:, 0].any()):
            frame = _in_step(cache, cache.pending)
        elif not is_traced():
            frame = _realigned(model, state, cache, state.length - 1 if first_wanted is None else first_wanted)
    if frame is None or not _fits(model, frame):
        return from_scratch(model, state, model.signature.left_padding)
    return frame


def _fits(model: Model, frame: Frame) -> bool:
    if frame.memory is None or frame.index.shape[1] > frame.memory.longest_feed():
        return False
    # Some models size their masks by the position table, whatever the positions are.
    return model.max_positions is None or frame.mask.shape[1] <= model.max_positions


def _in_step(cache: Cache, pending: tuple[Int[Tensor, "batch 1"], ...]) -> Frame:
    ids, index = pending[0], cache.seen.unsqueeze(1)
    if len(pending) > 1:
        ids, index = torch.cat(pending, dim=1), index + torch.arange(len(pending), device=index.device)
    mask = torch.constant_pad_nd(cache.mask, (0, len(pending)), True)
    return Frame(cache.selected_memory(), mask, index, True, ids)


def from_scratch(model: Model, state: State, left_padding: bool) -> Frame:
    length, width = state.length, state.prompt.ids.shape[1] + state.new_ids.shape[1]
    too_wide = model.max_positions is not None and width > model.max_positions
    if on_host(length) or (too_wide and is_readable(length)):
        width = int(length.max())
    if left_padding:
        return _frame(None, width - length, 0, width, in_step=True)
    in_step = width == 1 or (on_host(length) and bool((length == width).all()))
    return _frame(None, torch.zeros_like(length), 0, width, in_step)


def _realigned(model: Model, state: State, cache: Cache, first_wanted: Int[Tensor, "batch"]) -> Frame | None:
    """Crop each cached row to the tokens that are still its own, and line the rows up again."""
    length, width = state.length, cache.mask.shape[1]
    filled = cache.mask.sum(1)
    reused = torch.minimum(cache.seen, first_wanted.masked_fill(state.finished & (first_wanted == length - 1), width))
    busy = reused < length
    if not busy.any():
        busy, reused = ~busy, length - 1
    if model.signature.left_padding:
        # Rows with nothing to run keep their junk if that spares moving them.
        back = filled - reused
        back = back.where(busy, back.clamp(max=back[busy].max()))
    else:
        back = filled - reused[busy].min()
    kept = filled - back
    if not kept.any() or (state.prompt.block is not None and (kept < state.prompt.block).any()):
        return None
    memory, new_width = _cropped(cache, back.tolist(), int(kept.max()))
    fed = int((length - kept).max())
    in_step = bool(((length - kept == fed) | state.finished).all())
    return _frame(memory, new_width - kept, new_width, new_width + fed, in_step)


def _cropped(cache: Cache, back: list[int], new_width: int) -> tuple[Memory | None, int]:
    width = cache.mask.shape[1]
    if max(back) > cache.memory.reach(width) or (memory := cache.selected_memory()) is None:
        return None, new_width
    if any(back):
        return memory.crop(back, width, new_width), new_width
    trimmed = memory.crop(back, width, new_width) if new_width < width else None
    return (memory, width) if trimmed is None else (trimmed, new_width)


def _frame(memory: Memory | None, start: Int[Tensor, "batch"], cached: int, width: int, in_step: bool) -> Frame:
    index = torch.arange(width, device=start.device) - start[:, None]
    return Frame(memory, index >= 0, index[:, cached:], in_step)
