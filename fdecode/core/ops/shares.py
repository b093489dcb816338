"""Find each row's share of the media that a processor has laid out for a whole batch, from its placeholders."""

import re
from collections.abc import Iterator
from typing import TypeAlias

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from fdecode.core.base.pytrees import Tensors
from fdecode.core.state.media import MediaKinds

Counts: TypeAlias = dict[str, Int[Tensor, "batch"]]
"""For each input, how many entries of its first axis each row has."""

_MODALITIES = {"video": re.compile("video|second"), "audio": re.compile("audio|feature|input_values|padding|sample")}


def shares_of_rows(
    kinds: MediaKinds,
    ids: Int[Tensor, "batch width"],
    inputs: Tensors,
    marked: Bool[Tensor, "batch width"],
    *,
    by_row: bool,
) -> list[Tensors] | None:
    """Each row's own copy of its inputs, or None if there is any doubt. `marked` are the placeholders among `ids`."""
    one_each = ids.new_ones(len(ids))
    if len(ids) == 1:
        counts = {name: one_each * len(each) for name, each in inputs.items()}
    elif by_row or not kinds.placeholder_ids:
        counts = _alike(inputs, one_each)
    else:
        counts = _by_placeholders(kinds, ids, inputs, marked)
    if counts is None:
        return None
    pieces = {name: inputs[name].split(count.tolist()) for name, count in counts.items()}
    return [{name: each[row].clone() for name, each in pieces.items() if len(each[row])} for row in range(len(ids))]


def _by_placeholders(
    kinds: MediaKinds, ids: Int[Tensor, "batch width"], inputs: Tensors, marked: Bool[Tensor, "batch width"]
) -> Counts | None:
    groups: dict[str, Tensors] = {}
    for name, each in inputs.items():
        kind = next((kind for kind, words in _MODALITIES.items() if words.search(name)), "image")
        groups.setdefault(kind, {})[name] = each
    counts: Counts = {}
    for kind, group in groups.items():
        own = marked if len(groups) == 1 else marked & (ids == dict(kinds.modalities).get(kind, -1))
        if not own.any() or (found := next(filter(None, _layouts(group, own)), None)) is None:
            return None
        counts |= found
    return counts


def _layouts(inputs: Tensors, marked: Bool[Tensor, "batch width"]) -> Iterator[Counts | None]:
    """The ways in which one modality may be laid out, from the most certain on. One that does not fit is None."""
    tokens = marked.sum(1)
    has = tokens > 0
    # By row, with an axis for the row's images, which is filled up with zeros.
    if any(each.ndim == 5 and len(each) == len(has) and not each[~has].any() for each in inputs.values()):
        yield _alike(inputs, torch.ones_like(tokens))
    # All in one row, or one entry for each row that has any.
    yield {name: has * len(each) for name, each in inputs.items()} if has.sum() == 1 else _alike(inputs, has.long())
    # In patches, with a table of the sizes that they come from.
    for table in inputs.values():
        if table.ndim == 2 and not table.is_floating_point() and (table > 0).all():
            yield _by_sizes(inputs, table.prod(1), marked)
    # In entries that nothing tells apart, so that each has equally many placeholders.
    if len(inputs) == 1 and not ((scaled := tokens * len(*inputs.values())) % tokens.sum()).any():
        yield _alike(inputs, scaled // tokens.sum())
    # One entry for each run of placeholders.
    yield _alike(inputs, _ends_of_runs(marked).sum(1))


def _ends_of_runs(marked: Bool[Tensor, "batch width"]) -> Bool[Tensor, "batch width"]:
    return marked & ~torch.constant_pad_nd(marked[:, 1:], (0, 1))


def _alike(inputs: Tensors, count: Int[Tensor, "batch"]) -> Counts | None:
    return dict.fromkeys(inputs, count) if all(len(each) == count.sum() for each in inputs.values()) else None


def _by_sizes(inputs: Tensors, sizes: Int[Tensor, "items"], marked: Bool[Tensor, "batch width"]) -> Counts | None:
    """Share out the placeholders in proportion to the sizes. It fits if every item, and every row, then ends a run.

    Sizes 4, 8, 4 fit rows with runs of 1, 2 and of 1. Those have 2 and 1 items, or 12 and 4 patches.
    """
    tokens, zero = marked.sum(1), sizes.new_zeros(1)
    ends = torch.cat([zero, sizes.cumsum(0)])
    # All three count the batch's placeholders so far, times the sum of the sizes, which keeps them whole numbers.
    item_ends, row_ends = ends * tokens.sum(), tokens.cumsum(0) * ends[-1]
    run_ends = marked.flatten().cumsum(0)[_ends_of_runs(marked).flatten()] * ends[-1]
    if not (torch.isin(item_ends[1:], run_ends).all() and torch.isin(row_ends, item_ends).all()):
        return None
    last = torch.searchsorted(item_ends, row_ends)
    by_length = {int(ends[-1]): ends[last].diff(prepend=zero), len(sizes): last.diff(prepend=zero)}
    fits = all(len(each) in by_length for each in inputs.values())
    return {name: by_length[len(each)] for name, each in inputs.items()} if fits else None
