"""Tell one model from another across processes, by the contents of its weights.

Saved states and results files hold these values, so they must never change for the same weights.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import torch
from jaxtyping import Shaped
from torch import Tensor, nn

from fdecode.core.base.torch_internals import persistent_buffers, uncompiled
from fdecode.core.model.deferred import Deferred
from fdecode.core.model.layers import Layers
from fdecode.core.model.updates import is_plain
from fdecode.core.model.watcher import Watcher

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PIECE = 2**20  # numbers that are read from a file at a time
_SETTING = re.compile(r"(^|\.)config\.|attention_scaling$")  # a RoPE derives the latter from keys that may be absent
_OF_THE_RUN = re.compile("drop|jitter|device|path|dir$|dtype")


class Fingerprint(NamedTuple):
    """A later release of the model's own library may rename, reorder or tie its weights, and it is still the same."""

    whole: str  # of the set of the tensors' contents
    by_name: dict[str, str]
    settings: dict[str, object] = {}  # noqa: RUF012 (never written into). Its config, and its other weights, by name

    def other_setting(self, other: Fingerprint) -> str | None:
        """The name of one that differs. One that only one has is passed over, since libraries add and drop some."""
        return next((name for name, own in self.settings.items() if other.settings.get(name, own) != own), None)

    def matches(self, other: Fingerprint) -> bool:
        return self.whole == other.whole and all(
            other.by_name.get(name, own) == own for name, own in self.by_name.items()
        )


def fingerprint_of(module: nn.Module | None) -> Fingerprint | None:
    """None if the weights cannot be read, as in a bare function or a sharded module."""
    digests = {}
    for name, tensor in () if module is None else _weights(module):
        if not _is_readable(tensor):
            return None
        if tensor.numel():
            digests[name] = _digest(tensor)
    by_name = {name.replace("_orig_mod.", ""): digest[:8].hex() for name, digest in digests.items()}
    whole = hashlib.sha256(b"".join(sorted(set(digests.values())))).hexdigest()
    return Fingerprint(whole, by_name, _settings(module)) if module is not None and digests else None


def _settings(module: nn.Module) -> dict[str, object]:
    """The config as far as the model reads it, adapters' scales, and the buffers of a checkpoint."""
    layers = Layers(cast(nn.Module, uncompiled(module)))
    found: dict[str, object] = {}
    for (_, name), value in Watcher(layers, {}, layers.layers).readings.values.items():
        is_scalar = isinstance(value, bool | int | float | str | None) and value == value  # a NaN would never match
        if is_scalar and _SETTING.search(name) and not _OF_THE_RUN.search(name.rpartition(".")[2]):
            found[name] = value
    for path, layer in zip(layers.paths, layers.layers, strict=True):
        for name, scale in scales.items() if isinstance(scales := vars(layer).get("scaling"), dict) else ():
            if isinstance(scale, int | float):
                found[f"{path}.scaling.{name}"] = scale
        for name, buffer in persistent_buffers(layer).items():
            if _is_readable(buffer) and buffer.numel():
                found[f"{path}.{name}".lstrip(".")] = _digest(buffer)[:8].hex()
    return found


def rounded(original: Fingerprint | None, kind: str) -> Fingerprint:
    """That of a copy whose weights are rounded in some way, which makes it another model."""
    whole, by_name, settings = original or (None, {}, {})
    return Fingerprint(hashlib.sha256(f"{whole} at {kind}".encode()).hexdigest(), by_name, settings)


def joint_fingerprint(members: Sequence[Fingerprint | None]) -> Fingerprint | None:
    """That of several models in this order, if each has one."""
    if len(known := [each for each in members if each is not None]) < len(members):
        return None
    by_name = {f"{index}/{name}": digest for index, each in enumerate(known) for name, digest in each.by_name.items()}
    settings = {f"{index}/{name}": value for index, each in enumerate(known) for name, value in each.settings.items()}
    return Fingerprint(hashlib.sha256(" ".join(each.whole for each in known).encode()).hexdigest(), by_name, settings)


def _weights(module: nn.Module) -> Iterator[tuple[str, Shaped[Tensor, "..."]]]:
    """Its parameters, or its buffers if it has none. Those that accelerate has offloaded are loaded one by one."""
    for name, tensor in (dict(module.named_parameters()) or dict(module.named_buffers())).items():
        path, _, own = name.rpartition(".")
        if tensor.is_meta and "_hf_hook" in vars(layer := module.get_submodule(path)):
            from accelerate.utils import align_module_device

            with align_module_device(layer, torch.device("cpu")):
                tensor = getattr(layer, own).detach()
        yield name, tensor


def _is_readable(tensor: Shaped[Tensor, "..."]) -> bool:
    return (is_plain(tensor) or isinstance(tensor, Deferred)) and tensor.element_size() in _WORDS


def _digest(tensor: Shaped[Tensor, "..."]) -> bytes:
    """Wrapping sums of the bits, by row and by column: exact on any device, and as fast as reading memory."""
    word, rows = _WORDS[tensor.element_size()], torch.atleast_2d(tensor.detach())
    pieces = rows.split(max(1, _PIECE * len(rows) // rows.numel())) if isinstance(rows, Deferred) else [rows]
    # Negating or doubling a whole matrix can wrap to the same sums, so its edges count as well.
    by_column, by_row, top, left = 0, [], [], []
    for bits in (piece.view(word).flatten(1) for piece in pieces):
        by_column += bits.sum(0, dtype=word)
        by_row += bits.sum(1, dtype=word).tolist()
        top = top or bits[0].tolist()
        left += bits[:, 0].tolist()
    sums = [*cast(Tensor, by_column).tolist(), *by_row, *top, *left]
    return hashlib.sha256(f"{list(tensor.shape)}{sums}".encode()).digest()
