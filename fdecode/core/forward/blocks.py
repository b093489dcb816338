"""Run each row's block first: its tokens up to the end of its media, which only a padded call can take.

Rows whose blocks are the same run them once, and fork. The text that follows can then be packed.
"""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor

from fdecode.core.base.pytrees import evolve, take_rows
from fdecode.core.base.shapes import stack_padded
from fdecode.core.base.transfers import fetch, mirrored, send
from fdecode.core.cache.cache import join_caches
from fdecode.core.cache.keyvalues import KeyValues, in_one_store
from fdecode.core.forward.capability import is_packed, lacks_block, rows_lacking_block
from fdecode.core.forward.padded.call import run_padded
from fdecode.core.forward.padded.chunks import run_in_chunks
from fdecode.core.forward.padded.turns import sharers
from fdecode.core.forward.rescaled import is_rescaled
from fdecode.core.forward.rows import WHOLE
from fdecode.core.model.model import Batching, Capability, Model
from fdecode.core.model.weights import WeightsVersion
from fdecode.core.ops.rows import select_rows
from fdecode.core.ops.turns import first_tokens
from fdecode.core.state.host import host_copy
from fdecode.core.state.identity import token_identities
from fdecode.core.state.media import has_later
from fdecode.core.state.state import Result, State, with_results_of


class Blocks(NamedTuple):
    """The first tokens of some rows, which stand for those of all."""

    rows: list[int]
    lengths: Int[Tensor, "distinct"] | None  # None for whole rows
    sources: list[int]  # for each row of the state, its place among `rows`, or -1 if its cache has them
    tokens: int  # that their call runs at most
    may_part: bool  # whether those of very different lengths can run apart, with no media encoded twice

    @property
    def are_shared(self) -> bool:
        return len(self.rows) < sum(source >= 0 for source in self.sources)


def blocks_of(
    model: Model, capability: Capability, state: State, wanted: Int[Tensor, "batch wanted"] | None
) -> Blocks | None:
    """If the next call must run media, and running those first would save tokens."""
    if not state.prompt.media or capability.batching < Batching.CHUNKS or state.record.keeps_activations:
        return None
    if capability.lockstep or not lacks_block(state) or is_rescaled(model, state):
        return None
    known, firsts = host_copy(state), sharers(state)
    ends = known.prompt.media_ends()
    assert ends is not None
    is_whole = bool((ends > (known.length - 1 if wanted is None else fetch(wanted)[:, 0])).any())
    lengths = known.length if is_whole else ends.clamp(min=1)
    identities = token_identities(known, torch.arange(int(lengths.max()), device="cpu").expand(len(firsts), -1))
    lacks = [True] * len(firsts) if is_whole else rows_lacking_block(state)
    is_kept = [False] * len(firsts) if known.cache is None else known.cache.kept_rows().tolist()
    places: dict[Hashable, int] = {}
    sources = [-1] * len(firsts)
    for row in (row for row, is_lacking in enumerate(lacks) if is_lacking):
        key = firsts[row], identities[row, : int(lengths[row])].tobytes(), row if is_kept[row] else None
        sources[row] = places.setdefault(key, len(places))
    rows, missing = [sources.index(place) for place in range(len(places))], lengths
    if known.cache is not None and has_later(state.prompt.media):
        missing = lengths - known.cache.reusable(lengths - 1)
    may_part = len({firsts[row] for row in rows}) == len(rows) and not any(each.together for each in state.prompt.media)
    own = None if is_whole else mirrored(lengths[rows], state.device)
    blocks = Blocks(rows, own, sources, int(missing[rows].max()) * len(rows), may_part)
    if is_whole:
        return blocks if blocks.are_shared and wanted is None else None
    rest = evolve(state, prompt=evolve(state.prompt, block_length=None), cache=None)
    return blocks if blocks.are_shared or is_packed(capability, rest) else None


def run_blocks(model: Model, state: State, version: WeightsVersion, blocks: Blocks) -> Result:
    """The state with those tokens in its cache. It has logits only if they are its whole rows."""
    own = select_rows(state if has_later(state.prompt.media) else evolve(state, cache=None), blocks.rows)
    own = own if blocks.lengths is None else first_tokens(own, blocks.lengths)
    logits, ran, _ = run_in_chunks(model, own, version, WHOLE) if blocks.may_part else run_padded(model, own, version)
    cache, routing = ran.cache, ran.record.routing
    if cache is not None and isinstance(kv := cache.selected_kv(), KeyValues):  # under autograd it is no table yet
        cache = evolve(cache, kv=in_one_store([kv])[1][0], rows=None)
    places = [source if source >= 0 else len(blocks.rows) + row for row, source in enumerate(blocks.sources)]
    sources = torch.tensor(places, device="cpu")
    if min(blocks.sources) < 0 and state.cache is not None:
        cache = cache and join_caches([cache, state.cache])
        routing = (
            None if routing is None or state.record.routing is None else stack_padded([routing, state.record.routing])
        )
    record = evolve(state.record, routing=take_rows(routing, sources))
    state = with_results_of(state, evolve(state, cache=cache and cache.select(sources), record=record))
    return Result(None if logits is None or blocks.lengths is not None else logits[send(sources, logits.device)], state)
