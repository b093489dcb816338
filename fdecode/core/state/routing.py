"""The experts that each token used. They are kept by the token's index in its row, from the call that ran it.

Experts are numbered from 1, so that 0, which is what padding and joins fill in, means that none is known.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import torch
from jaxtyping import Int, Int16, Shaped
from torch import Tensor

from fdecode.core.base.pytrees import evolve
from fdecode.core.base.shapes import first_columns, take_columns
from fdecode.core.base.tracing import is_traced
from fdecode.core.state.per_token import masked
from fdecode.core.state.record import Record

Routing: TypeAlias = Int16[Tensor, "_batch _tokens _layers _chosen"]


def as_routing(choices: Sequence[Shaped[Tensor, "tokens _"]]) -> Int16[Tensor, "tokens layers chosen"]:
    """From the indices that each layer's experts were given."""
    most, device = max(each.shape[1] for each in choices), choices[0].device
    padded = [torch.constant_pad_nd(each.to(device, torch.int16), (0, most - each.shape[1]), -1) for each in choices]
    return torch.stack(padded, dim=1) + 1


def with_routing(record: Record, width: int, index: Int[Tensor, "batch n"], new: Routing) -> Record:
    """The record after a call, for rows of up to `width` tokens. An `index` of -1 marks padding.

    The fast step leaves out the last layer for a token whose logits do not count. Then what was known stays.
    """
    assert record.routing is not None
    chosen, rows = max(new.shape[3], record.routing.shape[3]), torch.arange(len(index), device=index.device)[:, None]
    routing, new = _resized(record.routing, width + 1, chosen), _resized(new.to(index.device), index.shape[1], chosen)
    routing = routing.clone() if routing.shape == record.routing.shape and not is_traced() else routing
    put = routing.index_put if is_traced() else routing.index_put_
    return evolve(record, routing=put((rows, index), overlaid(routing[rows, index], new))[:, :width])


def overlaid(under: Routing, over: Routing) -> Routing:
    """The one, but for what the other knows."""
    sizes = [max(under.shape[axis], over.shape[axis]) for axis in (1, 3)]
    under, over = _resized(under, *sizes), _resized(over, *sizes)
    return over.where(over[..., :1] > 0, under)


def first_routes(routing: Routing, length: Int[Tensor, "batch"]) -> Routing:
    return masked(routing, first_columns(length, routing.shape[1]))


def forget_routing(record: Record, length: Int[Tensor, "batch"]) -> Record:
    """The record without the experts of tokens past each row's `length`, since others may take their places."""
    return record if record.routing is None else evolve(record, routing=first_routes(record.routing, length))


def routing_at(routing: Routing, index: Int[Tensor, "batch n"]) -> Routing:
    """There must be some tokens in it."""
    index = index.to(routing.device)
    return masked(take_columns(routing, index), (index >= 0) & (index < routing.shape[1]))


def follows(used: Routing, recorded: Routing) -> bool:
    """Whether they have the same experts, in any order, wherever both know them."""
    if used.shape != recorded.shape:
        return False
    recorded = recorded.to(used.device)
    differs = (used.sort(3).values != recorded.sort(3).values).any(3)
    return not (differs & (used[..., 0] > 0) & (recorded[..., 0] > 0)).any()


def hash_of(routing: Routing) -> Int[np.ndarray, "batch n"]:
    """A number for each token, which is the same if it used the same experts."""
    values = routing.sort(3).values.flatten(2).cpu().numpy()
    factors = np.random.default_rng(0).integers(2**62, size=values.shape[2])
    return np.stack([row @ factors for row in values])


def _resized(routing: Routing, tokens: int, chosen: int) -> Routing:
    missing = (0, chosen - routing.shape[3], 0, 0, 0, tokens - routing.shape[1])
    return torch.constant_pad_nd(routing, missing) if any(missing) else routing
