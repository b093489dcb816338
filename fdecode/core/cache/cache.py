"""A state's KV cache, and the bookkeeping that says how much of it each row may still use.

A cache that is a table follows `rewind` and `select_rows` at once, and so lets go of tokens that it no longer needs.
For other caches, and where that would wait for an accelerator, they only update the bookkeeping. The cache follows in
`forward`, once the call is planned.
"""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from fdecode.core.base.errors import DecodeError
from fdecode.core.base.pytrees import evolve, state_dataclass, static, take_rows
from fdecode.core.base.shapes import last_columns
from fdecode.core.base.torch_internals import PyTree, tree_flatten, tree_map, tree_map_only, tree_unflatten
from fdecode.core.base.tracing import is_traced, on_host, with_grad
from fdecode.core.base.transfers import fetch, fetch_all, is_known, mirrored, send
from fdecode.core.cache.pool import Pool
from fdecode.core.cache.tape import Tape
from fdecode.core.model.packing import Recurrence
from fdecode.core.model.weights import WeightsVersion

UNLIMITED = sys.maxsize
_PER_ROW = ("mask", "cached_length", "pending", "adapted_from", "rope_scale", "is_kept")


class KVCache(ABC):
    """What a model keeps between calls, for rows of equally many positions.

    A method returns None if this kind of cache cannot do it. The caller then recomputes, which is always right.
    """

    @abstractmethod
    def max_rewind(self, width: int) -> int:
        """How many of its `width` positions `crop` can take back."""

    @abstractmethod
    def select(self, rows: Int[Tensor, "rows"]) -> KVCache | None:
        """The given rows."""

    @abstractmethod
    def crop(self, back: list[int], width: int, new_width: int) -> KVCache | None:
        """Drop each row's last `back[row]` positions, and right-align what is left in `new_width` positions."""

    @abstractmethod
    def join(self, others: Sequence[KVCache]) -> KVCache | None:
        """Its rows, then those of the others, which have the same width."""

    def max_query_length(self) -> int:
        """How many tokens one call may add to it."""
        return UNLIMITED

    def recurrence(self) -> Recurrence | None:
        """Of the layers that it keeps checkpoints for, if any."""
        return None

    def reruns(self, back: list[int], width: int) -> list[int]:
        """How many of each row's last positions a call runs again, if it must drop `back`: all since a checkpoint."""
        return back

    def can_go_on(self) -> bool:
        """Whether a call can add to its last position."""
        return True

    def is_table(self) -> bool:
        """Whether it only names its tokens, so that changing it copies nothing."""
        return False

    def only(self, kept: Bool[Tensor, "batch width"]) -> KVCache:
        """Its last `width` positions, of which only the `kept` ones will be read. This is asked only of a table."""
        raise NotImplementedError

    def blank(self, rows: int, width: int) -> KVCache | None:
        """Rows of nothing but padding, which can join it."""
        return None

    def stores(self) -> list[Pool | Tape]:
        """Those that its tables point into. `torch.compile` can read none."""
        return []

    def open(self) -> PyTree:
        """What the model's `fn` takes as its cache."""
        return self


