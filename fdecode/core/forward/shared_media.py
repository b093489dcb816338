"""Encode media once for all the rows that have them.

Rows that are also the same up to the end of their media run that part once, and fork. Any others take turns, in calls
whose encoder is given the same media each time and so runs only in the first.
"""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from jaxtyping import Int
from torch import Tensor

from fdecode.core.base.pytrees import evolve, tensors_in
from fdecode.core.base.tracing import is_traced
from fdecode.core.base.transfers import fetch, mirrored, send
from fdecode.core.cache.keyvalues import KeyValues, in_one_store
from fdecode.core.forward.capability import capability_of, lacks_block
from fdecode.core.forward.rescaled import is_rescaled
from fdecode.core.forward.rows import Run
from fdecode.core.model.model import Batching, Capability, Model, ModelFn, amend
from fdecode.core.ops.rows import select_rows
from fdecode.core.ops.turns import first_tokens
from fdecode.core.state.host import host_copy
from fdecode.core.state.identity import token_identities
from fdecode.core.state.media import same_media
from fdecode.core.state.state import Result, State


@runtime_checkable
class Encodes(Protocol):
    def remembering(self) -> ModelFn:
        """The same function, which keeps what its encoders of media give."""
        ...


class SharedBlocks(NamedTuple):
    """Some rows' first tokens stand for those of all."""

    rows: list[int]
    lengths: Int[Tensor, "distinct"] | None  # None for whole rows
    sources: list[int]  # for each row of the state, its place among `rows`
    tokens: int


class Turns(NamedTuple):
    model: Model  # which remembers its encodings
    groups: list[list[int]]  # of rows, no two of which have the same media


def _first_with_same_media(state: State) -> list[int] | None:
    """For each row, the first that has its media. None if no two rows can share them."""
    prompt = state.prompt
    if not prompt.media or state.batch_size < 2 or is_traced() or prompt.inputs or prompt.options or prompt.encoder:
        return None
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in(prompt.media)):
        return None
    firsts = same_media(prompt.media)
    return firsts if len(set(firsts)) < len(firsts) else None


def shared_blocks(
    model: Model, capability: Capability, state: State, wanted: Int[Tensor, "batch wanted"] | None
) -> SharedBlocks | None:
    """If the next call must run media, and some rows are the same up to the end of those."""
    if not state.prompt.media or capability.batching < Batching.CHUNKS or state.record.keeps_activations:
        return None
    if not lacks_block(state) or is_rescaled(model, state) or (media := _first_with_same_media(state)) is None:
        return None
    known = host_copy(state)
    assert known.prompt.block_length is not None
    blocks = known.prompt.block_length
    is_whole = bool((blocks > (known.length - 1 if wanted is None else fetch(wanted)[:, 0])).any())
    if is_whole and wanted is not None:
        return None
    lengths = known.length if is_whole else blocks.clamp(min=1)
    identities = token_identities(known, torch.arange(int(lengths.max()), device="cpu").expand(len(media), -1))
    keys = [(first, own[:n].tobytes()) for first, own, n in zip(media, identities, lengths.tolist(), strict=True)]
    places: dict[Hashable, int] = {}
    sources = [places.setdefault(key, len(places)) for key in keys]
    if len(places) == len(keys):
        return None
    rows = [sources.index(place) for place in range(len(places))]
    own = None if is_whole else mirrored(lengths[rows], state.device)
    return SharedBlocks(rows, own, sources, int(lengths[rows].max()) * len(rows))


def run_blocks(run: Run, state: State, shared: SharedBlocks) -> Result:
    """The state with those tokens in its cache. It has logits only if they are its whole rows."""
    distinct = select_rows(evolve(state, cache=None), shared.rows)
    logits, ran = run(distinct if shared.lengths is None else first_tokens(distinct, shared.lengths), None)
    cache, sources = ran.cache, torch.tensor(shared.sources, device="cpu")
    if cache is not None and isinstance(kv := cache.selected_kv(), KeyValues):  # under autograd it is no table yet
        cache = evolve(cache, kv=in_one_store([kv])[1][0], rows=None)
    state = evolve(state, cache=cache and evolve(cache.select(sources), pending=None))
    return Result(None if logits is None or shared.lengths is not None else logits[send(sources, logits.device)], state)


def turns_of(model: Model, state: State) -> Turns | None:
    """If some rows have the same media. Those with equally many copies go together, in the same order each time."""
    if not state.prompt.media or any(each.together for each in state.prompt.media) or not isinstance(model.fn, Encodes):
        return None
    if capability_of(model).batching < Batching.ROWS or (media := _first_with_same_media(state)) is None:
        return None
    copies, seen = Counter(media), Counter[int]()
    groups: dict[tuple[int, int], list[int]] = {}
    for row, first in enumerate(media):
        groups.setdefault((copies[first], seen[first]), []).append(row)
        seen[first] += 1
    return Turns(
        amend(model, fn=model.fn.remembering()), [sorted(rows, key=media.__getitem__) for rows in groups.values()]
    )
