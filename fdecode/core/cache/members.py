"""The cache of a combined model: a whole `Cache` for each member, behind the verbs of one."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from fdecode.core.base.pytrees import state_dataclass, take_rows
from fdecode.core.cache.cache import UNLIMITED, Cache, KVCache, join_or_blank


@state_dataclass
class MemberCaches(KVCache):
    """No member holds more than the `filled` tokens of a row. One may hold fewer, or have no cache at all."""

    caches: dict[int, Cache]
    filled: Int[Tensor, "batch"]

    def is_table(self) -> bool:
        return True  # a member's cache puts off whatever would copy

    def max_rewind(self, width: int) -> int:
        return min((each.kv.max_rewind(each.mask.shape[1]) for each in self.caches.values()), default=UNLIMITED)

    def select(self, rows: Int[Tensor, "rows"]) -> MemberCaches:
        caches = {index: each.select(rows) for index, each in self.caches.items()}
        return MemberCaches(caches, take_rows(self.filled, rows))

    def only(self, kept: Bool[Tensor, "batch width"]) -> MemberCaches:
        return MemberCaches(self._first(kept.sum(1)), self.filled)

    def crop(self, back: list[int], width: int, new_width: int) -> MemberCaches:
        filled = self.filled - self.filled.new_tensor(back)
        return MemberCaches(self._first(filled), filled)

    def _first(self, length: Int[Tensor, "batch"]) -> dict[int, Cache]:
        return {index: each.forget_after(length) for index, each in self.caches.items()}

    def __getstate__(self) -> dict[str, object]:
        caches = {index: own for index, each in self.caches.items() if (own := each.compact()) is not None}
        return {"caches": caches, "filled": self.filled}

    def blank(self, rows: int, width: int) -> MemberCaches:
        return MemberCaches({}, self.filled.new_zeros(rows))

    def join(self, others: Sequence[KVCache]) -> MemberCaches:
        parts = [part for part in (self, *others) if isinstance(part, MemberCaches)]
        members, rows = sorted({index for part in parts for index in part.caches}), [len(part.filled) for part in parts]
        joined = {index: join_or_blank([part.caches.get(index) for part in parts], rows) for index in members}
        caches = {index: cache for index, cache in joined.items() if cache is not None}
        return MemberCaches(caches, torch.cat([part.filled for part in parts]))