@state_dataclass
class Cache:
    """A row has left padding, then `cached_length` valid positions, then right padding or rewound tokens."""

    kv: KVCache
    mask: Bool[Tensor, "batch width"]
    cached_length: Int[Tensor, "batch"]
    # The tokens appended since the last call, as long as every live row ends at the last position and took each one.
    # The next call is then a plain decode step, which is planned without reading a value on the host.
    pending: tuple[Int[Tensor, "batch _"], ...] | None
    version: WeightsVersion = static()
    left_padding: bool = static()  # whether its model lets rows start at different positions
    differentiable: bool = static()
    rows: Int[Tensor, "batch"] | None = None  # the row of `kv` that each row reads, if not its own
    adapted_from: Int[Tensor, "batch"] | None = None  # where an activated adapter was switched on, if anywhere
    rope_scale: Int[Tensor, "batch"] | None = None  # at which each row was computed, if any was rescaled
    is_kept: Bool[Tensor, "batch"] | None = None  # which rows `keep_cache` has carried over from another model, if any

    def check_weights(self, version: WeightsVersion) -> None:
        if (difference := self.version.difference(version)) is not None:
            raise DecodeError(
                f"The cache of this `state` was computed with other weights than `model` has now: {difference}. Keep a "
                "state for each model, and after a change go on from `fd.without_cache(state)`, or keep the old "
                "cache on purpose by calling `fd.keep_cache(model, state)` after the change."
            )

    def select(self, rows: Int[Tensor, "rows"]) -> Cache:
        rows = mirrored(rows, self.mask.device)
        own = take_rows({name: getattr(self, name) for name in _PER_ROW}, rows)
        mask, rows = own["mask"], rows if self.rows is None else self.rows[rows]
        selected = evolve(self, **own, rows=rows)
        if not is_known(rows) or not self.kv.is_table() or not len(rows) or (kv := self.kv.select(fetch(rows))) is None:
            return selected
        if not (kept := fetch(mask))[:, 0].any():  # padding that no row needs any more
            width = max(1, int(kept.sum(1).max()))
            mask, kv = mask[:, -width:], kv.only(kept[:, -width:])
        return evolve(selected, kv=kv, mask=mask, rows=None)

    def selected_kv(self) -> KVCache | None:
        return self.kv if self.rows is None else self.kv.select(self.rows)

    def reusable(self, most: Int[Tensor, "batch"]) -> Int[Tensor, "batch"]:
        """How many of each row's first tokens a call can go on from, up to `most`."""
        length = self.cached_length.minimum(most)
        return self.resumable(length if self.left_padding else length.clamp(max=length.min()))

    def resumable(self, length: Int[Tensor, "batch"]) -> Int[Tensor, "batch"]:
        """These numbers of cached tokens, each lowered to a checkpoint if the model has recurrent layers."""
        if is_traced() or self.kv.recurrence() is None or (kv := self.selected_kv()) is None:
            return length
        mask, known = fetch_all([self.mask, length])
        filled = mask.sum(1)
        reruns = filled.new_tensor(kv.reruns((filled - known).tolist(), mask.shape[1]))
        return mirrored((filled - reruns).clamp(min=0), length.device)

    def forget_after(self, length: Int[Tensor, "batch"]) -> Cache:
        kv, length = self.kv, self.cached_length.minimum(send(length, self.mask.device))
        if on_host(length) and kv.is_table() and self.rows is None:
            kv = kv.only(self.mask & (self.mask.cumsum(1) <= length[:, None]))
        return evolve(self, kv=kv, cached_length=length, pending=None)

    def blank(self, rows: int) -> Cache | None:
        """The cache of rows that have run nothing yet."""
        if (kv := self.kv.blank(rows, 1)) is None:
            return None
        mask, length = self.mask.new_zeros(rows, 1), self.cached_length.new_zeros(rows)
        return evolve(self, **dict.fromkeys((*_PER_ROW, "rows")) | {"mask": mask, "cached_length": length}, kv=kv)

    def switched_on(self) -> Int[Tensor, "batch"]:
        return torch.full_like(self.cached_length, UNLIMITED) if self.adapted_from is None else self.adapted_from

    def scales(self) -> Int[Tensor, "batch"]:
        return torch.zeros_like(self.cached_length) if self.rope_scale is None else self.rope_scale

    def kept_rows(self) -> Bool[Tensor, "batch"]:
        return torch.zeros_like(self.cached_length, dtype=torch.bool) if self.is_kept is None else self.is_kept

    def compact(self) -> Cache | None:
        """The cache without the rows and tokens that it no longer reads, or None if it cannot be used without them."""
        return self if self.rows is None and self.mask.sum(1).equal(self.cached_length) else join_caches([self])

    def __repr__(self) -> str:
        return f"Cache(positions={self.mask.shape[-1]})"


@state_dataclass
class TreeCache(KVCache):
    """A user's own cache. It is kept flat, so that a model that appends to the list it is given harms no state."""

    leaves: list[PyTree]
    structure: PyTree = static()
    length_axis: int | None = static()

    def open(self) -> PyTree:
        return tree_unflatten(self.leaves, self.structure) if self.structure else self.leaves[0]

    def max_rewind(self, width: int) -> int:
        return 0 if self.length_axis is None and self.leaves else UNLIMITED

    def select(self, rows: Int[Tensor, "rows"]) -> KVCache:
        return take_rows(self, rows)

    def crop(self, back: list[int], width: int, new_width: int) -> KVCache | None:
        axis = self.length_axis
        if axis is None:
            return None if self.leaves else self
        return tree_map_only(Tensor, lambda leaf: crop_rows(leaf, back, new_width, axis), self)

    def join(self, others: Sequence[KVCache]) -> KVCache | None:
        return join_rows([self, *others])


