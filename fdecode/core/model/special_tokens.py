"""A model's special token ids."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from jaxtyping import Int
from torch import Tensor

from fdecode.core.base.convert import TensorLike, as_integers
from fdecode.core.base.errors import DecodeError


@dataclass(frozen=True, init=False, eq=False)
class SpecialTokens:
    """Each is given as an int, a list or a tensor, and kept as a tensor. Only `eos` may have several ids.

    With no `pad` the first eos serves, and with no `decoder_start`, `bos`.

    >>> tokens = fd.SpecialTokens(bos=0, eos=[2, 3])
    >>> int(tokens.pad), int(tokens.decoder_start)
    (2, 0)
    """

    bos: Int[Tensor, ""] | None
    eos: Int[Tensor, "eos"]
    pad: Int[Tensor, ""] | None
    decoder_start: Int[Tensor, ""] | None
    has_own_pad: bool

    def __init__(
        self,
        *,
        bos: TensorLike | None = None,
        eos: TensorLike | None = None,
        pad: TensorLike | None = None,
        decoder_start: TensorLike | None = None,
        device: torch.device | None = None,
    ) -> None:
        eos = as_integers([] if eos is None else eos, "eos_token_id", device).flatten().clone()
        bos = _single(bos, "bos_token_id", device)
        pad = _single(pad, "pad_token_id", device)
        start = _single(decoder_start, "decoder_start_token_id", device)
        self.__dict__.update(
            bos=bos,
            eos=eos,
            pad=eos[0] if pad is None and len(eos) else pad,
            decoder_start=bos if start is None else start,
            has_own_pad=pad is not None,
        )

    def override(self, device: torch.device, **ids: TensorLike | None) -> SpecialTokens:
        """These tokens on `device`, with the given ids (those that are not None) in place of their own."""
        own = {"bos": self.bos, "eos": self.eos, "decoder_start": self.decoder_start}
        own["pad"] = self.pad if self.has_own_pad else None
        return SpecialTokens(**own | {name: value for name, value in ids.items() if value is not None}, device=device)


def _single(value: TensorLike | None, name: str, device: torch.device | None) -> Int[Tensor, ""] | None:
    if value is None:
        return None
    ids = as_integers(value, name, device).flatten()
    if len(ids) > 1:
        raise DecodeError(f"`{name}` must be one id, got {len(ids)}.")
    return ids[0].clone() if len(ids) else None
