"""Values that ride beside each new token: log-probabilities, tracks, and the marks of insertions and embeddings.

Each is `[batch, new, ...]`, laid out as `new_ids`, and zero where a token has none. So whatever moves tokens moves all
of these in the same way, without knowing what they are. An entry that is missing is zero for every token.
"""

from collections.abc import Sequence
from typing import TypeAlias

import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from fdecode.core.base.shapes import stack_padded
from fdecode.core.base.tracing import is_traced

PerToken: TypeAlias = dict[str, Shaped[Tensor, "..."]]

LOGPROBS = RAW, PROCESSED = "raw_logprobs", "processed_logprobs"
INSERTED = "inserted"
BANNED = "banned"  # how many ids were impossible. `Record.support` says which
EMBEDDED = "embedded"  # which tokens have a vector in `Record.embeds`
EMBEDS = "embeds"  # those vectors with a column for every token, as only completions and files have them
ON_DEMAND = (INSERTED, EMBEDS, EMBEDDED)  # a state has these only from the first token that needs them


def masked(
    values: Shaped[Tensor, "batch n *rest"], kept: Bool[Tensor, "batch n"], filler: Shaped[Tensor, ""] | None = None
) -> Shaped[Tensor, "batch n *rest"]:
    return values.where(_like(kept, values), values.new_zeros(()) if filler is None else filler)


def write(
    rows: Shaped[Tensor, "batch new *rest"],
    length: Int[Tensor, "batch"],
    values: Shaped[Tensor, "batch n *rest"],
    takes: Bool[Tensor, "batch n"],
    filler: Shaped[Tensor, ""],
) -> Shaped[Tensor, "batch new+n *rest"]:
    """Put the values that each row takes after its last. The others become filler, in the last column."""
    wider = torch.cat([rows, filler.expand(values.shape)], dim=1)
    places = _like((takes.cumsum(1) + length[:, None] - 1).where(takes, wider.shape[1] - 1), values)
    return (wider.scatter if is_traced() else wider.scatter_)(1, places, masked(values, takes, filler))


def extended(
    past: PerToken, width: int, length: Int[Tensor, "batch"], new: PerToken, takes: Bool[Tensor, "batch n"]
) -> PerToken:
    """`write` for every entry, whose `past` has `width` columns. An entry of `new` may cover only the first tokens."""
    grown = {}
    for name, some in (past | new).items():
        old, values = _widened(past.get(name), some, width), _widened(new.get(name), some, takes.shape[1])
        dtype = torch.promote_types(old.dtype, values.dtype)
        grown[name] = write(old.to(dtype), length, values.to(dtype), takes, old.new_zeros((), dtype=dtype))
    return grown


def joined(parts: Sequence[PerToken], shapes: Sequence[torch.Size]) -> PerToken:
    """The rows of all the parts, whose `new_ids` have these shapes."""
    some = {name: values for part in parts for name, values in part.items()}
    return {
        name: stack_padded(
            [
                part[name] if name in part else values.new_zeros(*shape, *values.shape[2:])
                for part, shape in zip(parts, shapes, strict=True)
            ]
        )
        for name, values in some.items()
    }


def _widened(
    values: Shaped[Tensor, "batch _ *rest"] | None, like: Shaped[Tensor, "batch _ *rest"], width: int
) -> Shaped[Tensor, "batch _ *rest"]:
    values = like[:, :0] if values is None else values
    missing = width - values.shape[1]
    return torch.constant_pad_nd(values, (0, 0) * (values.ndim - 2) + (0, missing)) if missing else values


def _like(
    columns: Shaped[Tensor, "batch n"], values: Shaped[Tensor, "batch n *rest"]
) -> Shaped[Tensor, "batch n *rest"]:
    return columns if values.ndim == 2 else columns[(..., *[None] * (values.ndim - 2))].expand_as(values)
