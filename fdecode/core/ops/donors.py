"""Take over the cache of other states, as far as their rows begin the same."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Int

from fdecode.core.base.errors import DecodeError
from fdecode.core.base.prefixes import Prefixes
from fdecode.core.base.pytrees import evolve
from fdecode.core.base.shapes import stack_padded
from fdecode.core.base.tracing import require_values
from fdecode.core.cache.cache import UNLIMITED, Cache, join_caches
from fdecode.core.state.identity import row_contexts, token_identities
from fdecode.core.state.record import Record
from fdecode.core.state.routing import first_routes, overlaid
from fdecode.core.state.state import State, check_runnable


class _Source(NamedTuple):
    cache: Cache
    row: int
    least: int  # it cannot be cut shorter than this


class _Loan(NamedTuple):
    row: int
    source: int  # the row that it takes from
    length: int


def with_cache(state: State, *donors: State) -> State:
    """Each row takes the cache of the longest prefix that it shares with any row of the donors, if it has less.

    Prefixes are the same only if all that went into them is: embeddings, token types, media, the encoder's input
    and the adapter. A donor with no cache gives nothing. One from other weights is refused: here if the state has a
    cache, and else by `forward`. Rows from `keep_cache` neither give nor take, and a state that records "experts" takes
    only from donors that do.

    >>> system = fd.forward(counter, fd.init(counter, [[1, 2, 3]], max_new_tokens=1))
    >>> fd.with_cache(fd.init(counter, [[1, 2, 3, 4]], max_new_tokens=1), system).cache
    Cache(positions=3)
    """
    if not all(isinstance(donor, State) for donor in donors):
        raise DecodeError("`donors` must be states, each an argument of its own: `fd.with_cache(state, *donors)`.")
    for each in (state, *donors):
        check_runnable(each)
        require_values(each.new_length, "`with_cache`", "Call it before the transform.")
    donors = tuple(donor for donor in donors if donor.cache is not None and not donor.cache.kept_rows().all())
    _check_same_weights(state, donors)
    if state.record.routing is not None:
        donors = tuple(donor for donor in donors if donor.record.mixture == state.record.mixture)
    if not donors or not state.batch_size:
        return state
    offered, limited = _offers(donors)
    had = [0] * state.batch_size if state.cache is None else state.cache.cached_length.tolist()
    taken: dict[Cache | None, list[_Loan]] = {}
    kept = [False] * state.batch_size if state.cache is None else state.cache.kept_rows().tolist()
    for row, (context, tokens) in enumerate(_rows(state, state.length.tolist())):
        cache, loan = state.cache, _Loan(row, row, had[row])
        for length, source in (
            offered[context].matches(tokens, every=limited) if context in offered and not kept[row] else ()
        ):
            if length > loan.length and length >= source.least:
                cache, loan = source.cache, _Loan(row, source.row, length)
        taken.setdefault(cache, []).append(loan)
    gains = any(loan.length > had[loan.row] for loans in taken.values() for loan in loans)
    if not gains or (cache := _assembled(taken, state.device)) is None:
        return state
    # A model that takes no left padding keeps equally many tokens of every row.
    if (cache.cached_length < cache.cached_length.new_tensor(had)).any():
        return state
    return evolve(state, cache=cache, record=_with_lent_routing(state.record, donors, taken))


def _with_lent_routing(record: Record, donors: tuple[State, ...], taken: dict[Cache | None, list[_Loan]]) -> Record:
    if (own := record.routing) is None:
        return record
    routings, parts, order = {donor.cache: donor.record.routing for donor in donors}, [], []
    for cache, loans in taken.items():
        rows, sources, lengths = torch.tensor(loans, device=own.device).unbind(1)
        lent = routings.get(cache)
        parts.append(own[rows] if lent is None else first_routes(lent[sources], lengths))
        order.append(rows)
    return evolve(record, routing=overlaid(own, stack_padded(parts)[torch.cat(order).argsort()]))


def _check_same_weights(state: State, donors: tuple[State, ...]) -> None:
    versions = [each.cache.version for each in (state, *donors) if each.cache is not None]
    versions += [version] if (version := state.prompt.encoder and state.prompt.encoder.version) else []
    other_model = any((donor.limits, donor.vocab_size) != (state.limits, state.vocab_size) for donor in donors)
    if other_model or not all(version.matches(versions[0]) for version in versions):
        raise DecodeError("`state` and its `donors` come from different weights, so they cannot share a cache.")


def _offers(donors: tuple[State, ...]) -> tuple[dict[Hashable, Prefixes[_Source]], bool]:
    """The donors' cached tokens by their context, and whether any of the caches cannot be cut at will."""
    offered: dict[Hashable, Prefixes[_Source]] = {}
    limited = False
    for donor in donors:
        cache = donor.cache
        assert cache is not None
        reach, blocks = cache.kv.max_rewind(cache.mask.shape[1]), donor.prompt.block_length
        least = (cache.mask.sum(1) - reach).clamp(min=0)
        least, limited = (least if blocks is None else least.maximum(blocks)).tolist(), limited or reach < UNLIMITED
        lent = cache.cached_length * ~cache.kept_rows()
        for row, (context, tokens) in enumerate(_rows(donor, lent.tolist())):
            offered.setdefault(context, Prefixes()).add(tokens, _Source(cache, row, least[row]))
    return offered, limited


def _rows(state: State, lengths: list[int]) -> Iterator[tuple[Hashable, Int[np.ndarray, "_ _"]]]:
    """Each row's context, and its first tokens."""
    tokens = token_identities(state, torch.arange(max(lengths), device=state.device).expand(state.batch_size, -1))
    return ((context, row[:length]) for context, row, length in zip(row_contexts(state), tokens, lengths, strict=True))


def _assembled(taken: dict[Cache | None, list[_Loan]], device: torch.device) -> Cache | None:
    """One cache from the rows of several."""
    some, parts, order = next(cache for cache in taken if cache is not None), [], []
    for cache, loans in taken.items():
        rows, sources, lengths = torch.tensor(loans, device=device).unbind(1)
        if (part := some.blank(len(rows)) if cache is None else cache.select(sources).forget_after(lengths)) is None:
            return None
        parts.append(part)
        order.append(rows)
    joined = parts[0] if len(parts) == 1 else join_caches(parts)
    return joined if joined is None or len(parts) == 1 else joined.select(torch.cat(order).argsort())
