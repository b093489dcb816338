"""Tell one model from another across processes, by the contents of its weights.

Saved states and results files hold this value, so it must never change for the same weights.
"""

import hashlib

import torch
from jaxtyping import Shaped
from torch import Tensor, nn

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def fingerprint_of(module: nn.Module | None) -> str | None:
    """A hash of the module's weights, or None if they cannot be read, as in a bare function or a sharded module."""
    tensors = [] if module is None else list(module.parameters()) or list(module.buffers())
    if not tensors or not all(_is_readable(tensor) for tensor in tensors):
        return None
    # Names, order and ties are left out, since a later release of the model's own library may change them.
    return hashlib.sha256(b"".join(sorted({_digest(tensor) for tensor in tensors if tensor.numel()}))).hexdigest()


def _is_readable(tensor: Shaped[Tensor, "..."]) -> bool:
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return plain and not tensor.is_meta and tensor.element_size() in _WORDS


def _digest(tensor: Shaped[Tensor, "..."]) -> bytes:
    """Wrapping sums of the bits, by row and by column: exact on any device, and as fast as reading memory."""
    word = _WORDS[tensor.element_size()]
    bits = torch.atleast_2d(tensor.detach()).flatten(1).view(word)
    # Negating or doubling a whole matrix can wrap to the same sums, so its edges count as well.
    sums = torch.cat([bits.sum(0, dtype=word), bits.sum(1, dtype=word), bits[0], bits[:, 0]])
    return hashlib.sha256(f"{list(tensor.shape)}{sums.tolist()}".encode()).digest()