def as_kv_cache(cache: PyTree, mask: Bool[Tensor, "batch width"], length_axis: int | None) -> KVCache | None:
    """Check the cache that a model's `fn` returned, and wrap it if it is the user's own."""
    if cache is None or isinstance(cache, KVCache):
        return cache
    leaves, structure = ([cache], None) if isinstance(cache, Tensor) else tree_flatten(cache)
    batch, width = mask.shape
    for leaf in leaves:
        if leaf is None:
            continue
        if not isinstance(leaf, Tensor) or leaf.ndim == 0 or leaf.shape[0] != batch:
            found = f"shape {list(leaf.shape)}" if isinstance(leaf, Tensor) else f"a {type(leaf).__name__}"
            raise DecodeError(f"The cache that `fn` returns must hold tensors with {batch} rows first, got {found}.")
        if length_axis is not None and not (-leaf.ndim < length_axis < leaf.ndim and leaf.shape[length_axis] == width):
            raise DecodeError(
                f"`cache_length_axis` is {length_axis}, but after {width} positions `fn` returned a cached tensor of "
                f"shape {list(leaf.shape)}. Name the right axis, or none."
            )
    return TreeCache(leaves, structure, length_axis)


def crop_rows(
    tensor: Shaped[Tensor, "batch ..."], back: list[int], new_width: int, axis: int
) -> Shaped[Tensor, "batch ..."]:
    """`KVCache.crop` for one tensor: a view if the rows agree, otherwise a copy."""
    end = tensor.shape[axis] - back[0]
    if len(set(back)) == 1 and new_width <= end:
        return tensor.narrow(axis, end - new_width, new_width)
    shape = list(tensor.shape)
    shape[axis] = new_width
    into = tensor.new_empty(shape)
    for row, dropped in enumerate(back):  # this is faster than `gather`
        end = tensor.shape[axis] - dropped
        count = min(end, new_width)
        into[row : row + 1].narrow(axis, new_width - count, count).copy_(
            tensor[row : row + 1].narrow(axis, end - count, count)
        )
        if count < new_width:  # masked, but a NaN there would still reach the output
            into[row : row + 1].narrow(axis, 0, new_width - count).zero_()
    return into


def join_rows(trees: Sequence[PyTree]) -> PyTree:
    """Join trees along the batch, or give None unless they agree in all else."""
    flat = [tree_flatten(tree) for tree in trees]
    layouts = [([getattr(leaf, "shape", ())[1:] for leaf in leaves], structure) for leaves, structure in flat]
    if any(layout != layouts[0] for layout in layouts):
        return None
    return tree_map(lambda *leaves: None if leaves[0] is None else torch.cat(leaves), *trees)


def join_caches(caches: Sequence[Cache]) -> Cache | None:
    """The rows of them all, or None if their kind cannot be joined."""
    lengths = torch.cat([cache.cached_length for cache in caches])
    if not caches[0].left_padding:  # all rows must start at position 0, and so keep equally many
        lengths = lengths.clamp(max=lengths.min())
    width, parts = int(lengths.max()), lengths.split([len(cache.cached_length) for cache in caches])
    differentiable = any(cache.differentiable for cache in caches)

    def joined() -> KVCache | None:
        kvs = [kv for cache, kept in zip(caches, parts, strict=True) if (kv := _cropped(cache, kept.tolist(), width))]
        return kvs[0].join(kvs[1:]) if len(kvs) == len(caches) else None

    if not width or (kv := with_grad(differentiable, joined)) is None:
        return None
    optional = {"adapted_from": Cache.switched_on, "rope_scale": Cache.scales, "is_kept": Cache.kept_rows}
    by_row = {
        name: torch.cat([read(cache) for cache in caches])
        for name, read in optional.items()
        if any(getattr(cache, name) is not None for cache in caches)
    }
    mask = last_columns(lengths, width)
    return evolve(caches[0], kv=kv, mask=mask, cached_length=lengths, pending=None, rows=None, **by_row)


def join_or_blank(caches: Sequence[Cache | None], rows: Sequence[int]) -> Cache | None:
    """`join_caches`, where None stands for so many rows that have run nothing yet."""
    if (some := next((cache for cache in caches if cache is not None), None)) is None:
        return None
    filled = [own for cache, count in zip(caches, rows, strict=True) if (own := cache or some.blank(count))]
    return join_caches(filled) if len(filled) == len(caches) else None


def _cropped(cache: Cache, kept: list[int], new_width: int) -> KVCache | None:
    width = cache.mask.shape[1]
    back = [filled - count for filled, count in zip(cache.mask.sum(1).tolist(), kept, strict=True)]
    if max(back) > cache.kv.max_rewind(width) or (kv := cache.selected_kv()) is None:
        return None
    return kv.crop(back, width, new_width) or (kv if width == new_width and not any(back) else None)
